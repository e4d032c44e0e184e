"""All that a learner keeps between calls, as plain objects. Checkpoints store exactly this."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from bayesfly.inference.replay.rehearsal import Rehearsal
from bayesfly.inference.rules.base import Rule, Slots
from bayesfly.inference.training.budget import Budget
from bayesfly.likelihoods.base import Likelihood


@dataclass
class Settings:
    """The learner's arguments of the same names, and whether no rule was named."""

    batch_size: int | None
    samples: int | None
    seed: int
    engine: str
    on_bad: str
    rule_is_default: bool = False


@dataclass
class LearnerState:
    """A learner without its model. The model keeps its latest one, for the next to go on from.

    Attributes:
        slots: The rule's state for each weight, those that are frozen for now included.
        task_samples: Samples since the last boundary, for the model ("") and each of its heads.
        position: Samples of the latest stream that lie behind.
        tasks: Task boundaries passed.
        extra: The user's own data.
        budget: What has been spent on labels, if only a share of them is learned from.
        rehearsal: The replay, if there is one.
    """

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
