"""A matrix-normal posterior over the weights of one layer."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

_WIDEST_BLOCK = 1024
_TIMES_THE_WEIGHTS = 4
_NUMBERS = ("rows", "refreshed", "disturbance", "temperature", "unforgotten")


class MatrixPosterior(nn.Module):
    """``W = mu + V E R'``, with E standard normal. A bias is W's last column.

    So C = R R' is the covariance over the layer's inputs, and U = V V' over its outputs. Only the
    roots are kept: no rounding can then make a covariance indefinite. Both are block-diagonal,
    (blocks, size, size), and the last block is padded.

    Attributes:
        input_root: R.
        output_root: V.
        output_fisher: The summed outer products of the gradients at the outputs, which give U.
        rows: Those learned so far.
        refreshed: The value of ``rows`` when V was last computed.
        disturbance: Twice the nats that a draw would cost a recent row, to second order.
        temperature: The factor on the variance of draws. Below 1 only in hidden layers, where the
            posterior's Gaussian form holds for small changes alone.
        unforgotten: The share of a memory window that has passed since the layer last forgot.
    """

    input_root: Tensor
    output_root: Tensor
    output_fisher: Tensor

    def __init__(self, variances: Tensor, outputs: int, prior_variance: float) -> None:
        """From the variance of each input's weights. The padding gets the prior's."""
        super().__init__()
        self.inputs = len(variances)
        self.rows = self.refreshed = 0.0
        self.unforgotten = self.disturbance = 0.0
        self.temperature = 1.0
        blocks, size = block_shape(self.inputs, outputs)
        padded = functional.pad(variances, (0, blocks * size - self.inputs), value=prior_variance)
        self.register_buffer("input_root", padded.sqrt().view(blocks, size).diag_embed())
        self.reset_outputs(outputs)

    def reset_outputs(self, outputs: int) -> None:
        """Take this many outputs, with U the identity."""
        self.outputs = outputs
        identity = self.input_root.new_ones(block_shape(outputs, self.inputs)).diag_embed()
        self.register_buffer("output_root", identity)
        self.register_buffer("output_fisher", torch.zeros_like(identity))

    def draw(self, generator: torch.Generator | None) -> Tensor:
        """``V E R'``, (outputs, inputs)."""
        root = self.input_root
        shape = len(root), self.outputs, root.shape[1]
        noise = torch.randn(shape, generator=generator, dtype=root.dtype, device=root.device)
        with torch.autocast(root.device.type, enabled=False):
            return self.correlated(joined(noise @ root.mT, self.inputs).T).T

    def deviation(self, x: Tensor) -> Tensor:
        """``sqrt(a' C a)`` of rows (..., inputs), as (..., 1). They may lack the bias's 1."""
        rows = with_ones(x.reshape(-1, x.shape[-1]), self.inputs)
        whitened = in_blocks(rows, self.input_root) @ self.input_root
        return torch.linalg.vector_norm(whitened, dim=(0, 2)).view(*x.shape[:-1], 1)

    def correlated(self, noise: Tensor) -> Tensor:
        """``V e`` for each e in (..., outputs)."""
        root = self.output_root
        rows = in_blocks(noise.reshape(-1, self.outputs), root)
        return joined(rows @ root.mT, self.outputs).reshape(noise.shape) * self.temperature**0.5

    def marginals(self) -> Tensor:
        """Each weight's own standard deviation, (outputs, inputs)."""
        of_outputs = torch.linalg.vector_norm(self.output_root, dim=2).flatten()[: self.outputs]
        of_inputs = torch.linalg.vector_norm(self.input_root, dim=2).flatten()[: self.inputs]
        return torch.outer(of_outputs * self.temperature**0.5, of_inputs)

    @classmethod
    def blank(cls, weight: Tensor, numbers: Tensor) -> Self:
        """One for this weight to load a ``state_dict`` into, given that one's extra state."""
        columns = weight[0].numel()
        return cls(weight.new_ones(columns + (int(numbers[0]) > columns)), len(weight), 1.0)

    def get_extra_state(self) -> Tensor:
        numbers = [self.inputs, *(getattr(self, name) for name in _NUMBERS)]
        return torch.tensor(numbers, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        vars(self).update(zip(_NUMBERS, state.tolist()[1:], strict=True))

    def extra_repr(self) -> str:
        return f"inputs={self.inputs}, outputs={self.outputs}, blocks={len(self.input_root)}"


def block_shape(width: int, other: int) -> tuple[int, int]:
    """The number and size of the blocks over one side of a (width, other) matrix.

    They hold at most 1,024^2 numbers, or four times as many as the matrix if that is more.
    """
    size = min(_WIDEST_BLOCK, max(_WIDEST_BLOCK**2 // width, _TIMES_THE_WEIGHTS * other))
    blocks = math.ceil(width / size)
    return blocks, math.ceil(width / blocks)


def in_blocks(rows: Tensor, root: Tensor) -> Tensor:
    """(rows, width) as (blocks, rows, size), for the blocks of this root."""
    blocks, size = root.shape[:2]
    if missing := blocks * size - rows.shape[1]:
        rows = functional.pad(rows, (0, missing))
    return rows.unflatten(1, (blocks, size)).transpose(0, 1)


def joined(blocks: Tensor, width: int) -> Tensor:
    """The inverse of `in_blocks`."""
    return blocks.transpose(0, 1).flatten(1)[:, :width]


def with_ones(rows: Tensor, width: int) -> Tensor:
    """Rows with the bias's input, if ``width`` has room for it."""
    return rows if rows.shape[1] == width else functional.pad(rows, (0, 1), value=1.0)
