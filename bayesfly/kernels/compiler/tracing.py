"""The border between numba kernels and the traced vector code of `simd`."""

import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from bayesfly.kernels.compiler import jit
from bayesfly.kernels.compiler.simd import F64, Emitter, Pointer, Value


class Array(Pointer):
    """A whole contiguous array: its first element, and its ``shape``."""

    def __init__(self, code: Emitter, array: Any, element: ir.Type) -> None:
        super().__init__(code, array.data, element)
        self.shape = [Value(code, size) for size in cgutils.unpack_tuple(code.builder, array.shape)]


def traced(function: Callable[..., Value | None]) -> Any:
    """Make ``function(code, *values)`` a kernel that Python calls, as `inner` describes."""
    arguments = len(inspect.signature(function).parameters) - 1
    return jit.entry(caller_of(function, function.__name__, arguments))


def caller_of(function: Callable[..., Value | None], name: str, count: int) -> Any:
    """A function for numba to compile, which only hands ``count`` arguments to the traced one.

    It is written out, since numba neither caches a closure over compiled code nor takes ``*args``
    without a tuple.
    """
    arguments = ", ".join(f"argument_{position}" for position in range(count))
    source = f"def {name}({arguments}): return body({arguments})"
    scope = {"body": inner(function), "__name__": function.__module__}
    exec(compile(source, function.__code__.co_filename, "exec"), scope)
    return scope[name]


def inner(function: Callable[..., Value | None]) -> Any:
    """Make ``function(code, *values)`` callable from a numba kernel, without ``code``.

    Arrays arrive as an `Array`, and numbers as a `Value`. Tuples keep their members and names, and
    None stays None. The result, if any, reaches the kernel as a float64.
    """

    def typer(typing_context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, packed: Any) -> Any:
            code = Emitter(builder)
            values = _symbols(code, context, arguments, packed[0])
            result = function(code, *values)
            # numba optimises each function, and then all again. Traced code needs only the second
            # pass, unless it may be regrouped: then each pass has a say in its rounding.
            if not context.enable_nrt and not code.regrouped:
                context.active_code_library._optimize_functions = lambda module: None
            return code.constant(0 if result is None else result, F64).ir

        return types.float64(types.StarArgTuple.from_types(arguments)), generate

    typer.__name__ = typer.__qualname__ = function.__name__
    return intrinsic(typer)


def _symbols(code: Emitter, context: Any, kinds: Sequence[Any], packed: ir.Value) -> list[Any]:
    found: list[Any] = []
    for kind, value in zip(kinds, cgutils.unpack_tuple(code.builder, packed), strict=True):
        if isinstance(kind, types.Array):
            if kind.layout != "C":
                raise TypeError(f"traced code reads contiguous arrays only, not {kind}")
            array = context.make_array(kind)(context, code.builder, value)
            found.append(Array(code, array, context.get_data_type(kind.dtype)))
        elif isinstance(kind, types.BaseTuple):
            found.append(_tuple(code, context, kind, value))
        else:
            found.append(None if kind == types.none else Value(code, value))
    return found


def _tuple(code: Emitter, context: Any, kind: Any, packed: ir.Value) -> Any:
    members = _symbols(code, context, list(kind), packed)
    if isinstance(kind, types.BaseNamedTuple):
        return SimpleNamespace(**dict(zip(kind.fields, members, strict=True)))  # type: ignore[attr-defined]
    return members
