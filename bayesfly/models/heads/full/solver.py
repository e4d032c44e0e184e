"""When the full head solves its sums anew, and when it catches up row by row."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from bayesfly.models.heads.full import factoring
from bayesfly.models.heads.full.solution import Solution


class Solver:
    """The latest solution, and the rows that have been learned since. A copy starts empty."""

    def __init__(self) -> None:
        self._solution: Solution | None = None
        self._backlog: list[tuple[np.ndarray, np.ndarray, np.ndarray, float]] = []
        self._root: np.ndarray | None = None
        self._earlier: list[weakref.ref[Solution]] = []  # kept alive by unread predictions

    def forget(self) -> None:
        self._solution, self._backlog, self._root = None, [], None
        self._detach()

    def _detach(self) -> None:
        """The sums are about to change, so what is still wanted of them is copied."""
        for reference in self._earlier:
            if (solution := reference()) is not None:
                solution.detach()

    def note(
        self, cells: np.ndarray, values: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> None:
        """Keep rows for the next prediction, unless a new solve would be quicker than they.

        Call it before they are added to the sums.
        """
        if self._solution is None or len(self._backlog) + len(y) > self._most_waiting:
            self.forget()
            return
        self._root = None
        self._detach()
        for i in range(len(y)):
            row = cells[i : i + 1].copy(), values[i : i + 1].copy(), y[i].copy(), weights[i]
            self._backlog.append(row)

    @property
    def _most_waiting(self) -> float:
        assert self._solution is not None
        return len(self._solution.sums) / (8 if self._solution.inverted else 64)

    def solved(
        self,
        gram: Tensor | None,
        sums: Callable[[], np.ndarray],
        penalty: float,
        columns: int,
    ) -> Solution:
        """The solution for the present sums. ``gram`` is None if nothing has been learned."""
        # Taken out while it is worked on, so that an interruption cannot leave half an update.
        solution, backlog = self._solution, self._backlog
        self._solution, self._backlog = None, []
        if solution is None or solution.penalty != penalty or solution.sums.shape[1] > columns:
            solution, backlog = None, []  # its memory is free before the next one needs any
            solution = self._fresh(gram, sums(), penalty)
        if missing := columns - solution.sums.shape[1]:
            solution.add_columns(missing)
        for cells, values, y, weight in backlog:
            target = np.zeros(columns)
            if y.ndim:
                target[: len(y)] = y
            else:
                target[y] = 1
            solution.add(cells, values, target, weight)
        self._solution = solution
        return solution

    def root(self, gram: Tensor, solution: Solution) -> np.ndarray:
        """L with L L^T = precision, in a lower triangle. It is kept until more is learned."""
        if self._root is None:
            root = factoring.precision(gram.numpy(force=True), len(solution.sums), solution.penalty)
            if not factoring.factor(root):
                raise ValueError(factoring.SINGULAR)
            self._root = root
        return self._root

    def __reduce__(self) -> tuple[Any, ...]:
        return Solver, ()

    def _fresh(self, gram: Tensor | None, sums: np.ndarray, penalty: float) -> Solution:
        # Unread predictions may hold on to one earlier matrix, and no more.
        alive = [solution for reference in self._earlier if (solution := reference())]
        while len(alive) > 1:
            alive.pop(0).settle()
        new = Solution(gram, sums, penalty)
        self._earlier, self._root = [*map(weakref.ref, alive), weakref.ref(new)], None
        return new
