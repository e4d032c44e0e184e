"""The kernels that depend on the rule. They hold none of its maths: they trace its own methods."""

import copy
import functools
import hashlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from bayesfly.kernels.compiler import native
from bayesfly.kernels.compiler.simd import F32, F64, I64, LANES, WIDE, Emitter, Pointer, Span, Value
from bayesfly.kernels.network import RuleForm, layout
from bayesfly.kernels.network.dense import dot_tile
from bayesfly.kernels.network.layout import Field, Layer

# What a rule's task does to some units of a layer, given its third argument.
Body = Callable[[Emitter, Layer, RuleForm, Value, "Units"], None]
Units = tuple[Value, Value]  # the first, and the one after the last


def symbolic(form: RuleForm, numbers: Pointer) -> RuleForm:
    """A copy whose rule reads its numeric options from memory."""
    twin = copy.copy(form)
    twin.rule = copy.copy(form.rule)
    for position, name in enumerate(form.numbers):
        object.__setattr__(twin.rule, name, numbers[position])
    return twin


def compile_for(form: RuleForm, traced: Callable[..., None], name: str) -> Any:
    """A user's rule can change between runs without our noticing, so it is never kept on disk."""
    kind, options = form.key
    built_in = kind.__module__.startswith("bayesfly.")
    label = hashlib.sha256(f"{kind.__name__ if built_in else id(kind)}{options}".encode())
    return native.task(traced, f"{name}_{label.hexdigest()[:12]}", kind.__module__, cache=built_in)


@functools.cache
def task_for(form: RuleForm, body: Body) -> Any:
    """The function (layer, options, argument) of `update`, `update_and_project` or `forget`."""

    def traced(code: Emitter, layer: Value, options: Value, argument: Value, *units: Any) -> None:
        body(code, Layer(code, layer), symbolic(form, code.pointer(options, F64)), argument, units)

    return compile_for(form, traced, body.__name__)


class _Tensor:
    """A weight or a bias with its rule's slots, as seen from inside a kernel."""

    def __init__(self, code: Emitter, layer: Layer, field: Field, form: RuleForm) -> None:
        self.code, self.rule = code, form.rule
        names = form.slots
        self.slots = dict(zip(names, layer.slots(field, len(names)), strict=True))
        if form.rule.bayesian:
            self.mu_prior = code.pointer(layer.row[field + layout.MU_PRIOR])
            self.mu_prior_varies = layer.row[field + layout.MU_PRIOR_VARIES] != 0
            self.sigma_prior = code.pointer(layer.row[field + layout.SIGMA_PRIOR])[0].to(F64)

    def read(self, offset: Value | int, span: Span) -> dict[str, Value]:
        found = {name: (slot + offset)[span] for name, slot in self.slots.items()}
        if self.rule.bayesian:
            mu_prior = self.code.variable(self.mu_prior[0].splat(span.lanes))
            with self.code.when(self.mu_prior_varies):
                mu_prior.value = (self.mu_prior + offset)[span]
            found |= {"mu_prior": mu_prior.value, "sigma_prior": self.sigma_prior}
        return found

    def write(self, offset: Value | int, span: Span, changes: dict[str, Value]) -> None:
        for name, value in changes.items():
            (self.slots[name] + offset)[span] = value

    def update(
        self, offset: Value | int, span: Span, gradients: Sequence[Value], batch: Value
    ) -> dict[str, Value]:
        """Apply the rule to one vector, given A^T X and B^T X2. Returns all its new slots."""
        p = self.read(offset, span)
        first, second = gradients
        with self.code.regrouping():
            if self.rule.bayesian:
                given = {"grad_mu": first, "grad_sigma": second * p["sigma"]}
            else:
                given = {"grad": first, "grad_squared": second}
            changes = self.rule.update(SimpleNamespace(**p, **given, batch_size=batch))
        self.write(offset, span, changes)
        return p | changes


def _list_units(code: Emitter, layer: Layer, form: RuleForm, units: Units) -> Value:
    """List in UNITS first those that the rule has to visit, then the idle. Returns the border."""
    first, stop = units
    front, back = code.variable(first), code.variable(stop - 1)
    for unit in code.range(first, stop):
        signal = code.variable(abs(layer.a(0)[unit]) + (0 if form.rule.skips_zero_gradient else 1))
        for row in code.range(1, layer.rows):
            signal.value += abs(layer.a(row)[unit])
        busy = (signal.value != 0).select(1, 0)
        layer.units[front.value] = layer.units[back.value] = unit
        front.value += busy
        back.value -= 1 - busy
    return front.value


def _has_the_bias(layer: Layer, units: Units) -> Value:
    """The whole bias goes with the first unit."""
    return layer.has_bias & (units[0] == 0) & (units[1] > 0)


def _update_bias(code: Emitter, layer: Layer, form: RuleForm, batch: Value, units: Units) -> None:
    with code.when(_has_the_bias(layer, units)):
        bias = _Tensor(code, layer, Field.BIAS, form)
        for start in code.range(0, layer.n_out, LANES):
            span = Span(start, code.iota() < layer.n_out - start)
            first, second = code.variable(), code.variable()
            for row in code.range(0, layer.rows):
                first.value += layer.a(row)[span.whole]
                second.value += layer.b(row)[span.whole]
            bias.update(0, span, (first.value, second.value), batch)


def update(code: Emitter, layer: Layer, form: RuleForm, batch: Value, units: Units) -> None:
    """Sum each weight's gradient over the rows in registers, and apply the rule at once."""
    weight = _Tensor(code, layer, Field.WEIGHT, form)
    for tile in code.tiles(units[0], _list_units(code, layer, form, units), 4):
        busy = [layer.units[position] for position in tile]
        for span in code.spans(layer.n_in, WIDE):
            sums = [[code.variable(code.zeros(F32, WIDE)) for _ in range(2)] for _ in busy]
            for row in code.range(0, layer.rows):
                x, x2 = layer.x(row)[span.whole], layer.x2(row)[span.whole]
                for unit, (first, second) in zip(busy, sums, strict=True):
                    first.add_product(x, layer.a(row)[unit])
                    second.add_product(x2, layer.b(row)[unit])
            for unit, (first, second) in zip(busy, sums, strict=True):
                weight.update(unit * layer.n_in, span, (first.value, second.value), batch)
    _update_bias(code, layer, form, batch, units)


def update_and_project(
    code: Emitter, layer: Layer, form: RuleForm, more: Value, units: Units
) -> None:
    """Learn from input row 0, and project row 1 through the new weights in the same sweep.

    At batch 1 the first layer's weights then cross the cache once a step instead of twice.
    Unless there are ``more`` rows, the idle units are not read at all.
    """
    weight, one = _Tensor(code, layer, Field.WEIGHT, form), code.constant(1, I64)
    border = _list_units(code, layer, form, units)
    for position in code.range(units[0], border):
        unit = layer.units[position]
        a, b = layer.a(0)[unit], layer.b(0)[unit]
        mean, variance = code.variable(), code.variable()
        for span in code.spans(layer.n_in, WIDE):
            at = span.whole
            with code.regrouping():
                gradients = (layer.x(0)[at] * a, layer.x2(0)[at] * b)
            new = weight.update(unit * layer.n_in, span, gradients, one)
            mean.add_product(span.keep(new[form.slots[0]], 0), layer.x(1)[at])
            if form.rule.bayesian:
                variance.add_product(span.keep(new["sigma"], 0) ** 2, layer.x2(1)[at])
        layer.mean(0)[unit], layer.variance(0)[unit] = mean.value.reduce(), variance.value.reduce()
    for tile in code.tiles(border, (more != 0).select(units[1], border), 4):
        dot_tile(code, layer, [0], [layer.units[at] for at in tile], form.rule.bayesian, ahead=1)
    _update_bias(code, layer, form, one, units)


def forget(code: Emitter, layer: Layer, form: RuleForm, steps: Value, units: Units) -> None:
    """Apply that many steps' worth of forgetting, in float64."""

    def sweep(field: Field, start: Value | int, length: Value) -> None:
        tensor = _Tensor(code, layer, field, form)
        for span in code.spans(length):
            wide = {name: value.to(F64) for name, value in tensor.read(start, span).items()}
            tensor.write(start, span, form.rule.forget(SimpleNamespace(**wide), steps.to(F64)))

    first, stop = units
    sweep(Field.WEIGHT, first * layer.n_in, (stop - first) * layer.n_in)
    with code.when(_has_the_bias(layer, units)):
        sweep(Field.BIAS, 0, layer.n_out)
