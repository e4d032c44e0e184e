"""The ``state_dict`` of a learner with its model, and the way back."""

import dataclasses
import math
from collections import Counter

import torch
from torch import Tensor, nn

from bayesfly.common.state import CheckpointError, State
from bayesfly.inference.checkpoint import architecture
from bayesfly.inference.replay.base import Replay
from bayesfly.inference.replay.rehearsal import Rehearsal
from bayesfly.inference.rules.base import Rule, Slots
from bayesfly.inference.rules.registry import RULES, option_names
from bayesfly.inference.training.budget import Budget
from bayesfly.inference.training.state import LearnerState, Settings
from bayesfly.inference.training.trainer import checked_settings
from bayesfly.likelihoods import registry as likelihoods
from bayesfly.models.multihead import MultiHead
from bayesfly.models.structure import placement
from bayesfly.models.training_state import StatefulModel, TrainingState, training_state
from bayesfly.ood.detector import InputSketch

_ANY_SHAPE = ("mu_prior", "_extra_state")  # tensors that take their shape from the file


def state_dict(model: nn.Module, learner: LearnerState) -> State:
    """The tensors are the live ones, so the caller keeps the model's lock while it writes them."""
    weights, training, rule = model.state_dict(), training_state(model), learner.rule
    for name, value in weights.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}: a checkpoint holds only tensors")
    built_in = type(rule) in RULES.values()
    options = {name: getattr(rule, name) for name in option_names(rule)} if built_in else None
    slots = {f"{slot}/{name}": t for name, own in learner.slots.items() for slot, t in own.items()}
    is_the_models = learner.likelihood is training.likelihood
    state = {
        "kind": "learner",
        "model": weights,
        "architecture": architecture.describe(model),
        "configuration": architecture.configuration(model),
        "float64": placement(model)[1] == torch.float64,
        "frozen": [name for name, tensor in model.named_parameters() if not tensor.requires_grad],
        "evaluating": [name for name, module in model.named_modules() if not module.training],
        "records": {name: part.state_dict() for name, part in _training_states(model).items()},
        "rule": {"name": rule.name, "options": options} | slots,
        "likelihood": None if is_the_models else likelihoods.state_dict(learner.likelihood),
        "replay": learner.rehearsal and learner.rehearsal.state_dict(),
        "settings": dataclasses.asdict(learner.settings),
        "position": learner.position,
        "tasks": learner.tasks,
        "task_samples": learner.task_samples,
        "budget": learner.budget and learner.budget.state_dict(),
        "extra": learner.extra,
    }
    if training.sketch is not None and not _stores_its_sketch(model):
        state["sketch"] = training.sketch.state_dict()
    return state


def from_state_dict(
    state: State,
    model: nn.Module | None,
    rule: Rule | None,
    likelihood: likelihoods.Choice,
    replay: Replay | None,
) -> tuple[nn.Module, LearnerState]:
    """All that can be refused is refused first, so that a user's model is never half loaded."""
    trainings = {
        name: TrainingState.from_state_dict(stored, likelihood)
        for name, stored in state["records"].items()
    }
    if replay is not None and not state["replay"]:
        raise CheckpointError("the checkpoint has no replay, and replay= was given")
    own, budget, rehearsal = state["likelihood"], state["budget"], state["replay"]
    learner = LearnerState(
        _rule(state["rule"], rule),
        likelihoods.from_state_dict(own, likelihood) if own else trainings[""].likelihood,
        checked_settings(Settings(**state["settings"])),
        _slots(state["rule"]),
        Counter(state["task_samples"]),
        state["position"],
        state["tasks"],
        state["extra"],
        Budget.from_state_dict(budget) if budget else None,
        Rehearsal.from_state_dict(rehearsal, replay) if rehearsal else None,
    )
    sketch = InputSketch.from_state_dict(state["sketch"]) if state["sketch"] else None
    frozen, evaluating = set(state["frozen"]), set(state["evaluating"])
    if model is None:
        model = _build(state)
    else:
        _check_configuration(model, state["configuration"])
    _check_fits(model, state["model"])
    pairs = [(present, trainings[name]) for name, present in _training_states(model).items()]

    with training_state(model).lock:
        model.load_state_dict(state["model"])
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in frozen)
        for name, module in model.named_modules():
            module.training = name not in evaluating
        for present, stored in pairs:
            for field in ("steps", "likelihood", "columns"):
                setattr(present, field, getattr(stored, field))
        if not _stores_its_sketch(model):
            training_state(model).sketch = sketch
    return model, learner


def _training_states(model: nn.Module) -> dict[str, TrainingState]:
    heads = model.heads.named_children() if isinstance(model, MultiHead) else ()
    return {"": training_state(model)} | {name: training_state(head) for name, head in heads}


def _stores_its_sketch(model: nn.Module) -> bool:
    """Whether the model's own ``state_dict`` holds it."""
    own = training_state(model)
    return any(isinstance(m, StatefulModel) and training_state(m) is own for m in model.modules())


def _rule(stored: State, given: Rule | None) -> Rule:
    if given is not None and getattr(given, "name", None) != stored["name"]:
        raise CheckpointError(
            f"the checkpoint's rule is {stored['name']!r}, and rule= is {given!r}"
        )
    if given is None and stored["options"] is None:
        raise CheckpointError(
            f"the checkpoint was trained by your own rule {stored['name']!r}: pass it as rule="
        )
    return given or RULES[stored["name"]](**stored["options"])


def _slots(stored: State) -> Slots:
    slots: Slots = {}
    for key, tensor in stored.items():
        if isinstance(tensor, Tensor):
            slot, name = key.split("/", 1)
            slots.setdefault(name, {})[slot] = tensor
    return slots


def _build(state: State) -> nn.Module:
    spec, stored = state["architecture"], sum(tensor.numel() for tensor in state["model"].values())
    if spec is None:
        raise CheckpointError(
            "the checkpoint holds an architecture of your own: build one, and pass it as model="
        )
    if (claimed := architecture.claimed_elements(spec)) > stored:
        raise CheckpointError(
            f"the checkpoint is damaged: it claims a model of {claimed:,} numbers, "
            f"and holds {stored:,}"
        )
    model = architecture.build(spec)
    return model.double() if state["float64"] else model


def _check_configuration(model: nn.Module, stored: dict[str, State]) -> None:
    for path, options in architecture.configuration(model).items():
        for name, here in options.items():
            there = stored.get(path, {}).get(name, here)
            numbers = isinstance(here, float) and isinstance(there, float)
            if not (math.isclose(here, there, rel_tol=1e-6) if numbers else here == there):
                label = "prior (sigma)" if name == "sigma" else name
                raise CheckpointError(
                    f"the checkpoint does not fit the model: the {label} of {path} is "
                    f"{there!r} in the file and {here!r} in the model"
                )


def _check_fits(model: nn.Module, weights: dict[str, Tensor]) -> None:
    own = model.state_dict()
    optional = tuple(
        f"{path}.{key}".lstrip(".")
        for path, module in model.named_modules()
        for key in getattr(module, "_optional_state", ())
    )
    for name in sorted(own.keys() | weights.keys()):
        here, there = (tuple(side[name].shape) if name in side else None for side in (own, weights))
        resizes = here is not None and there is not None and name.endswith(_ANY_SHAPE)
        if here != there and not resizes and not name.startswith(optional):
            raise CheckpointError(
                f"the checkpoint does not fit the model: the shape of {name} is "
                f"{there or 'absent'} in the file and {here or 'absent'} in the model"
            )
