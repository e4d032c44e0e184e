"""Synaptic intelligence (Zenke, Poole and Ganguli, 2017)."""

import math
from dataclasses import dataclass

from bayesfly.common import checks
from bayesfly.inference.rules import adam
from bayesfly.inference.rules.anchored import Anchored
from bayesfly.inference.rules.base import Changes, Synapses
from bayesfly.inference.rules.primitives import clip


@dataclass(frozen=True, kw_only=True)
class SI(Anchored):
    """Adds ``c * sum(importance (w - anchor)^2)`` to the loss.

    Over a task, each weight integrates ``-g dw``: its share of the fall in the task's own loss,
    without the penalty. At the boundary its importance grows by that integral over
    ``(w - anchor)^2 + damping``, clipped at 0. Adam, if used, starts afresh there.

    Args:
        c: The penalty's strength.
        damping: Keeps the importance of a weight that hardly moved finite.
    """

    name = "si"
    slots = ("anchor", "importance", "path")
    needs_boundaries = True
    fusable = True

    c: float = 1e-4
    damping: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.real("c", self.c, low=0)
        checks.positive("damping", self.damping)

    def update(self, p: Synapses) -> Changes:
        step, changes = self._descend(p, self._stable(2 * self.c * p.importance))
        return changes | {"path": p.path - p.grad * step}

    def end_task(self, p: Synapses) -> Changes:
        gain = clip(p.path / ((p.weight - p.anchor) ** 2 + self.damping), 0, math.inf)
        reset = dict.fromkeys(adam.SLOTS if self.optimizer == "adam" else (), 0)
        return {"anchor": p.weight, "importance": p.importance + gain, "path": 0, **reset}
