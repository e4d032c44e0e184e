"""The kernel that sums up the softmax of many draws, in float64, with a lane a draw."""

import math

import numpy as np

from bayesfly.kernels.compiler.simd import F64, I64, LANES, Emitter, Pointer, Span, Value
from bayesfly.kernels.compiler.tracing import Array, traced

_LEAST_EXPONENT = -700.0  # odds below its exponential count as 0, so that none is subnormal
_ROUNDER = 1.5 * 2**52  # a sum with it is a whole number, which stands in its lowest bits
_MANTISSA, _BIAS = 52, 1023


def _exp(z: Value) -> Value:
    """exp(z) for z from `_LEAST_EXPONENT` to 0, as a power of two times a Taylor series."""
    rounded = z.fma(1 / math.log(2), _ROUNDER)
    rest = (rounded - _ROUNDER).fma(-math.log(2), z)
    series = rest.polynomial([1 / math.factorial(n) for n in range(13)])
    return series * ((rounded.bits(I64) + _BIAS) << _MANTISSA).bits(F64)


@traced
def _summarise(
    code: Emitter,
    logits: Array,
    shares: Pointer,
    odds: Pointer,
    probs: Pointer,
    norms: Pointer,
    means: Pointer,
) -> None:
    classes, rows, samples = logits.shape
    for row in code.range(0, rows):
        first = row * samples
        for span in code.spans(samples):
            top = code.variable((logits + first)[span].to(F64))
            for c in code.range(1, classes):
                top.value = top.value.max((logits + c * rows * samples + first)[span])
            norm, weighted = (code.variable(code.zeros(F64)) for _ in range(2))
            for c in code.range(0, classes):
                z = (logits + c * rows * samples + first)[span].to(F64) - top.value
                ruled_out = z < _LEAST_EXPONENT  # NaN passes
                z = ruled_out.select(0, z)
                found = odds[Span(c * LANES)] = ruled_out.select(0, _exp(z))
                norm.value += found
                weighted.add_product(found, z)
            (norms + first)[span], (means + first)[span] = norm.value, weighted.value / norm.value
            factor = shares[span] / norm.value
            for c in code.range(0, classes):
                probs[row * classes + c] += (odds[Span(c * LANES)] * factor).reduce()


def summarise(logits: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean probabilities (rows, classes), and each sample's entropy (rows, samples).

    With z the logits less their largest, and Z = sum exp(z), the entropy is
    ln Z - sum z exp(z) / Z. That takes one logarithm a sample, not one a class.
    """
    samples, rows, classes = logits.shape
    if not classes or shares.shape != (samples,):
        raise ValueError(f"got logits of shape {logits.shape}, and {len(shares)} samples' shares")
    kind = np.float32 if logits.dtype == np.float32 else np.float64
    by_class = np.require(logits.T, kind, ["C", "W"])
    shares = np.require(shares, np.float64, ["C", "W"])
    probs, (norms, means) = np.zeros((rows, classes)), np.empty((2, rows, samples))
    _summarise(by_class, shares, np.empty(classes * LANES), probs, norms, means)
    return probs, np.log(norms) - means
