"""The Gaussian counterpart of ``nn.Conv2d``."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bayesfly.models.layer import GaussianLayer, initial_posterior

GEOMETRY = (
    *("in_channels", "out_channels", "kernel_size", "stride"),
    *("padding", "dilation", "groups", "padding_mode"),
)
# What else ``nn.Conv2d`` keeps, so that a layer can change from either class to the other.
_DERIVED = ("transposed", "output_padding", "_reversed_padding_repeated_twice")


class BayesianConv2d(GaussianLayer):
    """A convolution with mean-field Gaussian weights: (n, in_channels, h, w) to (n, out, h', w').

    The arguments before ``sampling`` are those of ``nn.Conv2d``.

    Args:
        sampling: ``"weights"`` draws one kernel a pass, which is exact and costs one convolution.
            ``"local"`` draws each output on its own: it costs two, has less gradient noise, and
            ignores that all positions share their weights.
        init: As in `BayesianLinear`.
        sigma: The initial standard deviation, in place of ``init``'s.
        seed: Fixes the initial means.

    >>> BayesianConv2d(3, 8, 3, padding="same")(torch.ones(2, 3, 5, 5)).shape
    torch.Size([2, 8, 5, 5])
    """

    stride: tuple[int, int]
    padding: str | tuple[int, int]
    dilation: tuple[int, int]
    groups: int
    padding_mode: str
    _reversed_padding_repeated_twice: list[int]

    _sizes = GEOMETRY

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: str | int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        sampling: str = "weights",
        init: str = "deep",
        sigma: float | None = None,
        seed: int | None = None,
    ) -> None:
        # torch checks the geometry and works out the padding, on a layer that holds no memory.
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        plain = nn.Conv2d(*sizes, bias, padding_mode, device="meta")
        super().__init__(initial_posterior(plain.weight.shape, bias, init, sigma, seed), sampling)
        vars(self).update({name: getattr(plain, name) for name in (*GEOMETRY, *_DERIVED)})
        self.to(device=device, dtype=dtype)

    def _map(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            x = functional.pad(x, self._reversed_padding_repeated_twice, self.padding_mode)
            padding = 0, 0
        return functional.conv2d(x, weight, bias, self.stride, padding, self.dilation, self.groups)

    def _output_rows(self, output: Tensor) -> Tensor:
        return output.movedim(-3, -1).reshape(-1, output.shape[-3])

    def _input_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """Groups share one covariance, so a row's patch is that of a group chosen by chance."""
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        patches = x if x.ndim == 4 else x[None]
        patches = functional.pad(patches, self._reversed_padding_repeated_twice, mode)
        for axis, size in enumerate(self.posterior.weight.mu.shape[2:]):
            reach, every = self.dilation[axis] * (size - 1) + 1, self.dilation[axis]
            patches = patches.unfold(2 + axis, reach, self.stride[axis])[..., ::every]
        height, width = patches.shape[2:4]
        image, row, column = rows // (height * width), rows // width % height, rows % width
        groups = torch.randint_like(rows, self.groups)
        return patches.unflatten(1, (self.groups, -1))[image, groups, :, row, column].flatten(1)
