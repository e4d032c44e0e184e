"""The fused forms of the built-in likelihoods, each a C function that is compiled when needed.

A loss takes four addresses: the last layer, the plan, the batch's targets, and its rows of
probabilities, of standardised errors, or 0. It fills the layer's DELTA with the gradient. In the
plan's SCORE it leaves the summed loss and the hits of the prediction. After those stands a copy of
the likelihood's state, which it may update, and which is kept if the step succeeds.
"""

import functools
import math
from typing import Any

import numpy as np

from bayesfly.common.numerics import IGNORED, LEAST_PROBABILITY, next_noise
from bayesfly.kernels.compiler import jit
from bayesfly.kernels.compiler.tracing import doubles, floats, longs
from bayesfly.kernels.network import dense
from bayesfly.kernels.network.categorical import categorical
from bayesfly.kernels.network.dark_experience import dark_experience
from bayesfly.kernels.network.layout import Field, Plan, padded

_next_noise, _padded = jit.kernel(next_noise), jit.kernel(padded)


def _gaussian(layer: int, settings: int, targets: int, errors: int) -> None:
    last, plan, y = longs(layer), longs(settings), floats(targets)
    out, delta, score = (
        floats(last[Field.OUT.value]),
        floats(last[Field.DELTA.value]),
        doubles(plan[Plan.SCORE.value]),
    )
    rows, samples, width = plan[Plan.BATCH.value], plan[Plan.SAMPLES.value], last[Field.N_OUT.value]
    weight, stride = 1.0 if last[Field.GAUSSIAN.value] else 1 / rows, _padded(width)
    loss, seen = 0.0, score[2]
    for i in range(width):
        noise, squared_error = score[3 + i], 0.0
        for row in range(rows):
            mean = square = 0.0
            for copy in range(row * samples, (row + 1) * samples):
                error = np.float64(out[copy * stride + i]) - y[row * width + i]
                delta[copy * stride + i] = error * weight / (samples * noise)
                mean += error / samples
                square += error * error / samples
            variance = noise + max(square - mean * mean, 0.0)
            loss += (math.log(2 * math.pi * variance) + mean * mean / variance) / 2
            squared_error += mean * mean / rows
            if errors:
                floats(errors)[row * width + i] = abs(mean) / math.sqrt(variance)
        if math.isfinite(seen):
            score[3 + i] = _next_noise(noise, squared_error, seen, rows)
    score[0], score[1], score[2] = loss, math.nan, seen + rows


def _soft_labels(layer: int, settings: int, targets: int, probabilities: int) -> None:
    last, plan, y, probs = longs(layer), longs(settings), floats(targets), floats(probabilities)
    delta, total = floats(last[Field.DELTA.value]), floats(plan[Plan.TOTAL.value])
    rows, samples = plan[Plan.BATCH.value], plan[Plan.SAMPLES.value]
    classes, score = last[Field.N_OUT.value], doubles(plan[Plan.SCORE.value])
    weight, stride = 1.0 if last[Field.GAUSSIAN.value] else 1 / rows, _padded(classes)
    loss = hits = 0.0
    for row in range(rows):
        first, best, likeliest = row * classes, 0, 0
        for label in range(stride):
            total[label] = 0
        for copy in range(row * samples, (row + 1) * samples):
            dense.softmax(layer, copy, weight / samples, plan[Plan.TOTAL.value])
            for label in range(classes):
                delta[copy * stride + label] -= np.float32(weight / samples) * y[first + label]
        for label in range(classes):
            best = label if total[label] > total[best] else best
            likeliest = label if y[first + label] > y[first + likeliest] else likeliest
            loss -= y[first + label] * math.log(max(total[label] / weight, LEAST_PROBABILITY))
            if probabilities:
                probs[first + label] = total[label] / weight
        hits += best == likeliest
    score[0], score[1] = loss, hits


def _bernoulli(layer: int, settings: int, targets: int, probabilities: int) -> None:
    last, plan, y, probs = longs(layer), longs(settings), floats(targets), floats(probabilities)
    out, delta = floats(last[Field.OUT.value]), floats(last[Field.DELTA.value])
    rows, samples = plan[Plan.BATCH.value], plan[Plan.SAMPLES.value]
    width, score = last[Field.N_OUT.value], doubles(plan[Plan.SCORE.value])
    weight, stride = 1.0 if last[Field.GAUSSIAN.value] else 1 / rows, _padded(width)
    score[0] = score[1] = 0.0
    for row in range(rows):
        loss = hits = labelled = 0.0
        for i in range(width):
            target, yes, no = y[row * width + i], 0.0, 0.0
            for copy in range(row * samples, (row + 1) * samples):
                odds = math.exp(min(np.float64(out[copy * stride + i]), 80.0))
                error = 0.0 if target == IGNORED else odds / (1 + odds) - target
                delta[copy * stride + i] = error * weight / samples
                yes, no = yes + odds / (1 + odds) / samples, no + 1 / (1 + odds) / samples
            if probabilities:
                probs[row * width + i] = yes
            if target != IGNORED:
                loss -= target * math.log(max(yes, LEAST_PROBABILITY)) + (1 - target) * math.log(no)
                hits += (yes > no) == (target > 0.5)
                labelled += 1
        score[0] += loss / max(labelled, 1.0)
        score[1] += hits / max(labelled, 1.0)


_LOSSES = {
    "categorical": categorical,
    "soft labels": _soft_labels,
    "bernoulli": _bernoulli,
    "dark experience": dark_experience,
    "gaussian": _gaussian,
}


@functools.cache
def compiled(name: str) -> Any:
    """The loss that a likelihood's ``kernel`` names."""
    return jit.c_function(_LOSSES[name], 4, cache=True)
