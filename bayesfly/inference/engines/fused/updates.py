"""The kernels that depend on the rule. They hold none of its maths: they trace its own methods."""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from numbers import Real
from types import FunctionType
from typing import Any, NamedTuple

from bayesfly.common import jit
from bayesfly.inference.engines.fused import layout
from bayesfly.inference.engines.fused.dense import dot_tile
from bayesfly.inference.engines.fused.layout import Field, Layer
from bayesfly.inference.engines.fused.simd import F64, I64, Emitter, Span, Value, inner
from bayesfly.inference.rules.base import Changes, Rule, Synapses, slot_names


class RuleKernels(NamedTuple):
    """A rule's compiled functions. Their first arguments are a layer and the rule's options."""

    update: Any  # (layer, options, batch)
    update_and_project: Any  # (layer, options, unused)
    forget: Any  # (layer, options, steps)


_compiled: dict[tuple[type, str], RuleKernels] = {}


def options_of(rule: Rule) -> dict[str, float]:
    """The options that kernels take at run time, so that a sweep compiles once: the numbers."""
    values = {field.name: getattr(rule, field.name) for field in dataclasses.fields(rule)}
    return {
        name: float(value)
        for name, value in values.items()
        if isinstance(value, Real) and not isinstance(value, bool)
    }


def kernels_for(rule: Rule) -> RuleKernels:
    """Compile the rule, or find it in this process or on disk."""
    numbers = options_of(rule)
    fixed = [
        (field.name, "number" if field.name in numbers else getattr(rule, field.name))
        for field in dataclasses.fields(rule)
    ]
    key = (type(rule), repr(fixed))
    if key not in _compiled:
        # A user's rule can change between runs without our noticing, so it is never stored.
        built_in = type(rule).__module__.startswith(Rule.__module__.rpartition(".")[0])
        identity = type(rule).__name__ if built_in else id(type(rule))
        label = hashlib.sha256(f"{identity}{fixed}".encode()).hexdigest()[:12]
        bodies = (_update, _update_and_project, _forget)
        _compiled[key] = RuleKernels(*(_compile(body, rule, label, built_in) for body in bodies))
    return _compiled[key]


def _template(layer: int, options: int, argument: int) -> None:
    body(layer, options, argument)  # type: ignore[name-defined]  # noqa: F821


def _compile(body: Callable[..., None], rule: Rule, label: str, cache: bool) -> Any:
    @inner
    def traced(code: Emitter, address: Value, options: Value, argument: Value) -> None:
        symbolic, values = copy.copy(rule), code.pointer(options, F64)
        for position, name in enumerate(options_of(rule)):
            object.__setattr__(symbolic, name, values[position])
        body(code, Layer(code, address), symbolic, argument)

    # numba cannot cache a closure over compiled code, so the template gets its body as a global.
    function = FunctionType(_template.__code__, {"body": traced, "__name__": __name__})
    function.__qualname__ = f"{body.__name__}_{label}"
    return jit.c_function(function, 3, cache=cache)


class _Tensor:
    """A weight or a bias with its rule's slots, as seen from inside a kernel."""

    def __init__(self, code: Emitter, layer: Layer, field: Field, rule: Rule) -> None:
        self.code, self.rule = code, rule
        names = slot_names(rule)
        self.slots = dict(zip(names, layer.slots(field, len(names)), strict=True))
        if rule.bayesian:
            self.mu_prior = code.pointer(layer.row[field + layout.MU_PRIOR])
            self.mu_prior_varies = layer.row[field + layout.MU_PRIOR_VARIES] != 0
            self.sigma_prior = code.pointer(layer.row[field + layout.SIGMA_PRIOR])[0].to(F64)

    def read(self, offset: Value | int, span: Span) -> dict[str, Value]:
        found = {name: (slot + offset)[span] for name, slot in self.slots.items()}
        if self.rule.bayesian:
            mu_prior = self.code.variable(self.mu_prior[0].splat())
            with self.code.when(self.mu_prior_varies):
                mu_prior.value = (self.mu_prior + offset)[span]
            found |= {"mu_prior": mu_prior.value, "sigma_prior": self.sigma_prior}
        return found

    def write(self, offset: Value | int, span: Span, changes: Changes) -> None:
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
            changes = self.rule.update(Synapses(**p, **given, batch_size=batch))
        self.write(offset, span, changes)
        return p | changes


def _busy_units(code: Emitter, layer: Layer, rule: Rule) -> Value:
    """List in UNITS first those that the rule has to visit, then the idle. Returns how many."""
    front, back = code.variable(code.constant(0, I64)), code.variable(layer.n_out - 1)
    for unit in code.range(0, layer.n_out):
        signal = code.variable(abs(layer.a(0)[unit]) + (0 if rule.skips_zero_gradient else 1))
        for row in code.range(1, layer.rows):
            signal.value += abs(layer.a(row)[unit])
        busy = (signal.value != 0).select(1, 0)
        layer.units[front.value] = layer.units[back.value] = unit
        front.value += busy
        back.value -= 1 - busy
    return front.value


def _update_bias(code: Emitter, layer: Layer, rule: Rule, batch: Value) -> None:
    with code.when(layer.has_bias):
        bias = _Tensor(code, layer, Field.BIAS, rule)
        for span in code.spans(layer.n_out):
            first, second = code.variable(), code.variable()
            for row in code.range(0, layer.rows):
                first.value += layer.a(row)[span.whole]
                second.value += layer.b(row)[span.whole]
            bias.update(0, span, (first.value, second.value), batch)


def _update(code: Emitter, layer: Layer, rule: Rule, batch: Value) -> None:
    """Sum each weight's gradient over the rows in registers, and apply the rule at once."""
    weight = _Tensor(code, layer, Field.WEIGHT, rule)
    for tile in code.tiles(_busy_units(code, layer, rule), 4):
        units = [layer.units[position] for position in tile]
        for span in code.spans(layer.n_in):
            sums = [(code.variable(), code.variable()) for _ in units]
            for row in code.range(0, layer.rows):
                x, x2 = layer.x(row)[span.whole], layer.x2(row)[span.whole]
                for unit, (first, second) in zip(units, sums, strict=True):
                    first.add_product(x, layer.a(row)[unit])
                    second.add_product(x2, layer.b(row)[unit])
            for unit, (first, second) in zip(units, sums, strict=True):
                weight.update(unit * layer.n_in, span, (first.value, second.value), batch)
    _update_bias(code, layer, rule, batch)


def _update_and_project(code: Emitter, layer: Layer, rule: Rule, _: Value) -> None:
    """Learn from input row 0, and project row 1 through the new weights in the same sweep.

    At batch 1 the first layer's weights then cross the cache once a step instead of twice.
    """
    weight, one = _Tensor(code, layer, Field.WEIGHT, rule), code.constant(1, I64)
    busy = _busy_units(code, layer, rule)
    for position in code.range(0, busy):
        unit = layer.units[position]
        a, b = layer.a(0)[unit], layer.b(0)[unit]
        mean, variance = code.variable(), code.variable()
        for span in code.spans(layer.n_in):
            at = span.whole
            with code.regrouping():
                gradients = (layer.x(0)[at] * a, layer.x2(0)[at] * b)
            new = weight.update(unit * layer.n_in, span, gradients, one)
            mean.add_product(span.keep(new[slot_names(rule)[0]], 0), layer.x(1)[at])
            if rule.bayesian:
                variance.add_product(span.keep(new["sigma"], 0) ** 2, layer.x2(1)[at])
        layer.mean(0)[unit], layer.variance(0)[unit] = mean.value.reduce(), variance.value.reduce()
    for tile in code.tiles(layer.n_out - busy, 4):
        idle = [layer.units[busy + at] for at in tile]
        dot_tile(code, layer, [0], idle, rule.bayesian, ahead=1)
    _update_bias(code, layer, rule, one)


def _forget(code: Emitter, layer: Layer, rule: Rule, steps: Value) -> None:
    def sweep(field: Field, length: Value) -> None:
        tensor = _Tensor(code, layer, field, rule)
        for span in code.spans(length):
            wide = {name: value.to(F64) for name, value in tensor.read(0, span).items()}
            tensor.write(0, span, rule.forget(Synapses(**wide), steps.to(F64)))

    sweep(Field.WEIGHT, layer.n_out * layer.n_in)
    with code.when(layer.has_bias):
        sweep(Field.BIAS, layer.n_out)
