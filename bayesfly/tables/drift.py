"""A drift detector for heads that do not predict while they learn.

It follows the errors of a crude model of its own: random ferns. Each fern sorts rows into a few
buckets, by four columns or by a category, and remembers each bucket's usual class or mean target.
"""

import functools
from collections.abc import Callable
from typing import Self

import numpy as np

from bayesfly.common.batch import Batch
from bayesfly.common.state import State
from bayesfly.kernels import records
from bayesfly.kernels.compiler import jit
from bayesfly.kernels.tables import ferns


@functools.cache
def _update() -> Callable[..., None]:
    rows = np.zeros((0, 0), np.float32), np.zeros((0, 0), np.int32), np.zeros(0)
    return jit.specialised(
        ferns.update, np.zeros((0, 0, 0)), np.zeros(1, records.ALARM), *rows, True
    )


class DriftDetector:
    def __init__(self) -> None:
        self.buckets, self.alarm = (
            np.zeros((ferns.FERNS, ferns.BUCKETS, 2)),
            np.zeros(1, records.ALARM),
        )

    def update(self, batch: Batch) -> None:
        """Take rows with class numbers, or with standardised targets."""
        assert batch.categories is not None
        y = batch.y if batch.y.ndim == 1 else batch.y[:, 0]
        groups = np.ascontiguousarray(
            batch.categories.units[:, : batch.categories.columns], np.int32
        )
        rows = np.ascontiguousarray(batch.x, np.float32), groups, y.astype(float)
        _update()(self.buckets, self.alarm, *rows, batch.y.ndim == 1)

    def state_dict(self) -> State:
        return {"buckets": self.buckets, "alarm": records.as_numbers(self.alarm)}

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        new = cls()
        new.buckets[:], records.as_numbers(new.alarm)[:] = state["buckets"], state["alarm"]
        return new
