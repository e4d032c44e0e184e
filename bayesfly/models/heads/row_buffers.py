"""A table's single rows for the adaptive head's kernels, in arrays that are laid out once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bayesfly.common.batch import Batch, Categories
from bayesfly.common.numerics import LEAST_PROBABILITY
from bayesfly.kernels.adaptive import storage
from bayesfly.kernels.adaptive.state import EPISTEMIC, LEARN, MEAN, NOISE, PREDICT
from bayesfly.models import codes
from bayesfly.models.expansion import FlyExpansion


class RowBuffers:
    """A row is read once, to be predicted and learned. For one that does not fit, all gives None.

    Args:
        outputs: The head's, of which ``targets`` are those of a regression, or else 1.
        slots: The most categories that a row may have.
        moved: It gets an entry when the head's arrays are no longer its buffers.
    """

    def __init__(
        self,
        stored: storage.Stored,
        sizes: storage.Sizes,
        outputs: int,
        targets: int,
        slots: int,
        expansion: FlyExpansion,
        kernel: Callable[..., None],
        moved: list[object],
    ) -> None:
        from bayesfly.kernels.adaptive.arguments import KernelArguments
        from bayesfly.kernels.compiler import jit

        self._sizes, self._outputs, self._slots, self._moved = sizes, outputs, slots, moved
        row = storage.blank_rows(1, sizes.inputs, sizes.active_cells, slots, targets)
        self._arguments = KernelArguments(sizes, stored, row, outputs)
        self._packed = self._arguments.packed
        self._kernel = jit.specialised(kernel, self._packed, 1, LEARN, True)
        counters = stored[0].counters[0]
        self._regression, self._groups = bool(counters["regression"]), counters["groups"]
        self._forgetting = float(counters["forgetting"])
        encoder, self._gain = codes.encoder_for(expansion), expansion.gain
        self._encode, self._version = None, 0
        if encoder is not None and encoder.is_neutral and not self._gain.is_inference():
            self._encode = encoder.bound_to(row.inputs, row.cells, row.values)
            self._version = self._gain._version
        # Python reads and writes single numbers fastest through memory views.
        self._probs = self._arguments.answers[0, MEAN]
        self._means: Any = self._probs.data
        self._targets: Any = row.targets[0].data
        self._inputs: Any = row.inputs.data.cast("B")
        self._listed: list[Any] = [a.data.cast("B") for a in (row.categories, row.amounts) if slots]
        self._categories: Categories | None = None  # a table's encoder never writes to its own
        self._can_learn = False  # with those categories
        self._numbers: bytes | None = None  # of a row whose readouts the kernel has worked out

    def predict(self, batch: Batch, mode: int = PREDICT) -> list[float] | None:
        """The probabilities, or the predicted targets. Ctrl-C may leave it at any point."""
        categories = batch.categories
        if (
            self._moved
            or categories is None
            or (categories is not self._categories and not self._load(categories))
        ):
            return None
        numbers, latest, self._numbers = batch.x.tobytes(), self._numbers, None
        if numbers != latest:
            if (
                not self._encode
                or self._gain._version != self._version
                or len(numbers) != len(self._inputs)
            ):
                return None
            self._inputs[:] = numbers
            self._encode()
        if mode == LEARN and not self._can_learn:
            return None
        self._kernel(self._packed, self._outputs, mode, numbers == latest)
        self._numbers = numbers
        return self._means.tolist()

    def learn(
        self, batch: Batch, window: float, out: np.ndarray | None
    ) -> tuple[float, float] | None:
        """The loss and the hit of what was predicted before, which also goes to ``out``."""
        _, y, weights, _, _, _ = batch
        weight = 1.0 if weights is None else weights.item()
        if (
            not weight
            or y.size > 1
            or (y.ndim > 1) != self._regression
            or 1 / window != self._forgetting
        ):
            return None
        self._targets[0], self._targets[1] = weight, (target := y.item())
        if (means := self.predict(batch, LEARN)) is None:
            return None
        if self._regression:
            answers = self._arguments.answers
            variance = answers.item(0, NOISE, 0) + answers.item(0, EPISTEMIC, 0)
            loss = (target - means[0]) ** 2 / variance + math.log(2 * math.pi * variance)
            if out is not None:
                out[0] = answers[0, :EPISTEMIC]
            return loss / 2, math.nan
        if out is not None:
            out[0] = self._probs
        return -math.log(means[target] or LEAST_PROBABILITY), float(
            means.index(max(means)) == target
        )

    def _load(self, categories: Categories) -> bool:
        self._categories = self._numbers = None
        if (categories.units.dtype.char, categories.amounts.dtype.char) != ("i", "f"):
            return False
        if len(units := categories.units[0].tolist()) > self._slots:
            return False
        sizes = self._sizes
        if units and not 0 <= min(units) <= max(units) < sizes.categories:
            return False
        for memory, given in zip(self._listed, categories[:2], strict=False):
            memory[:] = given.tobytes().ljust(4 * self._slots, b"\0")
        is_held = not sizes.delay or len(units) <= sizes.slots
        self._categories, self._can_learn = (
            categories,
            is_held and categories.columns == self._groups,
        )
        return True
