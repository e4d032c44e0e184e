"""A table's categories as further inputs of the expansion, for heads that read only the code."""

from typing import NamedTuple

import numpy as np

from bayesfly.common.batch import Categories

CELLS_A_CATEGORY = 4
LOUDNESS = 4.0  # of a category, in deviations of a cell's activation


class CategoryInputs(NamedTuple):
    """Each category has strong synapses onto a few cells.

    So it adds those to the code, and leaves the rest of it to the numbers.

    Attributes:
        numbers: The expansion's input for each number.
        units: The same for each unit of a category, from the second on.
        loudness: The value of a category's input.
    """

    numbers: np.ndarray
    units: np.ndarray
    loudness: float

    def joined(self, x: np.ndarray, categories: Categories) -> np.ndarray:
        """All of the expansion's inputs."""
        if x.shape[1] != len(self.numbers) or categories.units.max(initial=0) > len(self.units):
            raise ValueError(
                f"this model reads {len(self.numbers)} numbers and {len(self.units)} categories"
            )
        inputs = np.zeros((len(x), len(self.numbers) + len(self.units)), np.float32)
        inputs[:, self.numbers] = x
        rows, slots = np.nonzero(categories.units)
        loud = categories.amounts[rows, slots] * np.float32(self.loudness)
        np.add.at(inputs, (rows, self.units[categories.units[rows, slots] - 1]), loud)
        return inputs
