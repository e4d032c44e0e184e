"""What the deterministic rules share: a learning rate and optional gradient clipping."""

from dataclasses import dataclass

from bayesfly.common import checks
from bayesfly.inference.rules.base import Rule
from bayesfly.inference.rules.primitives import Elements, limit


@dataclass(frozen=True, kw_only=True)
class Descent(Rule):
    """Options of the rules that descend the batch's mean loss.

    Args:
        lr: The learning rate.
        clip_grad: Hold each element of the gradient, penalty included, within this of zero.
    """

    lr: float = 0.002
    clip_grad: float | None = None

    def __post_init__(self) -> None:
        checks.real("lr", self.lr, low=0)
        if self.clip_grad is not None:
            checks.positive("clip_grad", self.clip_grad)

    def _clipped(self, grad: Elements) -> Elements:
        return grad if self.clip_grad is None else limit(grad, self.clip_grad)
