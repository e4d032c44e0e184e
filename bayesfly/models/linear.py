"""The Gaussian counterpart of ``nn.Linear``."""

from torch import Tensor
from torch.nn import functional

from bayesfly.common import checks
from bayesfly.models.layer import GaussianLayer, initial_posterior


class BayesianLinear(GaussianLayer):
    """A linear layer with mean-field Gaussian weights: (..., in_features) to (..., out_features).

    It samples in training mode and uses its means in evaluation mode.

    Args:
        in_features: Width of the input.
        out_features: Width of the output.
        bias: Whether to add a Gaussian bias.
        sampling: ``"local"`` draws each row's outputs from N(mu x, sigma^2 x^2), which is faster
            and has the same expected gradients. ``"weights"`` draws one weight matrix a pass.
        init: ``"deep"`` suits any depth: means within 2.45 / sqrt(in), sigma 0.5 / sqrt(in).
            ``"paper"`` is the MESU paper's: 4 / sqrt(in) and 2 / sqrt(in).
        sigma: The initial standard deviation, in place of ``init``'s.
        seed: Fixes the initial means.

    >>> import torch
    >>> BayesianLinear(4, 2)(torch.ones(3, 4)).shape
    torch.Size([3, 2])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        sampling: str = "local",
        init: str = "deep",
        sigma: float | None = None,
        seed: int | None = None,
    ) -> None:
        n_in = checks.count("in_features", in_features)
        n_out = checks.count("out_features", out_features)
        super().__init__(initial_posterior((n_out, n_in), bias, init, sigma, seed), sampling)
        self.in_features = n_in
        self.out_features = n_out

    def _map(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, sampling={self.sampling!r}"
