"""Hold Ctrl-C back while a block is being learned, so that weights and counters stay in step."""

import signal
import threading
from types import FrameType
from typing import Any

# signal.signal wraps this in enum conversions, which would cost a tenth of a live step.
import _signal  # type: ignore[import-not-found]  # isort: skip


class Uninterrupted:
    """A context that delivers a Ctrl-C on leaving. A second Ctrl-C gets through at once."""

    def __enter__(self) -> None:
        self._frame: FrameType | None = None
        self._pending = False
        self._handler: Any = _signal.getsignal(signal.SIGINT)
        self._armed = (
            callable(self._handler) and threading.current_thread() is threading.main_thread()
        )
        if self._armed:
            _signal.signal(signal.SIGINT, self._hold)

    def __exit__(self, *exception: object) -> None:
        if self._armed:
            _signal.signal(signal.SIGINT, self._handler)
            if self._pending:
                self._handler(signal.SIGINT, self._frame)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        again, self._pending, self._frame = self._pending, not self._pending, frame
        if again:
            self._handler(number, frame)
