"""The border between numba kernels and the traced vector code of `simd`."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from bayesfly.kernels.compiler import jit
from bayesfly.kernels.compiler.simd import F64, Emitter, Pointer, Value

_CACHE_LINE = 64


def entry(function: Callable[..., Any]) -> Any:
    """A kernel that only hands its arguments to traced code, and so need not count references."""
    return jit.kernel(function, _nrt=False)


def inner(function: Callable[..., Value | None]) -> Any:
    """Make ``function(code, *values)`` callable from a numba kernel, without ``code``.

    Arrays arrive as a `Pointer` to their first element, and numbers as a `Value`. Tuples keep
    their members and names, and None stays None.
    The result, if any, reaches the kernel as a float64.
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
            data = context.make_array(kind)(context, code.builder, value).data
            found.append(Pointer(code, data, context.get_data_type(kind.dtype)))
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


def aligned_zeros(size: int, dtype: type = np.float32) -> np.ndarray:
    """A buffer that starts on a cache line, so that no vector straddles two."""
    length = size * np.dtype(dtype).itemsize
    raw = np.zeros(length + _CACHE_LINE, np.uint8)
    skipped = -raw.ctypes.data % _CACHE_LINE
    return raw[skipped : skipped + length].view(dtype)


def _memory(element: Any) -> Any:
    """A function from an address to the memory there, for a numba kernel to index."""
    kind = types.CPointer(element)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return intrinsic(lambda typing_context, address: (kind(address), generate))


floats, doubles, longs = map(_memory, (types.float32, types.float64, types.int64))
