"""Adam (Kingma and Ba, 2015)."""

from dataclasses import dataclass

from bayesfly.common import checks
from bayesfly.inference.rules.base import Changes, Synapses
from bayesfly.inference.rules.descent import Descent
from bayesfly.inference.rules.primitives import Elements, sqrt

# Each weight counts its own steps, so that those of an idle or grown head start fresh.
SLOTS = ("mean_grad", "mean_square", "count")


def adam_direction(
    p: Synapses, grad: Elements, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8
) -> tuple[Elements, Changes]:
    """The direction that Adam descends, and its new slots."""
    count = p.count + 1
    mean = beta1 * p.mean_grad + (1 - beta1) * grad
    square = beta2 * p.mean_square + (1 - beta2) * grad * grad
    direction = mean / (1 - beta1**count) / (sqrt(square / (1 - beta2**count)) + eps)
    return direction, {"mean_grad": mean, "mean_square": square, "count": count}


@dataclass(frozen=True, kw_only=True)
class Adam(Descent):
    """Steps along the mean gradient over the root of its mean square, as ``torch.optim.Adam``.

    Args:
        lr: The learning rate.
        beta1: Decay of the mean gradient.
        beta2: Decay of the mean square.
        eps: Added to the root.
    """

    name = "adam"
    slots = SLOTS

    lr: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.real("beta1", self.beta1, 0, 0.999999)
        checks.real("beta2", self.beta2, 0, 0.999999)
        checks.positive("eps", self.eps)

    def update(self, p: Synapses) -> Changes:
        direction, slots = adam_direction(
            p, self._clipped(p.grad), self.beta1, self.beta2, self.eps
        )
        return {"weight": p.weight - self.lr * direction, **slots}
