"""L2 Init (Kumar, Marklund and Van Roy, 2024)."""

from dataclasses import dataclass

from bayesfly.common import checks
from bayesfly.inference.rules.base import Changes, Synapses
from bayesfly.inference.rules.descent import Descent


@dataclass(frozen=True, kw_only=True)
class L2Init(Descent):
    """SGD with ``alpha * sum((w - w_0)^2)`` added to the loss, which preserves plasticity.

    Args:
        alpha: The strength of the pull towards the initial weights.
    """

    name = "l2-init"
    slots = ("initial",)
    fusable = True

    alpha: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.real("alpha", self.alpha, low=0)

    def start(self, p: Synapses) -> Changes:
        return {"initial": p.weight}

    def update(self, p: Synapses) -> Changes:
        grad = p.grad + 2 * self.alpha * (p.weight - p.initial)
        return {"weight": p.weight - self.lr * self._clipped(grad)}
