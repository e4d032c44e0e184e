"""The full head's posterior in solved form, worked out only as far as it is asked for."""

import weakref
from collections.abc import Callable
from typing import Generic, Self, TypeVar

import numpy as np
import torch

from bayesfly.common.lock import ModelLock
from bayesfly.models.heads.full import factoring

T = TypeVar("T")

_HELD = 32  # rank-one terms that are kept apart, so that matrix products can subtract them
_FEW_ROWS = 16  # up to here, working around the held terms is cheaper than subtracting them


class Solution:
    """Mean and covariance of ridge regression, in units of the noise variance.

    It starts from the precision, and inverts that in place when something first needs the
    covariance. Labels need only the mean, which `quick_mean` finds in a fraction of the time.

    Later rows come in by the Sherman-Morrison formula. Subtracting each rank-one term at once would
    sweep the whole matrix for little arithmetic, and subtracting many together would make one step
    pause. So the latest terms are held in a ring, and each step subtracts all of them from one
    stripe of rows::

        covariance = matrix - pending @ terms

    ``pending`` is the transpose of ``terms``, with zeros where a row has had its term subtracted.

    Attributes:
        sums: The sum of z y^T, (cells, columns).
        penalty: The prior's precision.
        inverted: Whether the covariance has been worked out.
    """

    def __init__(
        self, matrix: np.ndarray, sums: np.ndarray, penalty: float, inverted: bool
    ) -> None:
        self.sums, self.penalty, self.inverted = sums, penalty, inverted
        self._mean = np.zeros_like(sums)
        self._quick_mean: np.ndarray | None = None
        self._singular = False
        self._matrix = matrix
        self._trace = len(sums) / penalty
        self._terms, self._pending = np.zeros((_HELD, len(sums))), np.zeros((len(sums), _HELD))
        self._next_term, self._has_pending = 0, False
        self._latest: tuple[bytes, np.ndarray] | None = None  # one code, and its gain
        self._waiting: weakref.WeakSet[Deferred[object]] = weakref.WeakSet()
        self.lock = ModelLock()  # it holds signals back, so that no inversion is left half done

    @classmethod
    def of_prior(cls, cells: int, columns: int, penalty: float) -> Self:
        covariance = np.diag(np.full(cells, 1 / penalty))
        return cls(covariance, np.zeros((cells, columns)), penalty, inverted=True)

    @classmethod
    def of_sums(cls, gram: np.ndarray, sums: np.ndarray, penalty: float) -> Self:
        """It keeps ``sums``, and adds to them."""
        return cls(factoring.precision(gram, len(sums), penalty), sums, penalty, inverted=False)

    @property
    def mean(self) -> np.ndarray:
        """The weights, ``covariance @ sums``."""
        self._invert()
        return self._mean

    def quick_mean(self) -> np.ndarray | None:
        """The mean without the covariance, or None if that would not save time."""
        with self.lock:
            if not self.inverted and not self._singular and self._quick_mean is None:
                self._quick_mean = factoring.refined_solve(self._matrix, self.sums)
            return self._quick_mean

    @property
    def fitted(self) -> float:
        """The effective number of parameters, cells - penalty * trace(covariance)."""
        self._invert()
        return max(len(self.sums) - self.penalty * self._trace, 0.0)

    def gains(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        """covariance z for each code, (n, cells). The caller must not write to it."""
        from bayesfly.kernels.heads import products

        self._invert()
        # A live stream predicts a row and then learns it, and both need its gain.
        key = cells.tobytes() + values.tobytes() if len(cells) == 1 else None
        if self._latest is not None and self._latest[0] == key:
            return self._latest[1]
        gains = products.times_matrix(cells, values, self._matrix)
        if self._has_pending:
            pending = products.times_matrix(cells, values, self._pending)
            _subtract_product(gains, pending, self._terms)
        if key is not None:
            self._latest = key, gains
        return gains

    def spread(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        """z^T covariance z for each code."""
        from bayesfly.kernels.heads import products

        if self._has_pending and len(cells) <= _FEW_ROWS:
            return along(self.gains(cells, values), cells, values)
        self._invert()
        if self._has_pending:
            self._flush(slice(None))
            self._has_pending = False
        return products.quadratic_forms(self._matrix, cells, values)

    def add(self, cells: np.ndarray, values: np.ndarray, target: np.ndarray, weight: float) -> None:
        """Take in one code, (1, k), and its row of targets."""
        from bayesfly.kernels.heads import products

        self.settle()
        gain = self.gains(cells, values)
        variance = 1 / weight + along(gain, cells, values)[0]
        error = target - products.times_matrix(cells, values, self.mean)[0]
        _subtract_product(self.mean, gain.T, -error[None] / variance)
        self.sums[cells[0]] += np.outer(values[0], weight * target)

        slot, stripe = self._next_term, -(-len(self.sums) // _HELD)
        term = gain[0] / np.sqrt(variance)
        self._terms[slot], self._pending[:, slot] = term, term
        self._trace -= float(np.square(term).sum())
        self._next_term, self._has_pending, self._latest = (slot + 1) % _HELD, True, None
        self._flush(slice(slot * stripe, (slot + 1) * stripe))

    def add_columns(self, n: int) -> None:
        """Append targets that have been zero so far."""
        self.settle()
        wider = ((0, 0), (0, n))
        self._mean, self.sums = np.pad(self.mean, wider), np.pad(self.sums, wider)

    def later(self, read: Callable[["Solution"], T]) -> Callable[[], T]:
        """``read(self)``, put off until it is called for or this solution is about to change."""
        deferred = Deferred(self, read)
        self._waiting.add(deferred)  # type: ignore[arg-type]
        return deferred

    def settle(self) -> None:
        """Work out all that has been put off and is still wanted."""
        if self._waiting:
            for deferred in list(self._waiting):
                deferred()
            self._waiting.clear()

    def _invert(self) -> None:
        if self.inverted:
            return
        with self.lock:
            if not self.inverted and not self._singular:
                self._quick_mean = None
                self.inverted = factoring.invert(self._matrix, self.sums, self._mean)
                self._trace, self._singular = float(self._matrix.trace()), not self.inverted
        if self._singular:
            raise ValueError(factoring.SINGULAR)

    def _flush(self, rows: slice) -> None:
        _subtract_product(self._matrix[rows], self._pending[rows], self._terms)
        self._pending[rows] = 0


class Deferred(Generic[T]):
    """What a solution would have answered at one moment. Any thread may ask for it."""

    def __init__(self, solution: Solution, read: Callable[[Solution], T]) -> None:
        self._lock = solution.lock
        self._answer: list[T] = []
        self._read: Callable[[], T] | None = lambda: read(solution)

    def __call__(self) -> T:
        with self._lock:
            if self._read is not None:
                self._answer.append(self._read())
                self._read = None  # which lets the solution go
        return self._answer[0]


def along(gains: np.ndarray, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The dot product of each dense row with its code."""
    return (gains[np.arange(len(cells))[:, None], cells] * values).sum(axis=1)


def _subtract_product(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """In place, and on torch's threads rather than on those of NumPy's library."""
    torch.from_numpy(out).addmm_(torch.from_numpy(left), torch.from_numpy(right), alpha=-1)
