"""What stands in the full head's place once one function has been drawn from it."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn


class DrawnReadout(nn.Module):
    """Fixed weights on the code: (..., kenyon_cells) to (..., outputs).

    Like the sums that it came from, it is float64 and stays in host memory. Its outputs have the
    code's device and type.

    Args:
        weights: (kenyon_cells, columns).
        intercept: (columns,).
        outputs: Width of the output.
        link: What turns the columns into outputs, if they are not the outputs themselves.
    """

    weights: Tensor
    intercept: Tensor

    def __init__(
        self,
        weights: np.ndarray,
        intercept: np.ndarray,
        outputs: int,
        link: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("weights", torch.from_numpy(np.ascontiguousarray(weights)))
        self.register_buffer("intercept", torch.from_numpy(intercept))
        self.in_features, self.out_features, self.link = len(weights), outputs, link

    def forward(self, code: Tensor) -> Tensor:
        found = code.cpu().double() @ self.weights + self.intercept
        return (found if self.link is None else self.link(found)).to(code.dtype).to(code.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self
