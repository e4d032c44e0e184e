"""When the full head solves its sums anew, and when it catches up row by row."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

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

    def note(
        self, cells: np.ndarray, values: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> None:
        """Keep rows for the next prediction, unless a new solve would be quicker than they."""
        solution, self._root = self._solution, None
        if solution is None:
            return
        if len(self._backlog) + len(y) > len(solution.sums) / (8 if solution.inverted else 64):
            self.forget()
        else:
            rows = cells[:, None].copy(), values[:, None].copy(), y.copy(), weights
            self._backlog += zip(*rows, strict=True)

    def solved(
        self,
        gram: np.ndarray | None,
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

    def root(self, gram: np.ndarray, solution: Solution) -> np.ndarray:
        """L with L L^T = precision, in a lower triangle. It is kept until more is learned."""
        if self._root is None:
            root = factoring.precision(gram, len(solution.sums), solution.penalty)
            if not factoring.factor(root):
                raise ValueError(factoring.SINGULAR)
            self._root = root
        return self._root

    def __reduce__(self) -> tuple[Any, ...]:
        return Solver, ()

    def _fresh(self, gram: np.ndarray | None, sums: np.ndarray, penalty: float) -> Solution:
        # Unread predictions may hold on to one earlier matrix, and no more.
        alive = [solution for reference in self._earlier if (solution := reference())]
        while len(alive) > 1:
            alive.pop(0).settle()
        if gram is None:
            new = Solution.of_prior(len(sums), sums.shape[1], penalty)
        else:
            new = Solution.of_sums(gram, sums, penalty)
        self._earlier, self._root = [*map(weakref.ref, alive), weakref.ref(new)], None
        return new
