"""The step that the Bayesian rules take on deep networks.

In the papers' step, sigma^2 g, one sigma sets both the noise and the rate, and gradients differ by
orders of magnitude between layers: a sigma that lets every layer learn drowns the network. Here a
mean moves by a fraction of its sigma, whatever the size of its gradient g::

    m         <- beta1 m + (1 - beta1) g
    u         <- max(beta2 u, |g|)
    mu        <- mu - lr_mu pace sigma m / u
    1/sigma^2 <- 1/sigma^2 + lr_sigma (30 g^2 + 0.02 (g / u)^2 / sigma_p^2)

m / u is the direction of AdaMax (Kingma and Ba, 2015). The squared gradient of the summed loss
estimates the batch's Fisher information, so what the data has pinned down still stays put. The last
term does not depend on the size of g. It lets layers with tiny gradients settle too.
"""

import statistics
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from bayesfly.inference.rules.base import Changes, Rule, Synapses
from bayesfly.inference.rules.primitives import Elements, clip, sqrt, where
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.spread import depth_factor, root_mean_square

SLOTS = ("mean_grad", "peak_grad")
_PACE_AT_32 = 0.8  # the largest step at batch 32, as a fraction of sigma
# A converted layer starts far narrower than its posterior would be, to keep the noise low. Counted
# once, the evidence would hardly narrow it, and would protect nothing.
_EVIDENCE = 30.0
_SETTLING = 0.02
_SMALLEST_PEAK = 1e-8
_NEGLIGIBLE = 1e-30  # a mean left to decay below this turns denormal, which is slow


def step(options: Any, p: Synapses, grad: Elements) -> tuple[Elements, Changes]:
    """The step in units of sigma, and the new slots. The pace grows as the root of the batch."""
    mean = options.beta1 * p.mean_grad + (1 - options.beta1) * grad
    mean = where(abs(mean) > _NEGLIGIBLE, mean, 0.0)
    size, decayed = abs(grad) + _SMALLEST_PEAK, options.beta2 * p.peak_grad
    peak = where(size > decayed, size, decayed)
    pace = options.max_step
    if pace is None:
        pace = clip(_PACE_AT_32 * sqrt(p.batch_size / 32), 0.0, 1.0)
    return options.lr_mu * pace * mean / peak, {"mean_grad": mean, "peak_grad": peak}


def narrowed(p: Synapses, peak: Elements, rate: Elements) -> Elements:
    """Sigma after one batch. Its variance at most halves, so one outlier cannot freeze a weight."""
    evidence, settling = p.sigma * p.grad_mu, p.grad_mu / peak * p.sigma / p.sigma_prior
    growth = rate * (_EVIDENCE * evidence * evidence + _SETTLING * settling * settling)
    return p.sigma / sqrt(1 + clip(growth, 0.0, 1.0))


@dataclass(frozen=True, kw_only=True)
class PlainStep(Rule):
    """The same step for a plain tensor, with a fixed ``scale`` in the place of sigma.

    The scale is ``widest`` for a vector. For a matrix it is ``relative`` times its first root mean
    square, if that is less.
    """

    name = "adaptive"
    slots = (*SLOTS, "scale")
    fusable = True

    lr_mu: float
    max_step: float | None
    beta1: float
    beta2: float
    relative: float
    widest: float

    def start(self, p: Synapses) -> Changes:
        own = self.relative * root_mean_square(p.weight) if p.weight.ndim > 1 else 0
        return {"scale": min(own or self.widest, self.widest)}

    def update(self, p: Synapses) -> Changes:
        size, moments = step(self, p, p.grad)
        return {"weight": p.weight - p.scale * size, **moments}


def plain_scales(
    gaussians: Collection[GaussianParameter], plain: Collection[Tensor]
) -> dict[str, float]:
    """`PlainStep`'s scales, from the Gaussians' priors, which tell how gentle to be."""
    matrices = [gaussian for gaussian in gaussians if gaussian.mu.ndim > 1] or list(gaussians)
    widths = [float(gaussian.sigma_prior) for gaussian in matrices]
    sizes = [root_mean_square(gaussian.mu_prior) for gaussian in matrices]
    ratios = [width / size for width, size in zip(widths, sizes, strict=True) if size]
    share = depth_factor(sum(tensor.ndim > 1 for tensor in plain))
    return {
        "relative": share * statistics.median_low(ratios or [0.1]),
        "widest": share * min(statistics.median_low(widths), 0.05),
    }
