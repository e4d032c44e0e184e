"""The full head's covariance: in host memory under the kernels, or on a device under torch."""

import numpy as np
import torch
from torch import Tensor

from bayesfly.models.heads import on_device
from bayesfly.models.heads.full import factoring

_HELD = 32  # rank-one terms that are kept apart, so that matrix products can subtract them
_FEW_ROWS = 16  # up to here, working around the held terms is cheaper than subtracting them


class HostCovariance:
    """The inverse of ``gram + penalty I``. It reads ``gram`` until `detach` or `invert` is called.

    Subtracting each later rank-one term at once would sweep the whole matrix for little arithmetic,
    and subtracting many together would make one step pause. So the latest terms are held in a ring,
    and each step subtracts all of them from one stripe of rows::

        covariance = matrix - pending @ terms

    ``pending`` is the transpose of ``terms``, with zeros where a row has had its term subtracted.
    """

    def __init__(self, gram: Tensor | None, cells: int, penalty: float) -> None:
        from bayesfly.kernels.heads import dense

        self._gram, self._cells, self._penalty = gram, cells, penalty
        self._is_shared, self._matrix = gram is not None, np.zeros((0, 0))
        self._terms, self._pending = dense.panels(cells, _HELD), np.zeros((cells, _HELD))
        self._next_term, self._has_pending = 0, False

    def detach(self) -> None:
        if self._is_shared and self._gram is not None:
            self._gram, self._is_shared = self._gram.clone(), False

    def can_solve_quickly(self, columns: int) -> bool:
        return self._gram is not None and factoring.refining_pays(self._cells, columns)

    def solve_quickly(self, sums: np.ndarray) -> np.ndarray | None:
        assert self._gram is not None
        return factoring.refined_solve(self._gram.numpy(), self._penalty, sums)

    def invert(self, sums: np.ndarray, mean: np.ndarray) -> float | None:
        """Write the inverse times ``sums`` to ``mean``. Returns its trace, or None if singular."""
        if self._gram is None:
            self._matrix = np.diag(np.full(self._cells, 1 / self._penalty))
            return self._cells / self._penalty
        self._matrix = factoring.precision(self._gram.numpy(), self._cells, self._penalty)
        self._gram = None
        return float(self._matrix.trace()) if factoring.invert(self._matrix, sums, mean) else None

    def gains(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        from bayesfly.kernels.heads import dense, products

        gains = products.times_matrix(cells, values, self._matrix)
        if self._has_pending:
            pending = products.times_matrix(cells, values, self._pending)
            dense.subtract_product(gains, pending, self._terms)
        return gains

    def spread(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        from bayesfly.kernels.heads import products

        if self._has_pending and len(cells) <= _FEW_ROWS:
            return along(self.gains(cells, values), cells, values)
        if self._has_pending:
            self._flush(slice(None))
            self._has_pending = False
        return products.quadratic_forms(self._matrix, cells, values)

    def subtract(self, term: np.ndarray) -> None:
        """``covariance -= term term^T``."""
        from bayesfly.kernels.heads import dense

        slot, stripe = self._next_term, -(-self._cells // (_HELD * dense.ROWS)) * dense.ROWS
        dense.fill_row(self._terms, slot, term)
        self._pending[:, slot] = term
        self._next_term, self._has_pending = (slot + 1) % _HELD, True
        self._flush(slice(slot * stripe, (slot + 1) * stripe))

    def _flush(self, rows: slice) -> None:
        from bayesfly.kernels.heads import dense

        dense.subtract_product(self._matrix[rows], self._pending[rows], self._terms)
        self._pending[rows] = 0


class DeviceCovariance:
    """The same on the device of ``gram``, which it reads at once."""

    def __init__(self, gram: Tensor, cells: int, penalty: float) -> None:
        self._matrix = on_device.precision(gram, cells, penalty)

    def detach(self) -> None:
        return

    def can_solve_quickly(self, columns: int) -> bool:
        return False

    def solve_quickly(self, sums: np.ndarray) -> np.ndarray | None:
        return None

    @torch.inference_mode(False)
    def invert(self, sums: np.ndarray, mean: np.ndarray) -> float | None:
        root, failed = torch.linalg.cholesky_ex(self._matrix)
        if failed:
            return None
        mean[:] = torch.cholesky_solve(root.new_tensor(sums), root).numpy(force=True)
        self._matrix = torch.cholesky_inverse(root)
        return float(self._matrix.trace())

    def gains(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        codes = on_device.dense(cells, values, len(self._matrix), self._matrix)
        return np.ascontiguousarray((codes @ self._matrix).numpy(force=True))

    def spread(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        codes = on_device.dense(cells, values, len(self._matrix), self._matrix)
        return (codes @ self._matrix).mul_(codes).sum(1).numpy(force=True)

    def subtract(self, term: np.ndarray) -> None:
        moved = self._matrix.new_tensor(term)
        self._matrix.addr_(moved, moved, alpha=-1)


def along(gains: np.ndarray, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The dot product of each dense row with its code."""
    return (gains[np.arange(len(cells))[:, None], cells] * values).sum(axis=1)
