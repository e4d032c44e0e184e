"""Shrink and Perturb (Ash and Adams, 2020)."""

from dataclasses import dataclass

from bayesfly.common import checks
from bayesfly.inference.rules.base import Changes, Synapses
from bayesfly.inference.rules.sgd import SGD


@dataclass(frozen=True, kw_only=True)
class ShrinkPerturb(SGD):
    """SGD, with ``w <- (1 - shrink) w + perturb w_0`` at each task's end.

    As in the fly paper's formula, w_0 is the weight's own random initial value. Ash and Adams draw
    a new one each time.

    Args:
        shrink: The fraction of each weight that is removed.
        perturb: The fraction of its initial value that is added.
    """

    name = "shrink-perturb"
    slots = ("initial",)
    needs_boundaries = True

    shrink: float = 1e-4
    perturb: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.real("shrink", self.shrink, 0, 1)
        checks.real("perturb", self.perturb, low=0)

    def start(self, p: Synapses) -> Changes:
        return {"initial": p.weight}

    def end_task(self, p: Synapses) -> Changes:
        return {"weight": (1 - self.shrink) * p.weight + self.perturb * p.initial}
