"""All that a learner keeps between calls, as one plain object. Checkpoints store exactly this."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from bayesfly.common import checks
from bayesfly.inference.engines import choice
from bayesfly.inference.engines.weights import Slots
from bayesfly.inference.prepared.predict import MAX_SAMPLES
from bayesfly.inference.replay.rehearsal import Rehearsal
from bayesfly.inference.rules.base import Rule
from bayesfly.inference.training.budget import Budget
from bayesfly.likelihoods.base import Likelihood


@dataclass
class Settings:
    """The learner's arguments of the same names, checked, and whether no rule was named."""

    batch_size: int | None
    samples: int | None
    seed: int
    engine: str
    on_bad: str
    rule_is_default: bool = False

    def __post_init__(self) -> None:
        if self.samples is not None:
            self.samples = checks.count("samples", self.samples, maximum=MAX_SAMPLES)
        self.seed = checks.draw_seed(self.seed)
        checks.one_of("engine", self.engine, choice.NAMES)
        checks.one_of("on_bad", self.on_bad, ("raise", "skip"))
        if self.batch_size is not None:
            self.batch_size = checks.count("batch_size", self.batch_size)


class Training(NamedTuple):
    """What a model keeps of its latest learner's state, for the next one to go on with."""

    rule: Rule
    settings: Settings
    slots: Slots
    task_samples: Counter[str]
    tasks: int
    budget: Budget | None
    rehearsal: Rehearsal | None


@dataclass
class LearnerState:
    """A learner without anything that can be derived.

    Attributes:
        model: The model itself, outside any of torch's wrappers.
        slots: The rule's state for each weight, those that are frozen for now included.
        task_samples: Samples since the last boundary, for the model ("") and each of its heads.
        position: Samples of the latest stream that lie behind.
        tasks: Task boundaries passed.
        extra: The user's own data.
        budget: What has been spent on labels, if only a share of them is learned from.
        rehearsal: The replay, if there is one.
    """

    model: nn.Module
    rule: Rule
    likelihood: Likelihood
    settings: Settings
    slots: Slots = field(default_factory=dict)
    task_samples: Counter[str] = field(default_factory=Counter)
    position: int = 0
    tasks: int = 0
    extra: Any = None
    budget: Budget | None = None
    rehearsal: Rehearsal | None = None

    def training(self) -> Training:
        progress = self.slots, self.task_samples, self.tasks
        return Training(self.rule, self.settings, *progress, self.budget, self.rehearsal)
