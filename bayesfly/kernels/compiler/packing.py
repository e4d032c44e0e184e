"""Hand a kernel many arrays in one buffer.

numba takes a fifth of a microsecond to accept each array from Python, which for thirty is more than
a step costs. So a tuple of arrays is handed over once, and their addresses and shapes are kept in a
buffer of `WORDS` integers. Whoever keeps the buffer must keep the arrays alive.
"""

from typing import Any

import numba
from numba.extending import intrinsic

WORDS = 1024


def accessors(example: Any) -> tuple[Any, Any]:
    """``store(value, buffer)`` and ``fetch(buffer)``, for kernels with values like ``example``."""
    kind = numba.typeof(example)

    def place(context: Any, builder: Any, buffer_type: Any, buffer: Any) -> Any:
        layout = context.get_value_type(kind)
        assert context.get_abi_sizeof(layout) <= 8 * WORDS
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
