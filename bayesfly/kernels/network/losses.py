"""The losses of the built-in likelihoods, each a task that is compiled when needed.

A loss takes four addresses: the last layer, the plan, the batch's targets, and its rows of
probabilities, of standardised errors, or 0. It fills the layer's DELTA with the gradient. In the
plan's SCORE it leaves the summed loss and the hits of the prediction. After those stands a copy of
the likelihood's state, which it may update, and which is kept if the step succeeds.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

from bayesfly.common.numerics import IGNORED, LEAST_PROBABILITY, next_noise
from bayesfly.kernels.compiler import native
from bayesfly.kernels.compiler.simd import F32, F64, I64, LANES, Emitter, Pointer, Span, Value
from bayesfly.kernels.network import maths
from bayesfly.kernels.network.layout import Layer, Plan
from bayesfly.kernels.network.packed_targets import LABEL, LABEL_WEIGHT, LOGIT_WEIGHT, LOGITS


class _Outputs:
    """The last layer's draws for a batch, and where a loss leaves its results.

    Attributes:
        weight: Of a row's loss. The Bayesian rules take the sum, and the others the mean.
        total: After `softmax`, ``weight`` times the row's mean probabilities.
    """

    def __init__(self, code: Emitter, layer: Value, settings: Value, kept: Value) -> None:
        self.code, self.last, self._kept = code, Layer(code, layer), kept
        plan = code.pointer(settings, I64)
        self.total, self.score = code.pointer(plan[Plan.TOTAL]), code.pointer(plan[Plan.SCORE], F64)
        self.rows, self.samples, self.width = plan[Plan.BATCH], plan[Plan.SAMPLES], self.last.n_out
        self.weight = self.last.gaussian.select(1.0, 1 / self.rows)
        self.draw_weight = (self.weight / self.samples).to(F32)
        self.score[0] = self.score[1] = 0

    def draws(self, row: Value) -> Iterator[tuple[Pointer, Pointer]]:
        """Loop over a row's draws: their outputs and their DELTA."""
        for copy in self.code.range(row * self.samples, (row + 1) * self.samples):
            yield self.last.out(copy), self.last.delta(copy)

    def keep(self, row: Value, output: Value, value: Value) -> None:
        """Hand a probability or an error back, if the caller wants them."""
        with self.code.when(self._kept != 0):
            self.code.pointer(self._kept)[row * self.width + output] = value

    def softmax(self, row: Value) -> Iterator[tuple[Pointer, Pointer]]:
        """`draws`, with ``draw_weight`` times each one's softmax in DELTA."""
        code = self.code
        for at in map(Span, code.range(0, self.width, LANES)):
            self.total[at] = 0
        for logits, delta in self.draws(row):
            top, norm = code.variable(code.zeros() - math.inf), code.variable()
            for span in code.spans(self.width):
                top.value = top.value.max(span.keep(logits[span.whole], -math.inf))
            peak = top.value.reduce(Value.max)
            for span in code.spans(self.width):
                delta[span.whole] = odds = span.keep(maths.exp(logits[span.whole] - peak), 0)
                norm.value += odds
            scale = self.draw_weight / norm.value.reduce()
            for at in map(Span, code.range(0, self.width, LANES)):
                delta[at] = share = delta[at] * scale
                self.total[at] += share
            yield logits, delta
        for label in code.range(0, (self._kept != 0).select(self.width, 0)):
            self.keep(row, label, self.total[label] / self.weight)

    def log_probability(self, label: Value) -> Value:
        return (self.total[label] / self.weight).max(LEAST_PROBABILITY).log()

    def argmax(self, values: Pointer) -> Value:
        best = self.code.number(0, I64)
        for other in self.code.range(1, self.width):
            best.value = (values[other] > values[best.value]).select(other, best.value)
        return best.value


def _categorical(code: Emitter, outputs: _Outputs, targets: Value) -> None:
    for row in code.range(0, outputs.rows):
        label = code.pointer(targets, I64)[row]
        for _, delta in outputs.softmax(row):
            delta[label] -= outputs.draw_weight
        outputs.score[0] -= outputs.log_probability(label)
        outputs.score[1] += outputs.argmax(outputs.total) == label


def _soft_labels(code: Emitter, outputs: _Outputs, targets: Value) -> None:
    for row in code.range(0, outputs.rows):
        y = code.pointer(targets) + row * outputs.width
        for _, delta in outputs.softmax(row):
            for label in code.range(0, outputs.width):
                delta[label] -= outputs.draw_weight * y[label]
        for label in code.range(0, outputs.width):
            outputs.score[0] -= y[label] * outputs.log_probability(label)
        outputs.score[1] += outputs.argmax(outputs.total) == outputs.argmax(y)


def _dark_experience(code: Emitter, outputs: _Outputs, targets: Value) -> None:
    """DER++. It leaves no score: the real rows are scored from their probabilities."""
    for row in code.range(0, outputs.rows):
        target = code.pointer(targets) + row * (LOGITS + outputs.width)
        stored = target + LOGITS  # NaN for a class that was not known then
        for logits, delta in outputs.softmax(row):
            delta[target[LABEL].to(I64)] -= outputs.draw_weight
            known, offset = code.number(), code.number()
            for i in code.range(0, outputs.width):
                delta[i] *= target[LABEL_WEIGHT]
                with code.when(stored[i] == stored[i]):
                    known.value, offset.value = (
                        known.value + 1,
                        offset.value + logits[i] - stored[i],
                    )
            for i in code.range(0, outputs.width):
                with code.when(stored[i] == stored[i]):
                    gap = logits[i] - stored[i] - offset.value / known.value
                    pull = 2 * gap * target[LOGIT_WEIGHT] * outputs.weight
                    delta[i] += pull / (outputs.samples * known.value)


def _bernoulli(code: Emitter, outputs: _Outputs, targets: Value) -> None:
    for row in code.range(0, outputs.rows):
        loss, hits, labelled = code.number(), code.number(), code.number()
        for i in code.range(0, outputs.width):
            y = code.pointer(targets)[row * outputs.width + i].to(F64)
            yes, no = code.number(), code.number()
            for logits, delta in outputs.draws(row):
                odds = logits[i].to(F64).min(80).exp()
                error = (y == IGNORED).select(0, odds / (1 + odds) - y)
                delta[i] = error * outputs.weight / outputs.samples
                yes.value += odds / (1 + odds) / outputs.samples
                no.value += 1 / (1 + odds) / outputs.samples
            outputs.keep(row, i, yes.value)
            with code.when(y != IGNORED):
                loss.value -= y * yes.value.max(LEAST_PROBABILITY).log() + (1 - y) * no.value.log()
                hits.value += (yes.value > no.value) == (y > 0.5)
                labelled.value += 1
        outputs.score[0] += loss.value / labelled.value.max(1)
        outputs.score[1] += hits.value / labelled.value.max(1)


def _gaussian(code: Emitter, outputs: _Outputs, targets: Value) -> None:
    score, rows, samples = outputs.score, outputs.rows, outputs.samples
    seen = score[2]
    for i in code.range(0, outputs.width):
        noise, squared_error = score[3 + i], code.number()
        for row in code.range(0, rows):
            mean, square = code.number(), code.number()
            for drawn, delta in outputs.draws(row):
                error = drawn[i].to(F64) - code.pointer(targets)[row * outputs.width + i]
                delta[i] = error * outputs.weight / (samples * noise)
                mean.value += error / samples
                square.value += error * error / samples
            variance = noise + (square.value - mean.value**2).max(0)
            score[0] += ((2 * math.pi * variance).log() + mean.value**2 / variance) / 2
            squared_error.value += mean.value**2 / rows
            outputs.keep(row, i, abs(mean.value) / variance.sqrt())
        with code.when(seen < math.inf):
            score[3 + i] = next_noise(noise, squared_error.value, seen, rows)
    score[1], score[2] = math.nan, seen + rows


_LOSSES = {
    "categorical": _categorical,
    "soft labels": _soft_labels,
    "bernoulli": _bernoulli,
    "dark experience": _dark_experience,
    "gaussian": _gaussian,
}


@functools.cache
def compiled(name: str) -> Any:
    """The loss that a likelihood's ``kernel`` names."""

    def loss(code: Emitter, layer: Value, plan: Value, y: Value, kept: Value, _: Value) -> None:
        _LOSSES[name](code, _Outputs(code, layer, plan, kept), y)

    return native.task(loss, f"loss{_LOSSES[name].__name__}")
