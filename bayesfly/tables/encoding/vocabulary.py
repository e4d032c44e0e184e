"""Give each key of a stream a cell, up to a limit, beyond which keys share cells."""

from collections.abc import Iterable
from typing import Self

import numpy as np

from bayesfly.common.state import State

UNKNOWN = 0  # the cell of an empty slot, and of a key that has never been learned from
_MOST_ONCE = 256  # negative keys that have come once, and are waiting to come again


class Vocabulary:
    """Keys get the cells 1, 2, ... in the order in which they are first learned from.

    Once all are taken, a further key shares one of the later half, chosen by its hash. The earlier
    half, where the common keys are, stays undisturbed.

    A negative key, that of a sentence, gets a cell only if it comes twice within a while.
    """

    def __init__(self, limit: int, keys: Iterable[int] = (), once: Iterable[int] = ()) -> None:
        self.limit, self._once = limit, dict.fromkeys(once)
        self._cells = {key: cell for cell, key in enumerate([0, *keys])}

    def __len__(self) -> int:
        return len(self._cells) - 1

    @property
    def keys(self) -> np.ndarray:
        return np.array(list(self._cells)[1:], np.int64)

    @property
    def room(self) -> int:
        """The cells that a model needs for it: 1 with no key, then 16, 64, 256 and so on."""
        return self.room_with(())

    def room_with(self, keys: Iterable[int]) -> int:
        """The same, once these keys have been learned too."""
        size = len(self._cells) + len({abs(key) for key in keys} - self._cells.keys())
        room = 1 if size == 1 else 16
        while room < size:
            room *= 4
        return min(room, self.limit)

    def cells(self, keys: np.ndarray, learning: bool) -> np.ndarray:
        return np.array(self.listed(keys.ravel().tolist(), learning), np.int32).reshape(keys.shape)

    def listed(self, keys: list[int], learning: bool) -> list[int]:
        known = self._cells
        return [known[key] if key in known else self._new(key, learning) for key in keys]

    def state_dict(self) -> State:
        return {"keys": self.keys, "keys_once": np.array(list(self._once), np.int64)}

    @classmethod
    def from_state_dict(cls, state: State, limit: int) -> Self:
        return cls(limit, state["keys"].tolist(), state["keys_once"].tolist())

    def _new(self, key: int, learning: bool) -> int:
        if key < 0:
            if (key := -key) in self._cells or not learning:
                return self._cells.get(key, UNKNOWN)
            if key not in self._once:
                self._once = dict.fromkeys([*self._once, key][-_MOST_ONCE:])
                return UNKNOWN
        if len(self._cells) == self.limit:
            half = self.limit // 2
            return half + (key * 0x9E3779B97F4A7C15 >> 40) % half
        return self._cells.setdefault(key, len(self._cells)) if learning else UNKNOWN
