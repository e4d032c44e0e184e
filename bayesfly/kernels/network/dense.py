"""Forward and backward passes of a linear layer under local reparameterisation.

Nothing here depends on the rule, so all rules share it. Every dot product keeps one running sum
a lane, whatever tile it is computed in, so a result never depends on the tiling.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from bayesfly.common.numerics import VARIANCE_FLOOR
from bayesfly.kernels.compiler import native
from bayesfly.kernels.compiler.simd import F32, LANES, WIDE, Emitter, Pointer, Span, Value
from bayesfly.kernels.network.layout import Field, Layer

TILE = 5  # rows at once: ten running sums and their operands fill AVX2's sixteen registers


def _both_kinds(code: Emitter, layer: Layer) -> Iterator[bool]:
    """Emit the body twice, for a Gaussian layer and for a plain one."""
    for gaussian in (True, False):
        with code.when(layer.gaussian == gaussian):
            yield gaussian


def dot_tile(
    code: Emitter,
    layer: Layer,
    rows: Sequence[Value | int],
    units: Sequence[Value],
    gaussian: bool,
    ahead: int = 0,
) -> None:
    """Mean and variance, without the bias, of these units for these rows.

    The input of each row is read ``ahead`` rows further on.
    """
    mu, sigma = layer.slots(Field.WEIGHT, 2)
    means = [[code.variable() for _ in rows] for _ in units]
    variances = [[code.variable() for _ in rows] for _ in units]
    for span in code.spans(layer.n_in):
        for u, unit in enumerate(units):
            weight = (mu + unit * layer.n_in)[span]
            for r, row in enumerate(rows):
                means[u][r].add_product(weight, layer.x(row + ahead)[span.whole])
            if gaussian:
                spread = (sigma + unit * layer.n_in)[span] ** 2
                for r, row in enumerate(rows):
                    variances[u][r].add_product(spread, layer.x2(row + ahead)[span.whole])
    for u, unit in enumerate(units):
        for r, row in enumerate(rows):
            layer.mean(row)[unit] = means[u][r].value.reduce()
            if gaussian:
                layer.variance(row)[unit] = variances[u][r].value.reduce()


@functools.cache
def projection(gaussian: bool) -> Any:
    """The task (layer, unused, unused) that fills some units' MEAN and VARIANCE from X and X2."""

    def project(
        code: Emitter, address: Value, _: Value, __: Value, first: Value, stop: Value
    ) -> None:
        layer = Layer(code, address)
        for rows in code.tiles(0, layer.rows, TILE):
            for tile in code.tiles(first, stop, 4 if len(rows) == 1 else 1 if gaussian else 2):
                dot_tile(code, layer, rows, tile, gaussian)

    return native.task(project, f"project_{'gaussian' if gaussian else 'plain'}")


def activate(code: Emitter, layer: Layer, noise_scale: Value) -> Value:
    """Add the bias, draw the outputs and apply ReLU. Returns a sum that is finite if they are.

    NOISE is left divided by the deviation, which is the form in which `gather_gradient` needs it.
    """
    check = code.variable()
    bias_mu, bias_sigma = layer.slots(Field.BIAS, 2)
    for gaussian in _both_kinds(code, layer):
        for row in code.range(0, layer.rows):
            for span in code.spans(layer.n_out):
                at = span.whole
                mean = code.variable(layer.mean(row)[at])
                variance = code.variable(layer.variance(row)[at] + VARIANCE_FLOOR)
                with code.when(layer.has_bias):
                    mean.value += bias_mu[span]
                    if gaussian:
                        variance.value += bias_sigma[span] ** 2
                deviation = variance.value.sqrt()
                inverse = 1 / deviation
                for copy in code.range(row * layer.copies, (row + 1) * layer.copies):
                    z = mean.value
                    if gaussian:
                        noise = layer.noise(copy)[at] * noise_scale
                        z = deviation.fma(noise, z)
                        layer.noise(copy)[at] = noise * inverse
                    check.value += z * z
                    z = layer.relu.select(z.max(0), z)
                    layer.out(copy)[at], layer.out2(copy)[at] = z, z * z
    return check.value.reduce()


def gather_gradient(code: Emitter, layer: Layer, batch: Value) -> Value:
    """Turn DELTA into A and B. Returns a sum that is finite if they are."""
    check = code.variable()
    for gaussian in _both_kinds(code, layer):
        for row in code.range(0, layer.rows):
            for at in map(Span, code.range(0, layer.n_out, LANES)):
                a, b = code.variable(), code.variable()
                for copy in code.range(row * layer.copies, (row + 1) * layer.copies):
                    delta = layer.delta(copy)[at]
                    delta = layer.relu.select((layer.out(copy)[at] > 0).select(delta, 0), delta)
                    a.value += delta
                    # A plain layer's delta belongs to the mean loss, hence the batch size.
                    b.add_product(delta, layer.noise(copy)[at] if gaussian else delta * batch)
                layer.a(row)[at], layer.b(row)[at] = a.value, b.value
                check.value += a.value + b.value
    return check.value.reduce()


@functools.cache
def propagation(gaussian: bool) -> Any:
    """The task (layer, previous, unused): fill some rows of the previous DELTA from A and B."""

    def propagate(
        code: Emitter, address: Value, previous: Value, _: Value, first: Value, stop: Value
    ) -> None:
        layer, before = Layer(code, address), Layer(code, previous)
        for tile in code.tiles(first, stop, TILE):
            for span in code.spans(layer.n_in, WIDE):
                _propagate_tile(code, layer, before, tile, span, gaussian)

    return native.task(propagate, f"propagate_{'gaussian' if gaussian else 'plain'}")


def _propagate_tile(
    code: Emitter, layer: Layer, before: Layer, rows: list[Value], span: Span, gaussian: bool
) -> None:
    mu, sigma = layer.slots(Field.WEIGHT, 2)
    sums = [[code.variable(code.zeros(F32, WIDE)) for _ in range(2)] for _ in rows]
    for unit in code.range(0, layer.n_out):
        weight = (mu + unit * layer.n_in)[span]
        for row, (by_mean, _) in zip(rows, sums, strict=True):
            by_mean.add_product(weight, layer.a(row)[unit])
        if gaussian:
            spread = (sigma + unit * layer.n_in)[span] ** 2
            for row, (_, by_variance) in zip(rows, sums, strict=True):
                by_variance.add_product(spread, layer.b(row)[unit])
    for row, (by_mean, by_variance) in zip(rows, sums, strict=True):
        x = layer.x(row)[span.whole]
        before.delta(row)[span.whole] = by_variance.value.fma(x, by_mean.value)


def load_row(code: Emitter, layer: Layer, row: Value, values: Pointer) -> None:
    """Copy one input row into X, and its squares into X2."""
    for span in code.spans(layer.n_in, WIDE):
        x = values[span]
        layer.x(row)[span.whole], layer.x2(row)[span.whole] = x, x * x
