"""Share rows among as many threads as torch uses.

The threads are started for one call and end with it. Nothing is left to wait or spin, and a process
that forks afterwards has no pool to lose.
"""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")

LEAST_SHARED_MICROSECONDS = 1000  # less than half of this does not repay starting a thread
_shared = contextvars.ContextVar("shared", default=False)


def threads_for(microseconds: float) -> int:
    """How many threads to give work of about this duration. Shared work is not shared again."""
    if microseconds < LEAST_SHARED_MICROSECONDS or _shared.get():
        return 1
    if not threading.main_thread().is_alive():  # from then on, executors refuse new work
        return 1
    return min(torch.get_num_threads(), int(2 * microseconds / LEAST_SHARED_MICROSECONDS))


def share(work: Callable[[slice], T], rows: int, microseconds: float, multiple: int = 1) -> list[T]:
    """Call ``work`` on consecutive slices of ``range(rows)``, and return its results in order.

    ``work`` has to release the GIL, as kernels and NumPy do, and treat each row by itself. It runs
    in the caller's context, such as NumPy's error settings. If several slices fail, the first one's
    error is raised, as on one thread.

    Args:
        work: What to do with a slice.
        rows: The number of rows, or of any other independent pieces.
        microseconds: The rough cost of one row.
        multiple: Slices start at multiples of this.

    >>> share(lambda part: list(range(5)[part]), rows=5, microseconds=1)
    [[0, 1, 2, 3, 4]]
    """
    groups = -(-rows // multiple)
    count = min(threads_for(rows * microseconds), groups)
    if count <= 1:
        return [work(slice(0, rows))]
    edges = [min(groups * part // count * multiple, rows) for part in range(count + 1)]
    first, *others = map(slice, edges, edges[1:])
    context = contextvars.copy_context()
    context.run(_shared.set, True)
    with ThreadPoolExecutor(len(others), "bayesfly") as pool:
        futures = [pool.submit(context.copy().run, work, part) for part in others]
        return [context.run(work, first), *(future.result() for future in futures)]
