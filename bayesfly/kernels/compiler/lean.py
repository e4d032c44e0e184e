"""Kernels that allocate nothing, for work that is measured in microseconds.

Without numba's memory manager, passing an array costs no reference counting.
"""

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import intrinsic

from bayesfly.kernels.compiler.jit import kernel

PARCEL_WORDS = 512


def entry(function: Callable[..., Any]) -> Any:
    """A kernel that Python calls."""
    return kernel(function, _nrt=False)


def part(function: Callable[..., Any]) -> Any:
    """A kernel that only other kernels call, which compiles faster."""
    return kernel(function, _nrt=False, no_cpython_wrapper=True)


def parcel(example: Any) -> tuple[Any, Any]:
    """Two functions for kernels, ``store(value, buffer)`` and ``fetch(buffer)``.

    numba takes a fifth of a microsecond to accept each array from Python, which for thirty is more
    than a step costs. So tuples of arrays of the types in ``example`` are handed over once, and
    their addresses and shapes kept in a buffer of `PARCEL_WORDS` integers. Whoever keeps the
    buffer must keep the arrays alive.
    """
    kind = numba.typeof(example)

    def place(context: Any, builder: Any, buffer_type: Any, buffer: Any) -> Any:
        layout = context.get_value_type(kind)
        assert context.get_abi_sizeof(layout) <= 8 * PARCEL_WORDS
        data = context.make_array(buffer_type)(context, builder, buffer).data
        return builder.bitcast(data, layout.as_pointer())

    @intrinsic
    def store(_: Any, value: Any, buffer: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            builder.store(arguments[0], place(context, builder, buffer, arguments[1]))
            return context.get_dummy_value()

        return (numba.void(kind, buffer), emit) if value == kind else None

    @intrinsic
    def fetch(_: Any, buffer: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(place(context, builder, buffer, arguments[0]))

        return kind(buffer), emit

    return store, fetch
