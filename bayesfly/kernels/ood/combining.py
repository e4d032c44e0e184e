"""The sketch's kernel that makes rows from its clusters."""

import numpy as np

from bayesfly.kernels.compiler.jit import kernel


@kernel
def combine(
    vectors: np.ndarray, clusters: np.ndarray, lengths: np.ndarray, out: np.ndarray
) -> None:
    """Each row of ``out`` becomes its cluster's mean, plus these lengths of its directions."""
    for row in range(len(out)):
        c = clusters[row]
        for j in range(out.shape[1]):
            out[row, j] = vectors[c, 0, j]
        for i in range(lengths.shape[1]):
            length = lengths[row, i]
            for j in range(out.shape[1]):
                out[row, j] += length * vectors[c, 1 + i, j]
