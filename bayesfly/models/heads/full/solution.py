"""The full head's posterior in solved form, worked out only as far as it is asked for."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from bayesfly.common.lock import ModelLock
from bayesfly.models.heads import on_device
from bayesfly.models.heads.full import factoring
from bayesfly.models.heads.full.covariance import DeviceCovariance, HostCovariance, along

T = TypeVar("T")


class Solution:
    """Mean and covariance of ridge regression, in units of the noise variance.

    It inverts the precision when something first needs the covariance. Labels need only the mean,
    which `quick_mean` finds in a fraction of the time. Later rows come in by rank-one updates.

    Args:
        gram: The sum of z z^T, packed, or None for no rows. Call `detach` before it changes.
        sums: The sum of z y^T, (cells, columns). It keeps these, and adds to them.
        penalty: The prior's precision.

    Attributes:
        inverted: Whether the covariance has been worked out.
    """

    def __init__(self, gram: Tensor | None, sums: np.ndarray, penalty: float) -> None:
        self.sums, self.penalty, self.inverted = sums, penalty, False
        self._covariance = (
            DeviceCovariance(gram, len(sums), penalty)
            if gram is not None and on_device.holds(gram)
            else HostCovariance(gram, len(sums), penalty)
        )
        self._mean = np.zeros_like(sums)
        self._quick_mean: np.ndarray | None = None
        self._singular, self._trace = False, 0.0
        self._latest: tuple[bytes, np.ndarray] | None = None  # one code, and its gain
        self._waiting: weakref.WeakSet[Deferred[object]] = weakref.WeakSet()
        self.lock = ModelLock()  # it holds signals back, so that no inversion is left half done

    def detach(self) -> None:
        if not self.inverted:
            with self.lock:
                self._covariance.detach()

    @property
    def mean(self) -> np.ndarray:
        """The weights, ``covariance @ sums``."""
        self._invert()
        return self._mean

    @property
    def has_quick_mean(self) -> bool:
        return self._covariance.can_solve_quickly(self.sums.shape[1])

    def quick_mean(self) -> np.ndarray:
        """The mean, without the covariance if that saves time."""
        with self.lock:
            if self._quick_mean is None and self.has_quick_mean:
                self._quick_mean = self._covariance.solve_quickly(self.sums)
            return self.mean if self._quick_mean is None else self._quick_mean

    @property
    def fitted(self) -> float:
        """The effective number of parameters, cells - penalty * trace(covariance)."""
        self._invert()
        return max(len(self.sums) - self.penalty * self._trace, 0.0)

    def gains(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        """covariance z for each code, (n, cells). The caller must not write to it."""
        self._invert()
        if len(cells) > 1:
            return self._covariance.gains(cells, values)
        # A live stream predicts a row and then learns it, and both may need its gain.
        key = cells.tobytes() + values.tobytes()
        if self._latest is None or self._latest[0] != key:
            self._latest = key, self._covariance.gains(cells, values)
        return self._latest[1]

    def spread(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        """z^T covariance z for each code."""
        self._invert()
        if len(cells) == 1:
            return along(self.gains(cells, values), cells, values)
        return self._covariance.spread(cells, values)

    def add(self, cells: np.ndarray, values: np.ndarray, target: np.ndarray, weight: float) -> None:
        """Take in one code, (1, k), and its row of targets."""
        from bayesfly.kernels.heads import products

        self.settle()
        row = self.gains(cells, values)[0], cells[0], values[0], target, float(weight)
        term, trace = products.absorb(*row, self._mean, self.sums)
        self._trace, self._latest = self._trace - trace, None
        self._covariance.subtract(term)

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
                self._quick_mean, trace = None, self._covariance.invert(self.sums, self._mean)
                self._trace, self._singular = trace or 0.0, trace is None
                self.inverted = not self._singular
        if self._singular:
            raise ValueError(factoring.SINGULAR)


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
