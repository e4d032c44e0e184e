"""Explicit vector code for numba kernels, written as ordinary Python.

A function marked `tracing.traced` or `tracing.inner` runs once, when its kernel is compiled. Its
arguments are symbolic `Value` objects whose operators emit instructions, so Python loops unroll,
Python helpers inline, and a rule's own ``update`` method becomes the kernel's inner loop. Such code
also compiles several times faster than numba's own.

The loop vectoriser is not relied on, for three reasons. It reorders sums differently at each call
site, which would make results depend on how a stream is cut. It gives up on pointers that may
alias. And numba promotes float32 to float64 at the first Python literal, where a `Value` keeps
the type of its vector. The code is portable: LLVM maps it onto whatever vectors the CPU has.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from bayesfly.kernels.compiler.jit import cpu_features
from bayesfly.kernels.memory import LANES

WIDE = 16 if "avx512bw" in cpu_features() else 8  # where the result does not depend on the width
F32, F64 = ir.FloatType(), ir.DoubleType()
BIT, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
_RELAXED = {"fmul": ("reassoc", "nsz", "contract"), "fadd": ("contract",), "fsub": ("contract",)}
_SUFFIX = {F32: "f32", F64: "f64", BIT: "i1", I16: "i16", I32: "i32", I64: "i64"}


@dataclass(frozen=True)
class Span:
    """A vector's worth of consecutive elements. The mask marks those that exist in a row's tail."""

    start: Any
    mask: Value | None = None
    lanes: int = LANES

    @property
    def whole(self) -> Span:
        """The same span in a buffer that is padded to a multiple of `LANES`."""
        return Span(self.start, None, self.lanes) if self.lanes <= LANES else self

    def keep(self, value: Value, filler: float) -> Value:
        """``value``, with ``filler`` in the lanes past the end of the row."""
        return value if self.mask is None else self.mask.select(value, filler)


def _operator(on_floats: str, on_ints: str, swap: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        a, b = self.code.unify(*((other, self) if swap else (self, other)))
        if (not a.is_float and not on_ints) or (a.element == BIT and on_floats):
            a, b = a.as_float(), b.as_float()
        emit = getattr(self.code.builder, on_floats if a.is_float else on_ints)
        if self.code.relaxed and a.is_float and on_floats in _RELAXED:
            return Value(self.code, emit(a.ir, b.ir, flags=_RELAXED[on_floats]))
        return Value(self.code, emit(a.ir, b.ir))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        a, b = self.code.unify(self, other)
        builder = self.code.builder
        compare = builder.fcmp_ordered if a.is_float else builder.icmp_signed
        return Value(self.code, compare(symbol, a.ir, b.ir))

    return apply


class Value:
    """A symbolic scalar or vector. Mixed with a vector, a scalar takes the vector's type."""

    def __init__(self, code: Emitter, value: ir.Value) -> None:
        self.code, self.ir = code, value
        vector = isinstance(value.type, ir.VectorType)
        self.lanes: int = value.type.count if vector else 0
        self.element: ir.Type = value.type.element if vector else value.type
        self.is_float = self.element in (F32, F64)

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", swap=True)
    __and__, __or__, __xor__ = _operator("", "and_"), _operator("", "or_"), _operator("", "xor")
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("a compiled formula cannot branch on a run-time value: use where()")

    def __neg__(self) -> Value:
        return self * -1

    def __pos__(self) -> Value:
        return self

    def __invert__(self) -> Value:
        return Value(self.code, self.code.builder.not_(self.ir))

    def __abs__(self) -> Value:
        return self.as_float().call("fabs")

    def __floordiv__(self, other: Any) -> Value:
        a, b = self.code.unify(self, other)
        return (a / b).call("floor") if a.is_float else _operator("", "sdiv")(a, b)

    def __mod__(self, other: Any) -> Value:
        a, b = self.code.unify(self, other)
        if not a.is_float:
            return _operator("", "srem")(a, b)
        rest = _operator("frem", "srem")(a, b)  # which has the sign of a, where Python's has b's
        return ((rest != 0) & ((rest < 0) ^ (b < 0))).select(rest + b, rest)

    def __rfloordiv__(self, other: Any) -> Value:
        return self.code.unify(other, self)[0] // self

    def __rmod__(self, other: Any) -> Value:
        return self.code.unify(other, self)[0] % self

    def __pow__(self, exponent: Any) -> Value:
        if isinstance(exponent, int) and exponent > 0:
            return functools.reduce(Value.__mul__, [self] * exponent)
        base = self.as_float()
        if isinstance(exponent, Value) and exponent.lanes:
            return base.call("pow", exponent.as_float())
        result = self.code.variable(base)
        with self.code.when(self.code.constant(exponent, F64) != 1):  # pow is slow; 1 is common
            result.value = base.call("pow", exponent)
        return result.value

    def __rpow__(self, base: Any) -> Value:
        return self.code.unify(base, self.as_float())[0].call("pow", self)

    def as_float(self) -> Value:
        return self if self.is_float else self.to(F32 if self.lanes else F64)

    def call(self, name: str, *others: Any) -> Value:
        """Apply the elementwise LLVM intrinsic of this name."""
        values = self.code.unify(self, *others)
        kind = values[0].ir.type
        return self.code.call(f"llvm.{name}.{_suffix(kind)}", kind, *(v.ir for v in values))

    def sqrt(self) -> Value:
        return self.as_float().call("sqrt")

    def exp(self) -> Value:
        return self.as_float().call("exp")

    def log(self) -> Value:
        return self.as_float().call("log")

    def fma(self, factor: Any, addend: Any) -> Value:
        """``self * factor + addend``, in one instruction where the CPU has it."""
        return self.call("fmuladd", factor, addend)

    def polynomial(self, coefficients: Sequence[float]) -> Value:
        """By Horner's rule. The constant comes first."""
        total = self.fma(coefficients[-1], coefficients[-2])
        for coefficient in reversed(coefficients[:-2]):
            total = total.fma(self, coefficient)
        return total

    def select(self, a: Any, b: Any) -> Value:
        """``a`` where this condition holds, else ``b``."""
        a, b = self.code.unify(a, b)
        if self.lanes and not a.lanes:
            a, b = (value.to(F32).splat(self.lanes) for value in (a, b))
        return Value(self.code, self.code.builder.select(self.ir, a.ir, b.ir))

    def max(self, other: Any) -> Value:
        return (self > other).select(self, other)

    def min(self, other: Any) -> Value:
        return (self < other).select(self, other)

    def clamp(self, low: Any, high: Any) -> Value:
        return self.max(low).min(high)

    def limit(self, bound: Any) -> Value:
        """Clamp to +-bound on the integer units, which the multiplications leave idle.

        Floats of one sign are ordered like their bit patterns. A signed minimum caps the positive
        ones, and an unsigned minimum the negative ones.
        """
        x, bound = self.code.unify(self, bound)
        if x.element != F32:
            return x.clamp(-bound, bound)
        top = bound.bits(I32)
        return x.bits(I32).call("smin", top).call("umin", top | -(2**31)).bits(F32)

    def to(self, element: ir.Type) -> Value:
        """Convert to another element type. Floats are truncated to integers."""
        if element == self.element:
            return self
        if self.is_float:
            cast = {F32: "fptrunc", F64: "fpext"}.get(element, "fptosi")
        elif element in (F32, F64):
            cast = "uitofp" if self.element == BIT else "sitofp"
        else:
            cast = "trunc" if element.width < self.element.width else "sext"
        return Value(self.code, getattr(self.code.builder, cast)(self.ir, self._shaped(element)))

    def bits(self, element: ir.Type) -> Value:
        """The same bits read as another element type."""
        return Value(self.code, self.code.builder.bitcast(self.ir, self._shaped(element)))

    def splat(self, lanes: int = LANES) -> Value:
        kind = ir.VectorType(self.element, lanes)
        first = self.code.builder.insert_element(ir.Constant(kind, None), self.ir, I32(0))
        return Value(self.code, first).pick([0] * lanes)

    def pick(self, positions: Sequence[int]) -> Value:
        order = ir.Constant(ir.VectorType(I32, len(positions)), list(positions))
        return Value(self.code, self.code.builder.shuffle_vector(self.ir, self.ir, order))

    def followed_by(self, other: Value) -> Value:
        """The two vectors as one of twice the width."""
        order = self.code.iota(2 * self.lanes).ir
        return Value(self.code, self.code.builder.shuffle_vector(self.ir, other.ir, order))

    def parts(self, lanes: int = LANES) -> list[Value]:
        """This vector as consecutive narrower ones."""
        return [self.pick(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]

    def reduce(self, combine: Callable[[Value, Value], Value] = __add__) -> Value:
        """Combine the lanes into a scalar, always in the same order."""
        value = self
        while half := value.lanes // 2:
            value = combine(value.pick(range(half)), value.pick(range(half, 2 * half)))
        return Value(self.code, self.code.builder.extract_element(value.ir, I32(0)))

    def lane_bits(self) -> Value:
        """A vector of conditions as an integer, a bit a lane."""
        packed = self.code.builder.bitcast(self.ir, ir.IntType(self.lanes))
        return Value(self.code, self.code.builder.zext(packed, I64))

    def _shaped(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.lanes) if self.lanes else element


class Pointer:
    """Memory of one element type. An integer indexes a scalar, and a `Span` a vector."""

    def __init__(self, code: Emitter, pointer: ir.Value, element: ir.Type) -> None:
        self.code, self.ir, self.element = code, pointer, element

    @property
    def address(self) -> Value:
        return Value(self.code, self.code.builder.ptrtoint(self.ir, I64))

    def __add__(self, offset: Any) -> Pointer:
        moved = self.code.builder.gep(self.ir, [self.code.constant(offset, I64).ir])
        return Pointer(self.code, moved, self.element)

    def __getitem__(self, at: Any) -> Value:
        if not isinstance(at, Span):
            return Value(self.code, self.code.builder.load((self + at).ir))
        kind, address = self._vector(at)
        if at.mask is None:
            return Value(self.code, self.code.builder.load(address, align=1))
        name = f"llvm.masked.load.{_suffix(kind)}.p0"
        return self.code.call(name, kind, address, I32(1), at.mask.ir, ir.Constant(kind, None))

    def __setitem__(self, at: Any, value: Any) -> None:
        value = self.code.constant(value, self.element)
        if not isinstance(at, Span):
            self.code.builder.store(value.ir, (self + at).ir)
            return
        kind, address = self._vector(at)
        value = value if value.lanes else value.splat(at.lanes)
        if at.mask is None:
            self.code.builder.store(value.ir, address, align=1)
        else:
            name = f"llvm.masked.store.{_suffix(kind)}.p0"
            self.code.call(name, ir.VoidType(), value.ir, address, I32(1), at.mask.ir)

    def unsigned(self, count: int) -> list[Value]:
        """The next ``count`` unsigned integers, read 32 bits at a time to spare the load ports."""
        bits = self.element.width
        words = Pointer(self.code, self.code.builder.bitcast(self.ir, I32.as_pointer()), I32)
        found = []
        for word in range(count * bits // 32):
            loaded = self.code.builder.load((words + word).ir, align=1)
            packed = Value(self.code, self.code.builder.zext(loaded, I64))
            found += [packed >> shift & (2**bits - 1) for shift in range(0, 32, bits)]
        return found

    def prefetch(self) -> None:
        """Start to bring this address into the cache. It may lie outside any array."""
        address = self.code.builder.bitcast(self.ir, I8.as_pointer())
        self.code.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))

    def _vector(self, span: Span) -> tuple[ir.Type, ir.Value]:
        kind = ir.VectorType(self.element, span.lanes)
        return kind, self.code.builder.bitcast((self + span.start).ir, kind.as_pointer())


class Variable:
    """A value that changes across loop iterations or branches. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        self.address = cgutils.alloca_once(initial.code.builder, initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self.address))

    @value.setter
    def value(self, new: Value) -> None:
        self._code.builder.store(new.ir, self.address)

    def add_product(self, a: Value, b: Value) -> None:
        """Add ``a * b``. Vectors that are wider than this one are added part after part."""
        lanes = self.value.lanes
        wider = a.lanes > lanes > 0
        for x, y in zip(a.parts(lanes), b.parts(lanes), strict=True) if wider else [(a, b)]:
            self.value = x.fma(y, self.value)


class Emitter:
    """The function being built: its constants, loops and branches."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder
        self.relaxed = False
        self.regrouped = False  # whether any of it has been relaxed

    @contextmanager
    def regrouping(self) -> Iterator[None]:
        """Let products be regrouped, to move scalars out of loops, and fused into sums."""
        self.relaxed = self.regrouped = True
        yield
        self.relaxed = False

    def constant(self, value: Any, element: ir.Type) -> Value:
        if isinstance(value, Value):
            return value.to(element)
        return Value(self, element(float(value) if element in (F32, F64) else int(value)))

    def zeros(self, element: ir.Type = F32, lanes: int = LANES) -> Value:
        return self.constant(0, element).splat(lanes)

    def iota(self, lanes: int = LANES) -> Value:
        return Value(self, ir.Constant(ir.VectorType(I32, lanes), list(range(lanes))))

    def unify(self, *values: Any) -> list[Value]:
        """Bring numbers, scalars and vectors to one type: a vector's if there is one."""
        symbols = [value for value in values if isinstance(value, Value)]
        vectors = [value for value in symbols if value.lanes]
        if vectors:
            element, lanes = vectors[0].element, vectors[0].lanes
            if element == BIT and not all(_is_condition(value) for value in values):
                element = next((v.element for v in vectors if v.element != BIT), F32)
            typed = [self.constant(value, element) for value in values]
            return [value if value.lanes else value.splat(lanes) for value in typed]
        elements = {value.element for value in symbols}
        if elements == {BIT} and not all(_is_condition(value) for value in values):
            elements.add(F64)
        if any(isinstance(value, float) for value in values) and F32 not in elements:
            elements.add(F64)
        element = next((kind for kind in (F64, F32, I64, I32, I16, BIT) if kind in elements), I64)
        return [self.constant(value, element) for value in values]

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return Value(self, self.builder.call(function, arguments))

    def pointer(self, address: Value, element: ir.Type = F32) -> Pointer:
        return Pointer(self, self.builder.inttoptr(address.ir, element.as_pointer()), element)

    def variable(self, initial: Value | None = None) -> Variable:
        """A new variable, by default a vector of float32 zeros."""
        return Variable(self.zeros() if initial is None else initial)

    def number(self, initial: float = 0, element: ir.Type = F64) -> Variable:
        """A new scalar variable."""
        return Variable(self.constant(initial, element))

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield

    def range(self, start: Any, stop: Any, step: int = 1) -> Iterator[Value]:
        """A run-time loop: the body of the Python ``for`` is emitted once."""
        bounds = (self.constant(bound, I64).ir for bound in (start, stop, step))
        with cgutils.for_range_slice(self.builder, *bounds) as (index, _):
            yield Value(self, index)
            last = self.builder.block
        last.terminator.set_metadata("llvm.loop", self._as_written())

    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A run-time loop that tests ``condition()`` before each round."""
        test, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def set_bits(self, bits: Value) -> Iterator[Value]:
        """Loop over the positions of an integer's set bits, from the lowest."""
        rest = self.variable(bits)
        for _ in self.range(0, bits.call("ctpop")):
            below = (rest.value & -rest.value) - 1
            rest.value &= rest.value - 1
            yield below.call("ctpop")

    def spans(self, length: Value, lanes: int = LANES) -> Iterator[Span]:
        """Loop over a row in vectors. The body is emitted twice, the second time for the tail."""
        whole = length & -lanes
        for start in self.range(0, whole, lanes):
            yield Span(start, None, lanes)
        with self.when(whole < length):
            yield Span(whole, self.iota(lanes) < length - whole, lanes)

    def tiles(self, first: Value | int, stop: Value, size: int) -> Iterator[list[Value]]:
        """Loop over indices ``size`` at a time, then over the remaining ones singly."""
        whole = stop - (stop - first) % size
        for start in self.range(first, whole, size):
            yield [start + i for i in range(size)]
        if size > 1:
            for index in self.range(whole, stop):
                yield [index]

    def _as_written(self) -> ir.MDValue:
        """Tell LLVM to neither unroll nor vectorise a loop, which would only slow the compiling."""
        module = self.builder.module
        hints = [
            module.add_metadata(["llvm.loop.unroll.disable"]),
            module.add_metadata(["llvm.loop.isvectorized", I32(1)]),
        ]
        loop = ir.MDValue(module, hints, name=str(len(module.metadata)))
        loop.operands = (loop, *hints)  # a loop's metadata starts with itself
        return loop


def _is_condition(value: Any) -> bool:
    return value.element == BIT if isinstance(value, Value) else isinstance(value, bool)


def _suffix(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_SUFFIX[kind.element]}"
    return _SUFFIX[kind]
