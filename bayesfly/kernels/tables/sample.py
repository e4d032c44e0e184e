"""A short sample of a column's distinct values, from which its scale is taken.

A value that repeats is held once, with a count. So a sentinel such as -9999 is one value among
many however often it comes, and trimming removes it. Outside a column's first sample, a value is
held only as its distance from the previous sample's middle, to five bits, with an eight-bit
checksum that tells it from its neighbours.
"""

import math
from typing import Any

from bayesfly.kernels.compiler.jit import subroutine

SIZE = 32
FIELDS: dict[str, Any] = {
    "size": (),
    "values": SIZE,  # sorted
    "repeats": SIZE,
    "checksums": SIZE,
}
_REACH = 3.0  # central ranges beyond the central range, within which a value belongs to the bulk


@subroutine
def rounded(value: float) -> float:
    fraction, exponent = math.frexp(value)
    return math.ldexp(math.floor(fraction * 32 + 0.5) / 32, exponent)


@subroutine
def checksum(value: float, prime: int) -> float:
    """From 1 to ``prime``."""
    fraction, exponent = math.frexp(value)
    return float(1 + (int(fraction * 2.0**48) + 7919 * exponent) % prime)


@subroutine
def add(sample: Any, value: float, check: float) -> None:
    """There must be room for one more."""
    values, repeats, checksums, place = sample.values, sample.repeats, sample.checksums, 0
    size = int(sample.size)
    for i in range(size):
        place += values[i] < value
    for i in range(place, size):
        if values[i] != value:
            break
        if checksums[i] == check:
            repeats[i] += 1
            return
    for i in range(size, place, -1):
        values[i], repeats[i], checksums[i] = values[i - 1], repeats[i - 1], checksums[i - 1]
    values[place], repeats[place], checksums[place] = value, 1.0, check
    sample.size += 1


@subroutine
def central_range(sample: Any) -> tuple[float, float]:
    """Without a seventh at each end. Of three values, one that lies very far off is left out."""
    values, size = sample.values, int(sample.size)
    low, high = (size + 3) // 7, size - 1 - (size + 3) // 7
    if size == 3:
        below, above = values[1] - values[0], values[2] - values[1]
        low, high = int(below > 300 * above), 2 - int(above > 300 * below)
    return values[low], values[high]


@subroutine
def bulk(sample: Any) -> tuple[float, float]:
    """The bounds outside which a value is wild."""
    low, high = central_range(sample)
    reach = (high - low) * _REACH * (1 + 100 / sample.size**2)  # few values show little of it
    return low - reach, high + reach


@subroutine
def clear(sample: Any) -> None:
    sample.size = 0
    for i in range(SIZE):
        sample.values[i] = sample.repeats[i] = sample.checksums[i] = 0.0
