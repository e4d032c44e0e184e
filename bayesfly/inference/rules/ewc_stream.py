"""EWC without task boundaries, the streaming baseline of the MESU paper."""

from dataclasses import dataclass

from bayesfly.common import checks
from bayesfly.inference.rules.anchored import Anchored
from bayesfly.inference.rules.base import Changes, Synapses


@dataclass(frozen=True, kw_only=True)
class StreamingEWC(Anchored):
    """Online EWC in which every step is a task: F = decay F + g^2.

    The anchor is the weight from before the latest step. From after it, the penalty would be zero.
    Unlike in `EWC` and `SI`, the stiffness lam F has no ceiling: the published results depend on
    the rare steps that overshoot.

    Args:
        lam: The penalty's strength.
        decay: What F keeps at each step.
    """

    name = "ewc-stream"
    slots = ("anchor", "fisher")
    needs_fisher = True
    fusable = True

    lam: float = 5.0
    decay: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.real("lam", self.lam, low=0)
        checks.real("decay", self.decay, 0, 1)

    def update(self, p: Synapses) -> Changes:
        _, changes = self._descend(p, self.lam * p.fisher)
        return changes | {"anchor": p.weight, "fisher": self.decay * p.fisher + p.grad_squared}
