"""The full head's posterior in solved form, kept current by rank-one updates."""

import numpy as np
import torch

_HELD = 64  # rank-one terms that are kept apart, then subtracted in one matrix product


class Solution:
    """Mean and covariance of ridge regression, in units of the noise variance.

    Args:
        precision: The prior plus the sum of z z^T. Only its lower triangle is read.
        sums: The sum of z y^T, (cells, classes).
        total: The sum of y^T y.
    """

    def __init__(self, precision: np.ndarray, sums: np.ndarray, total: float) -> None:
        from scipy.linalg import lapack

        # Transposed, it is the upper triangle of a Fortran array, which LAPACK inverts in place.
        factor, failed = lapack.dpotrf(precision.T, overwrite_a=True, clean=False)
        if failed:
            raise ValueError("the full head's precision is singular: build it with a larger prior")
        self.mean = np.ascontiguousarray(lapack.dpotrs(factor, sums)[0])
        self._covariance = lapack.dpotri(factor, overwrite_c=True)[0].T
        self._symmetric = False
        self._terms = np.zeros((len(sums), _HELD))
        self._held = 0
        # Equal to the summed squared errors of predicting each sample before learning it, each
        # over its predictive variance.
        self.residual = total - float(np.vdot(sums, self.mean))

    def spread(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        """z^T covariance z for each code."""
        from bayesfly.models.heads import kernels

        spread = kernels.quadratic_forms(self._covariance, cells, values)
        if self._held:
            spread -= (kernels.combine_rows(self._terms, cells, values) ** 2).sum(axis=1)
        return spread

    def add(self, cells: np.ndarray, values: np.ndarray, label: int, weight: float) -> None:
        """Take in one code, (1, k), by the Sherman-Morrison formula."""
        from bayesfly.models.heads import kernels

        if not self._symmetric:
            kernels.mirror(self._covariance)
            self._symmetric = True
        terms = torch.from_numpy(self._terms)
        if self._held == _HELD:
            torch.from_numpy(self._covariance).addmm_(terms, terms.T, alpha=-1)
            self._terms[:], self._held = 0, 0
        gain = kernels.combine_rows(self._covariance, cells, values)[0]
        overlap = torch.from_numpy(kernels.combine_rows(self._terms, cells, values)[0])
        gain -= (terms @ overlap).numpy()
        variance = 1 / weight + float(gain[cells[0]] @ values[0])
        error = -kernels.combine_rows(self.mean, cells, values)[0]
        error[label] += 1
        torch.from_numpy(self.mean).addr_(
            torch.from_numpy(gain), torch.from_numpy(error / variance)
        )
        self.residual += float(error @ error) / variance
        self._terms[:, self._held] = gain / np.sqrt(variance)
        self._held += 1
