"""Stochastic gradient descent."""

from dataclasses import dataclass

from bayesfly.inference.rules.base import Changes, Synapses
from bayesfly.inference.rules.descent import Descent


@dataclass(frozen=True, kw_only=True)
class SGD(Descent):
    """``w <- w - lr g``, with nothing against forgetting. It takes ``lr`` and ``clip_grad``."""

    name = "sgd"
    fusable = True
    skips_zero_gradient = True

    def update(self, p: Synapses) -> Changes:
        return {"weight": p.weight - self.lr * self._clipped(p.grad)}
