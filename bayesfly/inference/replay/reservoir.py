"""Experience replay from a uniform sample of the whole stream."""

import numpy as np

from bayesfly.common import checks
from bayesfly.inference.replay.base import Learned, Replay


class Reservoir(Replay):
    """Keeps ``size`` real rows, and rehearses rows drawn from them at random.

    The n-th row of the stream replaces a kept one with probability size / n (Vitter's algorithm
    R), so every row so far is equally likely to be there. It does not forget with the window.

    Args:
        size: Rows to keep. They are stored in checkpoints.
        rows: Rehearsed rows for each real one.
    """

    name = "reservoir"

    def __init__(self, size: int = 500, rows: int = 1) -> None:
        super().__init__(rows)
        self.size = checks.count("size", size)

    def _check(self, x: np.ndarray, y: np.ndarray) -> None:
        for name, part, label in (("x", x, "inputs"), ("y", y, "targets")):
            kept = self.memory.get(name, part)
            if kept.shape[1:] != part.shape[1:] or kept.dtype.kind != part.dtype.kind:
                raise ValueError(
                    f"replay={self.name!r} holds {kept.dtype} {label} of shape {kept.shape[1:]}, "
                    f"which cannot share a batch with {part.dtype} ones of shape {part.shape[1:]}"
                )

    def remember(self, learned: Learned) -> None:
        numbers = learned.before + np.arange(len(learned.y))
        places = np.where(numbers < self.size, numbers, learned.chance * (numbers + 1)).astype(int)
        admitted = np.flatnonzero(places < self.size)
        if not len(admitted):
            return
        for name, values in self._parts(learned, admitted).items():
            kept = self._with_room(name, values, numbers[-1] + 1)
            for place, value in zip(places[admitted], values, strict=True):  # the later row wins
                kept[place] = value

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        places = rng.integers(min(self.seen, self.size), size=count)
        return self.memory["x"][places], self.memory["y"][places]

    def _parts(self, learned: Learned, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {"x": learned.x[rows], "y": learned.y[rows]}

    def _with_room(self, name: str, like: np.ndarray, rows: int) -> np.ndarray:
        """One array of the memory, which doubles as it fills."""
        kept, wanted = (
            self.memory.get(name, like[:0]),
            min(1 << int(rows - 1).bit_length(), self.size),
        )
        if len(kept) < wanted:
            room = np.zeros((wanted - len(kept), *kept.shape[1:]), kept.dtype)
            kept = self.memory[name] = np.concatenate([kept, room])
        return kept
