"""A new learner's state: what the model has kept of its last one, under the given arguments."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn

from bayesfly.common import checks
from bayesfly.inference.prepared.model import prepare
from bayesfly.inference.replay import registry as replays
from bayesfly.inference.replay.automatic import AutomaticReplay
from bayesfly.inference.replay.rehearsal import Rehearsal
from bayesfly.inference.rules import registry as rules
from bayesfly.inference.rules.base import Rule
from bayesfly.inference.training.budget import Budget
from bayesfly.inference.training.state import LearnerState, Settings, Training
from bayesfly.likelihoods.base import Likelihood
from bayesfly.models.training_state import training_state


def continued(
    model: nn.Module,
    rule: str | Rule | None,
    options: Mapping[str, Any],
    likelihood: Likelihood,
    settings: Mapping[str, Any],
    budget: float | None,
    replay: replays.Choice,
) -> LearnerState:
    """Whatever is None, in ``settings`` too, is the model's own or else the default."""
    kept: Training | None = training_state(model).training
    same_rule = kept is not None and rule in (None, kept.rule.name)
    chosen = rules.resolve(kept.rule if kept and same_rule else rule, options, model)
    given = {name: value for name, value in settings.items() if value is not None}
    if kept is None:
        base = Settings(None, None, checks.draw_seed(given.get("seed")), "auto", "raise", True)
    else:
        base = kept.settings
    is_default = base.rule_is_default and rule is None
    state = LearnerState(
        model, chosen, likelihood, dataclasses.replace(base, **given, rule_is_default=is_default)
    )
    if kept is not None:
        state.tasks, state.budget, state.rehearsal = kept.tasks, kept.budget, kept.rehearsal
        if type(chosen) is type(kept.rule):
            state.slots, state.task_samples = kept.slots, kept.task_samples.copy()
    elif is_default and Rehearsal.suits(prepare(model)):
        state.rehearsal = Rehearsal(AutomaticReplay())
    if budget is not None and (state.budget is None or state.budget.share != budget):
        state.budget = Budget(budget)

    present = None if state.rehearsal is None else state.rehearsal.replay
    if base.rule_is_default and not is_default and replay is None:
        replay = False if isinstance(present, AutomaticReplay) else None
    if (wanted := replays.resolve(replay, present)) is not present:
        state.rehearsal = None if wanted is None else Rehearsal(wanted)
    return state
