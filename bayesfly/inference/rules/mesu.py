"""Metaplasticity from Synaptic Uncertainty (Bonnet, Cottart et al., 2025)."""

from dataclasses import dataclass

from bayesfly.common import checks
from bayesfly.inference.rules.base import Changes, Synapses
from bayesfly.inference.rules.bayesian import BayesianRule
from bayesfly.inference.rules.primitives import Elements, exp, limit, sqrt, where

_WINDOW = 300_000


@dataclass(frozen=True, kw_only=True)
class MESU(BayesianRule):
    """Online variational learning that forgets what lies more than ``N`` steps back.

    ::

        d_mu    = -sigma^2 g_mu        + sigma^2 (mu_p - mu) / (N sigma_p^2)
        d_sigma = -sigma^2 g_sigma / 2 + sigma (sigma_p^2 - sigma^2) / (2 N sigma_p^2)

    The first terms are applied at each step. The second are integrated exactly and applied every
    max(1, N // 1024) steps in float64, because float32 rounds a single step's share away. The
    authors' PyTorch code has no 1/2, so its ``c_sigma`` is half of ``lr_sigma``.

    Args:
        N: The memory window, in steps. ``math.inf`` never forgets.
        mu_prior: The prior's mean, in place of each parameter's own.
        sigma_prior: The prior's deviation, in place of each parameter's own.

    It also takes ``lr_mu``, ``lr_sigma``, ``max_step``, ``sigma_min``, ``sigma_max``,
    ``lr_plain``, ``temperature``, and ``adaptive`` with its ``beta1`` and ``beta2``. The adaptive
    step, which converted networks take by default, replaces the first terms and keeps the second.
    """

    name = "mesu"
    fusable = True
    skips_zero_gradient = True

    N: float | None = _WINDOW
    mu_prior: float | None = None
    sigma_prior: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.positive("N", self.window if self._window_is_rows else self.N, infinite=True)
        if self.mu_prior is not None:
            checks.real("mu_prior", self.mu_prior)
        if self.sigma_prior is not None:
            checks.positive("sigma_prior", self.sigma_prior)

    @property
    def window(self) -> float:
        return _WINDOW if self.N is None else self.N

    def update(self, p: Synapses) -> Changes:
        if self.adaptive:
            return self._adaptive_update(p)
        shrink = limit(0.5 * self.lr_sigma * p.grad_sigma * p.sigma, self._cap(p))
        return {"mu": self._next_mu(p), "sigma": self._bounded(p.sigma - p.sigma * shrink)}

    def forget(self, p: Synapses, steps: Elements) -> Changes:
        mu_prior = p.mu_prior if self.mu_prior is None else self.mu_prior
        sigma_prior = p.sigma_prior if self.sigma_prior is None else self.sigma_prior
        # The floor keeps the limit lr_sigma -> 0, in which the means still decay.
        rate = where(self.lr_sigma > 1e-6, self.lr_sigma, 1e-6)
        kept = exp(-rate * steps / self.window)
        # The old precision over the new one, which is kept / sigma^2 + (1 - kept) / sigma_p^2.
        growth = 1 / (kept + (1 - kept) / (sigma_prior * sigma_prior) * p.sigma * p.sigma)
        return {
            "mu": mu_prior + (p.mu - mu_prior) * (kept * growth) ** (self.lr_mu / rate),
            "sigma": self._bounded(p.sigma * sqrt(growth)),
        }
