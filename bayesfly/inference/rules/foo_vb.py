"""Fixed-point Operator for Online Variational Bayes, diagonal form (Zeno et al.)."""

from dataclasses import dataclass

from bayesfly.inference.rules.base import Changes, Synapses
from bayesfly.inference.rules.bayesian import BayesianRule
from bayesfly.inference.rules.primitives import clip, limit, sqrt, where


@dataclass(frozen=True, kw_only=True)
class FOOVB(BayesianRule):
    """Online variational learning that never forgets, and so grows rigid on a long stream.

    ::

        d_mu   = -sigma^2 g_mu
        sigma <- sigma (sqrt(1 + a^2) - a),   a = sigma g_sigma / 2

    The root is added, as in the original method. The MESU authors' JAX code subtracts it.

    It takes ``lr_mu``, ``lr_sigma`` (which scales ``a``), ``max_step``, ``sigma_min``,
    ``sigma_max``, ``lr_plain``, ``temperature``, and ``adaptive`` with its ``beta1`` and ``beta2``.
    """

    name = "foo-vb"
    fusable = True
    skips_zero_gradient = True

    def update(self, p: Synapses) -> Changes:
        if self.adaptive:
            return self._adaptive_update(p)
        a = limit(0.5 * self.lr_sigma * p.grad_sigma * p.sigma, 1e18)  # its square stays finite
        # sqrt(1 + a^2) - a cancels to 0 for large a. Its reciprocal is a sum, and does not.
        total = sqrt(1 + a * a) + abs(a)
        cap = self._cap(p)
        factor = clip(where(a > 0, 1 / total, total), 1 - cap, 1 + cap)
        return {"mu": self._next_mu(p), "sigma": self._bounded(p.sigma * factor)}
