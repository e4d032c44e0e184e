"""The random ferns of the drift detector."""

import numpy as np

from bayesfly.kernels.alarm import update_alarm
from bayesfly.kernels.compiler.jit import entry, subroutine

FERNS, BUCKETS = 32, 64
_TESTS = 4
_PATIENCE = 12.0  # votes that it takes to change a bucket's class
_RANDOM = np.random.RandomState(0)
_COLUMNS = _RANDOM.randint(2**30, size=(FERNS, _TESTS))
_THRESHOLDS = _RANDOM.uniform(-0.7, 0.7, size=(FERNS, _TESTS))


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
def update(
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
