"""The base of the package's networks that are a chain of layers over flat vectors."""

import math
from collections import OrderedDict

from torch import Tensor, nn

from bayesfly.models.training_state import StatefulModel


class Chain(StatefulModel, nn.Sequential):
    """An ``nn.Sequential`` that flattens images, and whose slices are plain ones."""

    def __getitem__(self, index: int | slice) -> nn.Module:  # type: ignore[override]
        if isinstance(index, slice):
            return nn.Sequential(OrderedDict(list(self.named_children())[index]))
        return super().__getitem__(index)

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim > 2 and math.prod(input.shape[1:]) == self[0].in_features:
            input = input.flatten(1)
        return super().forward(input)
