"""The full head's dense linear algebra on the host.

Matrices are symmetric, in C order, and only their lower triangle is read. Transposed, that is the
upper triangle of a Fortran array, as LAPACK takes it. Factoring and inverting go block by block,
and leave nearly all their work to `dense.subtract_product`. That uses the CPU's widest vectors and
torch's threads, where SciPy's library may use neither.
"""

import numpy as np
import scipy

SINGULAR = "the full head's precision is singular: build it with a larger prior"

_LEAST_REFINED = 1500  # cells, below which a solve is quick anyway
_REFINEMENTS = 6
_TOLERANCE = 1e-7  # scores are rounded to float32 before they are compared
_BLOCK = 192


def precision(
    gram: np.ndarray, cells: int, penalty: float, scale: float = 1.0, dtype: type = np.float64
) -> np.ndarray:
    """``scale (gram + penalty I)``, from a lower triangle that is packed by rows."""
    from bayesfly.kernels.heads import products

    matrix: np.ndarray = np.zeros((cells, cells), dtype)
    products.unpack(gram, penalty, scale, matrix)
    return matrix


def factor(matrix: np.ndarray) -> bool:
    """Replace ``matrix`` by L, with L L^T = matrix. False if it is not positive definite."""
    from bayesfly.kernels.heads import dense

    for top in range(0, len(matrix), _BLOCK):
        block, below = slice(top, top + _BLOCK), slice(top + _BLOCK, None)
        if (roots := _root_and_inverse(matrix[block, block])) is None:
            return False
        matrix[block, block] = roots[0]
        panel = matrix[below, block] = _times(matrix[below, block], roots[1].T)
        dense.subtract_product(matrix, panel, dense.transposed(panel), below.start, lower=True)
    return True


def invert(matrix: np.ndarray, sums: np.ndarray, mean: np.ndarray) -> bool:
    """Replace ``matrix`` by its whole inverse, and write the inverse times ``sums`` to ``mean``.

    This is the sweep operator. For a block D = L L^T with the columns P, and T = P L^-T, it sets
    the matrix to ``matrix - T T^T``, those columns to P D^-1, and the block to -D^-1.
    """
    from bayesfly.kernels.heads import dense, products

    mean[:] = sums
    for top in range(0, len(matrix), _BLOCK):
        block, below = slice(top, top + _BLOCK), slice(top + _BLOCK, None)
        if (roots := _root_and_inverse(matrix[block, block])) is None:
            return False
        inverse = roots[1]
        panel = _times(
            np.vstack([matrix[block, :top].T, 0 * inverse, matrix[below, block]]), inverse.T
        )
        dense.subtract_product(matrix, panel, dense.transposed(panel), lower=True)
        swept, own = _times(panel, inverse), _times(inverse, mean[block])
        matrix[block, :top], matrix[below, block] = swept[:top].T, swept[below]
        matrix[block, block] = _times(inverse.T, -inverse)
        dense.subtract_product(mean, panel, dense.transposed(own.T))
        mean[block] = _times(inverse.T, own)
    products.mirror_negated(matrix)
    return True


def _root_and_inverse(block: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    potrf, trtri = scipy.linalg.lapack.get_lapack_funcs(("potrf", "trtri"), (block,))
    upper, failed = potrf(block.T)
    return None if failed else (upper.T, trtri(upper)[0].T)


def _times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    from bayesfly.kernels.heads import dense

    out = np.zeros((len(left), right.shape[1]), left.dtype)
    dense.subtract_product(out, np.ascontiguousarray(left), dense.transposed(-right.T))
    return out


def correlate(root: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """L^-T noise. For standard normal columns, their covariance becomes the inverse of L L^T."""
    return scipy.linalg.lapack.dtrtrs(root.T, noise)[0]


def solve(root: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The inverse of L L^T, times ``columns``."""
    return scipy.linalg.lapack.dpotrs(root.T, columns)[0]


def refining_pays(cells: int, columns: int) -> bool:
    return cells >= _LEAST_REFINED and columns <= cells / 20


def refined_solve(gram: np.ndarray, penalty: float, sums: np.ndarray) -> np.ndarray | None:
    """Solve by a float32 factor, and refine the answer with residuals in float64.

    That takes a fifth of the time of `invert`. It gives None if float32 finds the matrix singular.
    """
    from bayesfly.kernels.heads import products

    ends = np.arange(1, len(sums) + 1).cumsum()
    scale = 1 / (gram[ends - 1].max() + penalty)  # stored weights can lie beyond float32's range
    rough = precision(gram, len(sums), penalty, scale, np.float32)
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
        product = np.zeros(mean.T.shape)
        products.times_packed(gram, np.ascontiguousarray(mean.T), product)
        residual, before = sums - penalty * mean - product.T, size
    return None
