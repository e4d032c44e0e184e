"""The base class of all learning rules."""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar

from torch import Tensor

from bayesfly.inference.rules.primitives import Elements

Changes = dict[str, Elements]
Slots = dict[str, dict[str, Tensor]]  # for each weight's name, the rule's state


class Synapses(SimpleNamespace):
    """What a rule sees of one weight tensor. Entries are tensors of its shape, or numbers.

    Always there: the rule's own slots, and either ``weight`` or, for a Bayesian rule, ``mu``,
    ``sigma``, ``mu_prior`` and ``sigma_prior``.

    In ``update`` also: ``batch_size``, and ``grad`` (of the batch's mean loss) or, for a Bayesian
    rule, ``grad_mu`` and ``grad_sigma`` (of its summed loss). A rule that sets ``needs_fisher``
    gets ``grad_squared``, the mean of the squared gradients of single samples.

    In ``end_task`` also: ``samples``, the number learned from since the last boundary, and
    ``grad_squared`` over the data given to ``Learner.end_task``, or None.
    """


@dataclass(frozen=True)
class Rule:
    """A frozen set of hyper-parameters and a pure elementwise update.

    Subclass it as a frozen dataclass and write `update`. Every hook reads a `Synapses` and returns
    the entries that change, without writing to its argument.

    Attributes:
        name: What results and messages call the rule. By default, the class's name.
        bayesian: Whether it trains ``mu`` and ``sigma``, or plain weights.
        slots: Names of the state that it keeps for each weight. They start at zero.
        needs_boundaries: Whether it relies on `end_task`.
        needs_fisher: Whether it reads ``grad_squared``.
        fusable: Whether the fused engine may compile `update` and `forget`. They must then use
            only arithmetic, comparisons, ``clip``, ``limit``, ``sqrt``, ``exp`` and ``where``, and
            never branch on a float option, which is a run-time argument.
        skips_zero_gradient: Whether a zero gradient changes nothing, so that idle units can be
            skipped.

    >>> @dataclass(frozen=True)
    ... class Momentum(Rule):
    ...     lr: float = 0.01
    ...     slots = ("velocity",)
    ...
    ...     def update(self, p):
    ...         velocity = 0.9 * p.velocity + p.grad
    ...         return {"weight": p.weight - self.lr * velocity, "velocity": velocity}
    >>> Momentum(lr=0.5).update(Synapses(weight=1.0, grad=1.0, velocity=0.0))
    {'weight': 0.5, 'velocity': 1.0}
    """

    name: ClassVar[str] = "rule"
    bayesian: ClassVar[bool] = False
    slots: ClassVar[tuple[str, ...]] = ()
    needs_boundaries: ClassVar[bool] = False
    needs_fisher: ClassVar[bool] = False
    fusable: ClassVar[bool] = False
    skips_zero_gradient: ClassVar[bool] = False
    _has_matrices: ClassVar[bool] = False  # whether layers have a matrix posterior under it
    _window_is_rows = False  # whether `window` counts samples, and not steps
    _batch_size: ClassVar[int] = 1  # for arrays, unless the call gives one

    def __init_subclass__(cls) -> None:
        own = vars(cls)
        if "name" not in own and cls.update is not Rule.update:  # else it is a base of others
            cls.name = cls.__name__
        # These are promises about one formula, so a new formula has to make them again.
        if "update" in own or "forget" in own:
            for promise in ("fusable", "skips_zero_gradient"):
                if promise not in own and getattr(cls, promise):
                    setattr(cls, promise, False)

    def __post_init__(self) -> None:
        """Check the hyper-parameters."""

    @property
    def window(self) -> float:
        """The memory window in steps. If finite, `forget` runs every max(1, window // 1024)."""
        return math.inf

    @property
    def noise_scale(self) -> float:
        """The factor on the standard normal noise of a training pass."""
        return 1.0

    @property
    def needs_grad_sigma(self) -> bool:
        """Whether `update` reads ``grad_sigma``. If not, a backend may leave it out."""
        return self.bayesian

    def start(self, p: Synapses) -> Changes:
        """Set what does not start at zero, before the first step."""
        return {}

    def update(self, p: Synapses) -> Changes:
        """Learn from one batch."""
        raise NotImplementedError(f"{type(self).__name__} must define update(self, p)")

    def forget(self, p: Synapses, steps: Elements) -> Changes:
        """Apply ``steps`` steps' worth of forgetting at once. Entries are float64 here."""
        return {}

    def end_task(self, p: Synapses) -> Changes:
        """React to a task boundary."""
        return {}
