"""A drift alarm for heads that do not predict while they learn.

It listens to a crude model of its own: random ferns. Each fern sorts rows into a few buckets, by
four columns or by a category, and remembers each bucket's usual class, or its mean target.
"""

import numpy as np

from bayesfly.common.batch import Batch
from bayesfly.kernels import records
from bayesfly.kernels.alarm import update_alarm
from bayesfly.kernels.compiler.jit import entry, subroutine

FERNS, BUCKETS = 32, 64
_TESTS = 4
_PATIENCE = 12.0  # votes that it takes to change a bucket's class
_RANDOM = np.random.RandomState(0)
_COLUMNS = _RANDOM.randint(2**30, size=(FERNS, _TESTS))
_THRESHOLDS = _RANDOM.uniform(-0.7, 0.7, size=(FERNS, _TESTS))


class DriftDetector:
    def __init__(self) -> None:
        self.buckets, self.alarm = np.zeros((FERNS, BUCKETS, 2)), np.zeros(1, records.ALARM)

    @property
    def alarms(self) -> int:
        return int(self.alarm["count"][0])

    def listen(self, batch: Batch) -> None:
        """To rows with class numbers, or with standardised targets."""
        assert batch.y is not None and batch.categories is not None
        y = batch.y if batch.y.ndim == 1 else batch.y[:, 0]
        groups = np.ascontiguousarray(batch.categories.units[:, : batch.categories.columns])
        _watch(self.buckets, self.alarm, batch.x, groups, y.astype(float), batch.y.ndim == 1)


@subroutine
def _bucket(fern: int, numbers: np.ndarray, categories: np.ndarray) -> int:
    bucket = 0
    for test in range(_TESTS):
        above = numbers[_COLUMNS[fern, test] % len(numbers)] > _THRESHOLDS[fern, test]
        bucket = 2 * bucket + above
    if fern % 2 and len(categories):
        return int(2 * categories[fern // 2 % len(categories)] + bucket % 2) % BUCKETS
    return bucket


@entry
def _watch(
    buckets: np.ndarray,
    alarm: np.ndarray,
    numbers: np.ndarray,
    categories: np.ndarray,
    y: np.ndarray,
    classes: bool,
) -> None:
    """``buckets`` holds a value and its votes, (FERNS, BUCKETS, 2)."""
    for row in range(len(y)):
        loss, votes = 0.0, 1e-9
        for fern in range(FERNS):
            bucket = buckets[fern, _bucket(fern, numbers[row], categories[row])]
            votes += bucket[1]
            if classes:
                right = bucket[0] == y[row]
                loss += 0.0 if right else bucket[1]
                bucket[1] = min(bucket[1] + 1, _PATIENCE) if right else bucket[1] - 1
                if bucket[1] < 0:
                    bucket[0], bucket[1] = y[row], 1.0
            else:
                error = min(max(y[row] - bucket[0], -4.0), 4.0)
                loss += bucket[1] * error
                bucket[1] = min(bucket[1] + 1, 3 * _PATIENCE)
                bucket[0] += error / bucket[1]
        update_alarm(alarm[0], abs(loss) / votes)
