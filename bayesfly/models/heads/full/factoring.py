"""The full head's dense linear algebra.

Matrices are symmetric, in C order, and only their lower triangle is read. Transposed, that is the
upper triangle of a Fortran array, on which LAPACK works in place.
"""

import numpy as np
import scipy

SINGULAR = "the full head's precision is singular: build it with a larger prior"

# Below this many cells a solve is quick anyway. Above the other, a second matrix is too dear.
_REFINED_CELLS = range(1500, 16_000)
_REFINEMENTS = 6
_TOLERANCE = 1e-7  # scores are rounded to float32 before they are compared
_STRIPE = 256


def precision(gram: np.ndarray, cells: int, penalty: float) -> np.ndarray:
    """``gram + penalty I``, from a lower triangle that is packed by rows."""
    matrix = scipy.linalg.lapack.dtpttr(cells, gram, uplo="U")[0].T
    matrix.ravel()[:: cells + 1] += penalty
    return matrix


def factor(matrix: np.ndarray) -> bool:
    """Replace ``matrix`` by L, with L L^T = matrix. False if it is not positive definite."""
    routine = scipy.linalg.lapack.get_lapack_funcs("potrf", (matrix,))
    return not routine(matrix.T, overwrite_a=True, clean=False)[1]


def invert(matrix: np.ndarray, sums: np.ndarray, mean: np.ndarray) -> bool:
    """Replace ``matrix`` by its whole inverse, and write the inverse times ``sums`` to ``mean``."""
    from bayesfly.kernels.heads import products

    if not factor(matrix):
        return False
    mean[:] = solve(matrix, sums)
    scipy.linalg.lapack.dpotri(matrix.T, overwrite_c=True)
    products.mirror(matrix)
    return True


def correlate(root: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """L^-T noise. For standard normal columns, their covariance becomes the inverse of L L^T."""
    return scipy.linalg.lapack.dtrtrs(root.T, noise)[0]


def solve(root: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The inverse of L L^T, times ``columns``."""
    return scipy.linalg.lapack.dpotrs(root.T, columns)[0]


def refined_solve(matrix: np.ndarray, sums: np.ndarray) -> np.ndarray | None:
    """Solve by a float32 factor, and refine the answer with residuals in float64.

    That takes a quarter of the time of `invert`. It gives None where it would not pay, or where the
    matrix is too near to singular for float32.
    """
    cells, columns = sums.shape
    if cells not in _REFINED_CELLS or columns > cells / 20:
        return None
    scale = 1 / matrix.diagonal().max()  # stored weights can lie beyond float32's range
    rough = np.zeros(matrix.shape, np.float32)
    for top in range(0, cells, _STRIPE):
        lower = slice(top, top + _STRIPE), slice(top + _STRIPE)
        np.multiply(matrix[lower], scale, out=rough[lower], casting="same_kind")
    if not factor(rough):
        return None
    mean, residual, before = np.zeros(sums.shape, order="F"), sums, None
    for _ in range(_REFINEMENTS):
        correction = scipy.linalg.lapack.spotrs(rough.T, (scale * residual).astype(np.float32))[0]
        mean += correction
        # Corrections shrink in a steady ratio, which foretells the error that remains.
        size = float(np.abs(correction).max())
        if before is not None and size * size <= _TOLERANCE * before * np.abs(mean).max():
            return np.ascontiguousarray(mean)
        residual, before = sums - scipy.linalg.blas.dsymm(1.0, matrix.T, mean), size
    return None
