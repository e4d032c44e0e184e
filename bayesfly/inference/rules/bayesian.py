"""What MESU and FOO-VB share: the step on the means, its cap, and the bounds on sigma."""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from bayesfly.common import checks
from bayesfly.inference.rules import adaptive
from bayesfly.inference.rules.base import Changes, Rule, Synapses
from bayesfly.inference.rules.primitives import Elements, clip, limit, sqrt
from bayesfly.inference.rules.sgd import SGD
from bayesfly.models.gaussian import GaussianParameter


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
        lr_plain: The SGD rate, on the mean loss, of plain parameters such as BatchNorm's. None is
            0.01, or under ``adaptive`` that same step.
        temperature: Scales the variance of the training noise, and leaves the step's formula
            alone. Predictions draw the whole noise.
        adaptive: Take the step that deep networks need, in place of the paper's: the means follow
            the gradient over its recent size, and sigma shrinks with the squared gradient. None
            takes it for a network from `bayesianize`, unless ``lr_mu``, ``lr_sigma`` or
            ``max_step`` is changed.
        beta1: Under ``adaptive``, the decay of the mean gradient.
        beta2: Under ``adaptive``, the decay of the gradient's peak.
    """

    bayesian = True

    lr_mu: float = 1.0
    lr_sigma: float = 1.0
    max_step: float | None = None
    sigma_min: float = 1e-10
    sigma_max: float = 1e3
    lr_plain: float | None = None
    temperature: float = 1.0
    adaptive: bool | None = None
    beta1: float = 0.9
    beta2: float = 0.999

    def __post_init__(self) -> None:
        for name in ("lr_mu", "lr_sigma", "temperature"):
            checks.real(name, getattr(self, name), low=0)
        if self.lr_plain is not None:
            checks.real("lr_plain", self.lr_plain, low=0)
        for name in ("beta1", "beta2"):
            checks.real(name, getattr(self, name), 0, 0.999999)
        if self.adaptive not in (None, False, True):
            raise ValueError(f"adaptive must be True, False or None, got {self.adaptive!r}")
        if self.adaptive:
            if self.max_step == math.inf:
                raise ValueError(
                    "the adaptive step is a fraction of max_step, which must be finite"
                )
            object.__setattr__(self, "slots", (*type(self).slots, *adaptive.SLOTS))
            object.__setattr__(self, "skips_zero_gradient", False)  # the mean gradient moves them
        if self.adaptive is not None:  # a kernel would take 1 for a number to be given at run time
            object.__setattr__(self, "adaptive", bool(self.adaptive))
        if self.max_step is not None:
            checks.positive("max_step", self.max_step, infinite=True)
        low = checks.positive("sigma_min", self.sigma_min)
        if low > checks.positive("sigma_max", self.sigma_max, infinite=True):
            raise ValueError(f"sigma_min {low} exceeds sigma_max {self.sigma_max}")

    @property
    def noise_scale(self) -> float:
        return math.sqrt(self.temperature)

    @property
    def needs_grad_sigma(self) -> bool:
        return not self.adaptive

    def _suited_to(self, gaussians: Collection[GaussianParameter]) -> Self:
        """The rule with the adaptive step, if that was left open and these weights call for it."""
        papers_step = (self.lr_mu, self.lr_sigma, self.max_step) != (1, 1, None)
        own_formula = not type(self).update.__module__.startswith(f"{__package__}.")
        if self.adaptive is not None or papers_step or own_formula:
            return self
        converted = any(gaussian.converted for gaussian in gaussians)
        return dataclasses.replace(self, adaptive=True) if converted else self

    def _for_plain(
        self, gaussians: Collection[GaussianParameter], plain: Collection[Tensor]
    ) -> Rule:
        """The rule that trains the plain tensors beside these Gaussians, on the mean loss."""
        if self.lr_plain is not None or not self.adaptive:
            return SGD(lr=0.01 if self.lr_plain is None else self.lr_plain)
        options = {name: getattr(self, name) for name in ("lr_mu", "max_step", "beta1", "beta2")}
        return adaptive.PlainStep(**options, **adaptive.plain_scales(gaussians, plain))

    def start(self, p: Synapses) -> Changes:
        return {"sigma": p.sigma.clamp(self.sigma_min, self.sigma_max)}

    def _adaptive_update(self, p: Synapses) -> Changes:
        step, moments = adaptive.step(self, p, p.grad_mu)
        sigma = adaptive.narrowed(p, moments["peak_grad"], self.lr_sigma)
        return {"mu": p.mu - p.sigma * step, "sigma": self._bounded(sigma), **moments}

    def _cap(self, p: Synapses) -> Elements:
        return clip(1 / sqrt(p.batch_size), 0.05, 0.5) if self.max_step is None else self.max_step

    def _next_mu(self, p: Synapses) -> Elements:
        return p.mu - p.sigma * limit(self.lr_mu * p.grad_mu * p.sigma, self._cap(p))

    def _bounded(self, sigma: Elements) -> Elements:
        return clip(sigma, self.sigma_min, self.sigma_max)
