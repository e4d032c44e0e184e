"""Elastic weight consolidation (Kirkpatrick et al., 2017; online, Schwarz et al., 2018)."""

from dataclasses import dataclass

from bayesfly.common import checks
from bayesfly.inference.rules.anchored import Anchored
from bayesfly.inference.rules.base import Changes, Synapses
from bayesfly.inference.rules.primitives import where


@dataclass(frozen=True, kw_only=True)
class EWC(Anchored):
    """Adds ``lam / 2 * sum(F (w - anchor)^2)`` to the loss, and renews both at each task's end.

    F is the mean of each sample's squared gradient. It is gathered as the task passes, at the
    weights of that moment, so no data is stored. ``learner.end_task(data)`` takes it instead from
    a second pass at the final weights, as the textbook does.

    Args:
        lam: The penalty's strength.
        anchors: ``"online"`` keeps the latest weights as the anchor, with F = decay F + new F.
            ``"separate"`` has an anchor and an F for every task. Their penalties add up to a single
            parabola, which is what is stored, so memory does not grow.
        decay: What an online F keeps at each boundary.
    """

    name = "ewc"
    slots = ("anchor", "fisher", "gathered")
    needs_boundaries = True
    needs_fisher = True
    fusable = True

    lam: float = 2.0
    anchors: str = "online"
    decay: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.real("lam", self.lam, low=0)
        checks.real("decay", self.decay, 0, 1)
        checks.one_of("anchors", self.anchors, ("online", "separate"))

    def update(self, p: Synapses) -> Changes:
        _, changes = self._descend(p, self._stable(self.lam * p.fisher))
        return changes | {"gathered": p.gathered + p.batch_size * p.grad_squared}

    def end_task(self, p: Synapses) -> Changes:
        new = p.gathered / p.samples if p.grad_squared is None else p.grad_squared
        if self.anchors == "online":
            return {"anchor": p.weight, "fisher": self.decay * p.fisher + new, "gathered": 0}
        fisher = p.fisher + new
        anchor = where(fisher > 0, p.anchor + new / fisher * (p.weight - p.anchor), p.weight)
        return {"anchor": anchor, "fisher": fisher, "gathered": 0}
