"""One row for the adaptive head's kernels, in arrays that are laid out once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayesfly.common.batch import Categories
from bayesfly.kernels.adaptive import storage
from bayesfly.kernels.adaptive.state import EPISTEMIC, LEARN, MEAN, NOISE, PREDICT, Rows, State
from bayesfly.models import codes
from bayesfly.models.expansion import FlyExpansion


class RowBuffers:
    """They last as long as the head's arrays. A row is read once, to be predicted and learned.

    Attributes:
        slots: The most categories that a row may have.
    """

    def __init__(
        self,
        sizes: storage.Sizes,
        state: State,
        held: Rows,
        slots: int,
        targets: int,
        kernel: Callable[..., None],
    ) -> None:
        from bayesfly.kernels.adaptive.arguments import KernelArguments
        from bayesfly.kernels.compiler import jit

        self.slots, self._sizes, self._outputs = slots, sizes, 0
        self._row = storage.blank_rows(1, sizes.inputs, sizes.active_cells, slots, targets)
        self._arguments = KernelArguments(sizes, state, held, self._row, sizes.outputs)
        self._kernel = jit.specialised(kernel, self._arguments.packed, 1, LEARN, True)
        # Python reads and writes single numbers fastest through memory views.
        self._means: Any = self._arguments.answers[0, MEAN].data
        self._targets: Any = self._row.targets[0].data
        self._categories: tuple[bytes, bytes] | None = None
        self._numbers: bytes | None = None
        self._is_read = False  # whether the kernel has worked out the present row's readouts

    def load(
        self, x: np.ndarray, categories: Categories, expansion: FlyExpansion, outputs: int
    ) -> bool:
        """Returns False if the row does not fit. Ctrl-C may leave it at any point."""
        row, sizes = self._row, self._sizes
        numbers, listed = x.tobytes(), (categories.units.tobytes(), categories.amounts.tobytes())
        if listed != self._categories:
            self._categories, self._is_read = None, False
            units = categories.units[0].tolist()
            if units and not 0 <= min(units) <= max(units) < sizes.categories:
                return False
            row.categories[0, : len(units)], row.amounts[0, : len(units)] = (
                units,
                categories.amounts[0],
            )
            row.categories[0, len(units) :] = row.amounts[0, len(units) :] = 0
            self._categories = listed
        if numbers != self._numbers or outputs != self._outputs:
            self._numbers, self._is_read = None, False
            encoder = codes.encoder_for(expansion)
            if encoder is None or not encoder.is_neutral or x.shape[1] != sizes.inputs:
                return False
            row.inputs[:], (row.cells[:], row.values[:]) = x, encoder.encode_one(x)
            self._numbers, self._outputs = numbers, outputs
        return True

    def predict(self) -> list[float]:
        """The probabilities, or the predicted targets."""
        return self._run(PREDICT)

    def learn(self, target: float, weight: float) -> list[float]:
        """Learn a class number or a single target, and return what was predicted before."""
        self._targets[0], self._targets[1] = weight, target
        return self._run(LEARN)

    def variance(self) -> float:
        """Of the latest prediction's first target."""
        answers = self._arguments.answers
        return answers.item(0, NOISE, 0) + answers.item(0, EPISTEMIC, 0)

    def _run(self, mode: int) -> list[float]:
        again, self._is_read = self._is_read, False
        self._kernel(self._arguments.packed, self._outputs, mode, again)
        self._is_read = True
        return self._means[: self._outputs].tolist()
