"""What EWC and SI share: a spring that ties each weight to an anchor, over SGD or Adam."""

from dataclasses import dataclass

from bayesfly.common import checks
from bayesfly.inference.rules import adam
from bayesfly.inference.rules.base import Changes, Synapses
from bayesfly.inference.rules.descent import Descent
from bayesfly.inference.rules.primitives import Elements, limit


@dataclass(frozen=True, kw_only=True)
class Anchored(Descent):
    """Options of the rules that penalise the distance from earlier weights.

    Args:
        optimizer: ``"sgd"`` or ``"adam"``. Adam runs on the autograd engine only.
    """

    optimizer: str = "sgd"

    def __post_init__(self) -> None:
        super().__post_init__()
        if checks.one_of("optimizer", self.optimizer, ("sgd", "adam")) == "adam":
            object.__setattr__(self, "slots", (*type(self).slots, *adam.SLOTS))
            object.__setattr__(self, "fusable", False)
        checks.positive("lr", self.lr)

    def start(self, p: Synapses) -> Changes:
        return {"anchor": p.weight}

    def _stable(self, stiffness: Elements) -> Elements:
        """Under SGD at most 1 / lr, at which one step lands on the anchor.

        A stiffer spring would overshoot, and from 2 / lr on diverge.
        """
        return limit(stiffness, 1 / self.lr) if self.optimizer == "sgd" else stiffness

    def _descend(self, p: Synapses, stiffness: Elements) -> tuple[Elements, Changes]:
        """The step on each weight, and the new weight with the optimizer's slots."""
        direction = self._clipped(p.grad + stiffness * (p.weight - p.anchor))
        slots: Changes = {}
        if self.optimizer == "adam":
            direction, slots = adam.adam_direction(p, direction)
        return -self.lr * direction, {"weight": p.weight - self.lr * direction, **slots}
