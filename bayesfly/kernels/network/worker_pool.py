"""Share the wide layers of a training step among threads.

A step is too short for a thread to be woken, so workers poll a control block in memory for the
length of a call. Each task is cut into one piece a thread. Whoever claims a piece first runs it, so
the caller never waits for a worker that has not got a core. No piece reads what another one writes,
and the results are those of one thread.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from bayesfly.kernels.compiler import native
from bayesfly.kernels.compiler.simd import I64, Emitter, Pointer, Value
from bayesfly.kernels.compiler.tracing import traced
from bayesfly.kernels.memory import aligned_zeros

T = TypeVar("T")

_LINE = 8  # entries in a cache line. What different threads write lies that far apart
_PIECES = 0  # their number, which is 0 without workers
_TASK = 1  # the number of the latest task, or -1 once the call is over
_COUNT = 2  # of the units or rows that the task divides
_CALL = 3  # the task's function, and its three other arguments
_FINISHED = _LINE  # pieces of the latest task
_CLAIMS = 2 * _LINE  # for each piece, the latest task in which it was claimed

ALONE = np.zeros(1, np.int64)


def run(main: Callable[[np.ndarray], T], size: int) -> T:
    """Call ``main(control)``, while ``size - 1`` workers take pieces of the tasks that it posts."""
    control = aligned_zeros(_CLAIMS + size * _LINE, dtype=np.int64)
    control[_PIECES] = size
    with ThreadPoolExecutor(size - 1, "bayesfly") as pool:
        try:
            for piece in range(1, size):
                pool.submit(_work, control, piece)
            return main(control)
        finally:
            control[_TASK] = -1


def prepare() -> None:
    """Compile the workers' kernel."""
    control = np.zeros(_CLAIMS, np.int64)
    control[_TASK] = -1
    _work(control, 0)


def divide(code: Emitter, control: Pointer, wide: Value, count: Value, *call: Value | int) -> None:
    """Call ``function(a, b, c, first, stop)`` for ranges that cover ``range(count)``.

    ``call`` is the function's address, then a, b and c. Only a ``wide`` task is shared.
    """
    pieces = control[_PIECES]
    shared = wide & (pieces > 0)
    with code.when(~shared):
        native.call_address(code, *call, 0, count)
    with code.when(shared):
        control[_COUNT], control[_FINISHED] = count, 0
        for position, value in enumerate(call):
            control[_CALL + position] = value
        task = control[_TASK] + 1
        _publish(code, control + _TASK, task)
        for piece in code.range(0, pieces):
            _try_piece(code, control, task, piece)
        for _ in code.while_(lambda: _observe(code, control + _FINISHED) < pieces):
            native.pause(code)


def _try_piece(code: Emitter, control: Pointer, task: Value, piece: Value) -> None:
    """Run a piece unless it has been claimed. The task stays posted until it is finished."""
    claim = control + _CLAIMS + piece * _LINE
    outcome = code.builder.cmpxchg(claim.ir, (task - 1).ir, task.ir, "seq_cst", "seq_cst")
    with code.when(Value(code, code.builder.extract_value(outcome, 1))):
        count, pieces = control[_COUNT], control[_PIECES]
        call = [control[_CALL + position] for position in range(4)]
        native.call_address(code, *call, count * piece // pieces, count * (piece + 1) // pieces)
        code.builder.atomic_rmw("add", (control + _FINISHED).ir, I64(1), "seq_cst")


def _publish(code: Emitter, entry: Pointer, value: Value) -> None:
    code.builder.store_atomic(value.ir, entry.ir, "release", 8)


def _observe(code: Emitter, entry: Pointer) -> Value:
    return Value(code, code.builder.load_atomic(entry.ir, "acquire", 8))


@traced
def _work(code: Emitter, control: Pointer, piece: Value) -> None:
    flushing = native.set_flushing(code, code.constant(1, I64))
    seen = code.number(0, I64)
    for _ in code.while_(lambda: seen.value >= 0):
        task = _observe(code, control + _TASK)
        with code.when(task > seen.value):
            _try_piece(code, control, task, piece)
        seen.value = task
        native.pause(code)
    native.set_flushing(code, flushing)
