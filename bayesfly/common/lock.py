"""Let threads and signal handlers meet a model only between two steps."""

import ctypes
import functools
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

# signal.signal wraps this in enum conversions, which would cost a tenth of a live step.
import _signal  # type: ignore[import-not-found]  # isort: skip

T = TypeVar("T")

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGBREAK")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
# The handlers as last seen, and those among them that are Python functions.
_in_python: tuple[list[Any], dict[int, Any]] = [], {}
_main_thread = threading.main_thread().ident
_CTRL_C_ALONE = {int(signal.SIGINT): signal.default_int_handler}


_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


@functools.cache
def _pythons_c_handler() -> int | None:
    """The address of the C function behind all of Python's handlers, seen on an unused signal."""
    for number in reversed(_SIGNALS):
        if not _c_handler(number):
            before = _signal.signal(number, signal.default_int_handler)
            try:
                return _c_handler(number)
            finally:
                _signal.signal(number, _signal.SIG_DFL if before is None else before)
    return None


def _python_handlers() -> dict[int, Any]:
    global _in_python
    handlers, known = [*map(_signal.getsignal, _SIGNALS)], _in_python
    if handlers != known[0]:
        found = zip(_SIGNALS, handlers, strict=True)
        known = _in_python = handlers, {number: h for number, h in found if callable(h)}
    return known[1]


class _HeldSignals:
    """Stands in for Python's signal handlers, and calls them later. A second Ctrl-C never waits."""

    __slots__ = ("handlers", "holding", "interruptible", "pending")

    def __init__(self) -> None:
        self.handlers: dict[int, Any] = {}
        self.pending: dict[int, FrameType | None] = {}
        self.holding = self.interruptible = False

    def hold(self) -> None:
        # Python does not know of a handler that C code has put over its own, and would drop it.
        own = _pythons_c_handler()
        for number, handler in _python_handlers().items():
            if own is None or own == _c_handler(number):
                self.handlers[number] = handler
                _signal.signal(number, self)
        self.holding = True

    def release(self) -> None:
        self.holding = False
        try:
            for number, handler in self.handlers.items():
                if (newer := _signal.signal(number, handler)) is not self:  # set in the meantime
                    _signal.signal(number, newer)
        finally:
            if self.pending:
                self.deliver()

    def deliver(self) -> None:
        while self.pending:
            number, frame = self.pending.popitem()
            self.handlers[number](number, frame)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        handler = self.handlers[number]
        harmless = self.interruptible and handler is signal.default_int_handler
        insisted = number == signal.SIGINT and number in self.pending
        if self.holding and not harmless and not insisted:
            self.pending[number] = frame
        else:
            self.pending.pop(number, None)
            handler(number, frame)


class ModelLock:
    """A re-entrant lock, under which the main thread's signal handlers wait too.

    A thread that has just held it queues behind one that is waiting, so a long ``fit`` cannot
    starve the threads that predict. A copy, a pickle or a forked process gets a free lock.
    """

    _owner: int | None
    _depth: int
    _signals: _HeldSignals

    def __init__(self) -> None:
        self._reset()
        _all.add(self)

    def __enter__(self) -> None:
        thread = threading.get_ident()
        if self._owner == thread:
            self._depth += 1
            return
        signals = _HeldSignals()
        try:
            if thread == _main_thread:
                signals.hold()
            with self._queue:
                self._lock.acquire()
        except BaseException:
            signals.release()
            raise
        self._owner, self._depth, self._signals = thread, 1, signals

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._depth -= 1
        if not self._depth:
            signals, self._owner = self._signals, None
            self._lock.release()
            signals.release()

    def read(self, function: Callable[[Any], T], argument: Any) -> T:
        """Call, under the lock, a function that Ctrl-C can leave at any point without harm.

        Holding signals back takes system calls, which this saves unless a handler of the user's
        could run. The locks' own ``with`` releases them wherever a KeyboardInterrupt falls.
        """
        if self._owner is None and _python_handlers() == _CTRL_C_ALONE:
            with self._queue, self._lock:
                return function(argument)
        with self:
            return function(argument)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For slow work that changes nothing: run the waiting handlers, and let Ctrl-C through."""
        signals, before = self._signals, self._signals.interruptible
        if self._depth == 1:  # else an outer caller may be in the middle of a change
            signals.deliver()
            signals.interruptible = True
        try:
            yield
        finally:
            signals.interruptible = before

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ModelLock, ()

    def _reset(self) -> None:
        self._queue, self._lock = threading.RLock(), threading.RLock()
        self._owner, self._depth, self._signals = None, 0, _HeldSignals()


_all: "weakref.WeakSet[ModelLock]" = weakref.WeakSet()


def _free_the_locks_of_lost_threads() -> None:
    global _main_thread
    _main_thread = threading.get_ident()
    for lock in _all:
        if lock._owner == threading.get_ident():
            lock._queue = threading.RLock()
        else:
            lock._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_the_locks_of_lost_threads)
