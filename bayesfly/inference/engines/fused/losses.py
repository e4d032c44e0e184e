"""Each likelihood's gradient in the last layer's output, and the score of the prediction."""

import math

import numpy as np

from bayesfly.common.jit import kernel
from bayesfly.inference.engines.fused import dense
from bayesfly.inference.engines.fused.layout import Field
from bayesfly.inference.engines.fused.simd import LANES, floats
from bayesfly.likelihoods import base as likelihoods

_next_noise = kernel(likelihoods.next_noise)


@kernel
def categorical(
    last: np.ndarray,
    labels: np.ndarray,
    samples: int,
    weight: float,
    total: np.ndarray,
    probs: np.ndarray,
) -> tuple[float, float]:
    """Fill DELTA, each row counting ``weight``. Returns the summed loss and the number of hits."""
    delta, classes = floats(last[Field.DELTA]), last[Field.N_OUT]
    loss = hits = 0.0
    for row in range(len(labels)):
        total[:] = 0
        for copy in range(row * samples, (row + 1) * samples):
            dense.softmax(last.ctypes.data, copy, weight / samples, total.ctypes.data)
            delta[copy * len(total) + labels[row]] -= np.float32(weight / samples)
        best = 0
        for label in range(1, classes):
            best = label if total[label] > total[best] else best
        for label in range(probs.shape[1]):
            probs[row, label] = total[label] / weight
        hits += best == labels[row]
        loss -= math.log(max(total[labels[row]] / weight, likelihoods.LEAST_PROBABILITY))
    return loss, hits


@kernel
def gaussian(
    last: np.ndarray,
    targets: np.ndarray,
    samples: int,
    weight: float,
    noise: np.ndarray,
    errors: np.ndarray,
) -> float:
    """Fill DELTA, and ``errors`` with each output's mean squared error. Returns the summed loss."""
    out, delta = floats(last[Field.OUT]), floats(last[Field.DELTA])
    rows, width = targets.shape
    stride = (width + LANES - 1) // LANES * LANES
    loss = 0.0
    errors[:] = 0
    for row in range(rows):
        for i in range(width):
            mean = square = 0.0
            for copy in range(row * samples, (row + 1) * samples):
                error = np.float64(out[copy * stride + i]) - targets[row, i]
                delta[copy * stride + i] = error * weight / (samples * noise[1 + i])
                mean += error / samples
                square += error * error / samples
            variance = noise[1 + i] + max(square - mean * mean, 0.0)
            loss += (math.log(2 * math.pi * variance) + mean * mean / variance) / 2
            errors[i] += mean * mean / rows
    return loss


@kernel
def track_noise(noise: np.ndarray, errors: np.ndarray, rows: int) -> None:
    if math.isfinite(noise[0]):
        for i in range(len(noise) - 1):
            noise[1 + i] = _next_noise(noise[1 + i], errors[i], noise[0], rows)
        noise[0] += rows
