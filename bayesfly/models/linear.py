"""The Gaussian counterpart of ``nn.Linear``."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bayesfly.common import checks
from bayesfly.models.layer import GaussianLayer, initial_posterior

SCALES = ("input_scale", "output_scale")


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

    _sizes = "in_features", "out_features"
    _optional_state: tuple[str, ...] = SCALES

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

    def _scale(self, name: str) -> Tensor | None:
        # One of `SCALES`: a centre and a gain, (2, width), where a model's stream has needed them.
        return self._buffers.get(name)

    def _set_scale(self, name: str, scale: Tensor | None) -> None:
        if scale is None:
            self._buffers.pop(name, None)
        else:
            with torch.inference_mode(False):
                self._buffers[name] = scale.to(self.posterior.weight.mu, copy=True)

    def _scaled(self, x: Tensor) -> Tensor:
        scale = self._scale("input_scale")
        return x if scale is None else (x - scale[0]) * scale[1]

    def _unscaled(self, y: Tensor) -> Tensor:
        scale = self._scale("output_scale")
        return y if scale is None else y / scale[1] + scale[0]

    def _output_rows(self, output: Tensor) -> Tensor:
        return output.reshape(-1, self.out_features)

    def _input_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.reshape(-1, self.in_features).index_select(0, rows)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if any(key.startswith(prefix) for key in state):  # a scale comes and goes with the weights
            for name, width in zip(SCALES, (self.in_features, self.out_features), strict=True):
                self._set_scale(name, torch.ones(2, width) if prefix + name in state else None)
        super()._load_from_state_dict(state, prefix, *args)

    def _map(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)
