"""Share the wide layers of a training step among threads.

A step is too short for a thread to be woken, so helpers watch a board in memory for the length of a
block. Each job is cut into one piece a thread. Whoever claims a piece first runs it, so the leader
never waits for a helper that has not got a core. No piece reads what another one writes, and the
results are those of one thread.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from bayesfly.common import threads
from bayesfly.kernels.compiler import native
from bayesfly.kernels.compiler.simd import I64, Emitter, Pointer, Value
from bayesfly.kernels.compiler.tracing import aligned_zeros, entry, inner

T = TypeVar("T")

_LINE = 8  # entries in a cache line. What different threads write lies that far apart
_PIECES = 0  # their number, which is 0 without helpers
_JOB = 1  # the number of the latest job, or -1 once the block is over
_COUNT = 2  # of the units or rows that the job divides
_CALL = 3  # the job's function, and its three other arguments
_FINISHED = _LINE  # pieces of the latest job
_CLAIMS = 2 * _LINE  # for each piece, the latest job in which it was claimed

ALONE = np.zeros(1, np.int64)


def run(lead: Callable[[np.ndarray], T], size: int) -> T:
    """Call ``lead(board)``, while ``size - 1`` helpers take pieces of the jobs that it posts."""
    board = aligned_zeros(_CLAIMS + size * _LINE, np.int64)
    board[_PIECES] = size
    helpers = [threads.thread(_help, board, piece) for piece in range(1, size)]
    try:
        for helper in helpers:
            helper.start()
        return lead(board)
    finally:
        board[_JOB] = -1
        for helper in helpers:
            if helper.is_alive():
                helper.join()


def prepare() -> None:
    """Compile the helpers' kernel."""
    board = np.zeros(_CLAIMS, np.int64)
    board[_JOB] = -1
    _help(board, 0)


def divide(code: Emitter, board: Pointer, wide: Value, count: Value, *call: Value | int) -> None:
    """Call ``function(a, b, c, first, stop)`` for ranges that cover ``range(count)``.

    ``call`` is the function's address, then a, b and c. Only a ``wide`` job is shared.
    """
    pieces = board[_PIECES]
    shared = wide & (pieces > 0)
    with code.when(~shared):
        native.call_address(code, *call, 0, count)
    with code.when(shared):
        board[_COUNT], board[_FINISHED] = count, 0
        for position, value in enumerate(call):
            board[_CALL + position] = value
        job = board[_JOB] + 1
        _publish(code, board + _JOB, job)
        for piece in code.range(0, pieces):
            _try_piece(code, board, job, piece)
        for _ in code.while_(lambda: _observe(code, board + _FINISHED) < pieces):
            native.pause(code)


def _try_piece(code: Emitter, board: Pointer, job: Value, piece: Value) -> None:
    """Run a piece unless it has been claimed. The job stays on the board until it is finished."""
    claim = board + _CLAIMS + piece * _LINE
    outcome = code.builder.cmpxchg(claim.ir, (job - 1).ir, job.ir, "seq_cst", "seq_cst")
    with code.when(Value(code, code.builder.extract_value(outcome, 1))):
        count, pieces = board[_COUNT], board[_PIECES]
        call = [board[_CALL + position] for position in range(4)]
        native.call_address(code, *call, count * piece // pieces, count * (piece + 1) // pieces)
        code.builder.atomic_rmw("add", (board + _FINISHED).ir, I64(1), "seq_cst")


def _publish(code: Emitter, entry: Pointer, value: Value) -> None:
    code.builder.store_atomic(value.ir, entry.ir, "release", 8)


def _observe(code: Emitter, entry: Pointer) -> Value:
    return Value(code, code.builder.load_atomic(entry.ir, "acquire", 8))


@inner
def _watch(code: Emitter, board: Pointer, piece: Value) -> None:
    flushing = native.set_flushing(code, code.constant(1, I64))
    seen = code.variable(code.constant(0, I64))
    for _ in code.while_(lambda: seen.value >= 0):
        job = _observe(code, board + _JOB)
        with code.when(job > seen.value):
            _try_piece(code, board, job, piece)
        seen.value = job
        native.pause(code)
    native.set_flushing(code, flushing)


@entry
def _help(board: np.ndarray, piece: int) -> None:
    _watch(board, piece)
