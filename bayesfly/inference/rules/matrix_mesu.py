"""MESU with a matrix-normal posterior for each layer."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from bayesfly.inference.rules.mesu import MESU
from bayesfly.models.gaussian import GaussianParameter


@dataclass(frozen=True, kw_only=True)
class MatrixMESU(MESU):
    """MESU's step and window, with covariances C over each layer's inputs and U over its outputs.

    The weights then know which directions old data has fixed, and move in the others. For inputs A,
    the summed loss's gradients G at the outputs, and a draw F of the Fisher there::

        C <- (C^-1 + A' diag(h) A)^-1,   h_i = mean(f_i * U f_i)
        W <- W - U G' A C
        S <- S + F' F,                   U = ((S / mean(diag S) + I) / 2)^-1

    Forgetting takes ``C^-1`` to ``k C^-1 + (1 - k) I / p``, with k = exp(-steps / N), and the means
    towards the prior's with it. Training draws no noise, unlike matrix-variate FOO-VB (Zeno et al.,
    2021), and the factors are a posterior, not K-FAC's running means. It is close to the online
    Kronecker Laplace approximation (Ritter et al., 2018), with a step in the place of its penalty.

    It applies to `BayesianLinear` and `BayesianConv2d`. Other Gaussians, and those that layers
    share, take `MESU`. Arrays are learned in batches of 64 unless ``batch_size`` is given.

    Args:
        N: The memory window, in steps. None is 300,000 rows, at any batch size.
        sigma_prior: The root of p. By default 2 / sqrt(fan_in), or for a converted layer eight
            times its own prior's.
        mu_prior: The prior's mean, in place of each parameter's own.
        lr_mu: Scales the step on the means.

    `MESU`'s further options are for the other weights.
    """

    name = "matrix-mesu"
    _has_matrices = True
    _batch_size = 64

    N: float | None = None

    @property
    def _window_is_rows(self) -> bool:  # type: ignore[override]
        return self.N is None

    def _suited_to(self, gaussians: Collection[GaussianParameter]) -> Self:
        if self.adaptive is None and any(gaussian.converted for gaussian in gaussians):
            return dataclasses.replace(self, adaptive=True)
        return self
