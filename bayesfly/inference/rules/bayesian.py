"""What MESU and FOO-VB share: the step on the means, its cap, and the bounds on sigma."""

from dataclasses import dataclass

from bayesfly.common import checks
from bayesfly.inference.rules.base import Changes, Rule, Synapses
from bayesfly.inference.rules.primitives import Elements, clip, limit, sqrt


@dataclass(frozen=True, kw_only=True)
class BayesianRule(Rule):
    """Options of the rules that train Gaussian weights.

    Args:
        lr_mu: Scales the step on the means.
        lr_sigma: Scales the step on sigma.
        max_step: The largest step, as a fraction of sigma. None follows the batch size, as
            1 / sqrt(batch) within [0.05, 0.5]: batches diverge without a cap, and a tight one harms
            long streams of single samples. ``math.inf`` turns it off.
        sigma_min: The lower bound of sigma.
        sigma_max: The upper bound of sigma.
        lr_plain: The SGD rate, on the mean loss, of plain parameters such as BatchNorm's.
    """

    bayesian = True

    lr_mu: float = 1.0
    lr_sigma: float = 1.0
    max_step: float | None = None
    sigma_min: float = 1e-10
    sigma_max: float = 1e3
    lr_plain: float = 0.01

    def __post_init__(self) -> None:
        for name in ("lr_mu", "lr_sigma", "lr_plain"):
            checks.real(name, getattr(self, name), low=0)
        if self.max_step is not None:
            checks.positive("max_step", self.max_step, infinite=True)
        low = checks.positive("sigma_min", self.sigma_min)
        if low > checks.positive("sigma_max", self.sigma_max, infinite=True):
            raise ValueError(f"sigma_min {low} exceeds sigma_max {self.sigma_max}")

    def start(self, p: Synapses) -> Changes:
        return {"sigma": self._bounded(p.sigma)}

    def _cap(self, p: Synapses) -> Elements:
        return clip(1 / sqrt(p.batch_size), 0.05, 0.5) if self.max_step is None else self.max_step

    def _next_mu(self, p: Synapses) -> Elements:
        return p.mu - p.sigma * limit(self.lr_mu * p.grad_mu * p.sigma, self._cap(p))

    def _bounded(self, sigma: Elements) -> Elements:
        return clip(sigma, self.sigma_min, self.sigma_max)
