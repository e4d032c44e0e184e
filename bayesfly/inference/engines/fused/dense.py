"""Forward and backward passes of a linear layer under local reparameterisation.

Nothing here depends on the rule, so it is compiled once. Every dot product keeps one running sum
a lane, whatever tile it is computed in, so a result never depends on the tiling.
"""

from collections.abc import Iterator, Sequence

from bayesfly.inference.engines.fused import maths
from bayesfly.inference.engines.fused.layout import Field, Layer
from bayesfly.inference.engines.fused.simd import F32, LANES, Emitter, Span, Value, inner
from bayesfly.models.layer import VARIANCE_FLOOR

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


@inner
def project(code: Emitter, address: Value) -> None:
    """Fill MEAN and VARIANCE from X and X2."""
    layer = Layer(code, address)
    for gaussian in _both_kinds(code, layer):
        for rows in code.tiles(layer.rows, TILE):
            for units in code.tiles(layer.n_out, 4 if len(rows) == 1 else 1 if gaussian else 2):
                dot_tile(code, layer, rows, units, gaussian)


@inner
def activate(code: Emitter, address: Value) -> Value:
    """Add the bias, draw the outputs and apply ReLU. Returns a sum that is finite if they are.

    NOISE is left divided by the deviation, which is the form in which `gather_gradient` needs it.
    """
    layer, check = Layer(code, address), code.variable()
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
                        noise = layer.noise(copy)[at]
                        z = deviation.fma(noise, z)
                        layer.noise(copy)[at] = noise * inverse
                    check.value += z * z
                    z = layer.relu.select(z.max(0), z)
                    layer.out(copy)[at], layer.out2(copy)[at] = z, z * z
    return check.value.reduce()


@inner
def gather_gradient(code: Emitter, address: Value, batch: Value) -> Value:
    """Turn DELTA into A and B. Returns a sum that is finite if they are."""
    layer, check = Layer(code, address), code.variable()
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


@inner
def propagate(code: Emitter, address: Value, previous: Value) -> None:
    """Fill the previous layer's DELTA from this one's A and B."""
    layer, delta = Layer(code, address), Layer(code, previous).delta
    mu, sigma = layer.slots(Field.WEIGHT, 2)
    for gaussian in _both_kinds(code, layer):
        for rows in code.tiles(layer.rows, TILE):
            for span in code.spans(layer.n_in):
                sums = [(code.variable(), code.variable()) for _ in rows]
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
                    delta(row)[span.whole] = by_variance.value.fma(x, by_mean.value)


@inner
def softmax(code: Emitter, address: Value, copy: Value, weight: Value, total: Value) -> None:
    """Write ``weight`` times one output row's softmax to DELTA, and add it to ``total``."""
    layer, sums = Layer(code, address), code.pointer(total)
    logits, delta = layer.out(copy), layer.delta(copy)
    top, norm = code.variable(code.zeros() - float("inf")), code.variable()
    for span in code.spans(layer.n_out):
        top.value = top.value.max(span.keep(logits[span.whole], float("-inf")))
    peak = top.value.reduce(Value.max)
    for span in code.spans(layer.n_out):
        delta[span.whole] = odds = span.keep(maths.exp(logits[span.whole] - peak), 0)
        norm.value += odds
    scale = weight.to(F32) / norm.value.reduce()
    for at in map(Span, code.range(0, layer.n_out, LANES)):
        delta[at] = share = delta[at] * scale
        sums[at] += share


@inner
def load_row(code: Emitter, address: Value, row: Value, source: Value) -> None:
    """Copy one input row into X, and its squares into X2."""
    layer, values = Layer(code, address), code.pointer(source)
    for span in code.spans(layer.n_in):
        x = values[span]
        layer.x(row)[span.whole], layer.x2(row)[span.whole] = x, x * x


@inner
def draw_noise(code: Emitter, out: Value, count: Value, seed: Value, step: Value) -> None:
    maths.fill_normal(code, code.pointer(out), count, seed, step)
