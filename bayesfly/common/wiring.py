"""Draw the synapses of a fly expansion."""

import math

import numpy as np


def mixed_wiring(
    rng: np.random.Generator, inputs: int, cells: int, degree: int
) -> tuple[np.ndarray, np.ndarray]:
    """Indices and strengths (cells, degree). A cell's unused synapses come last, and are 0."""
    indices = uniform_wiring(rng, inputs, cells, degree)
    strengths = rng.standard_normal((cells, degree))
    unused = rng.permuted(np.arange(degree) > rng.integers(degree, size=(cells, 1)), axis=1)
    strengths[unused] = 0
    strengths /= np.linalg.norm(strengths, axis=1, keepdims=True)
    order = np.argsort(unused, axis=1, kind="stable")
    strengths = np.take_along_axis(strengths, order, 1).astype(np.float32)
    return np.take_along_axis(indices, order, 1), strengths


def uniform_wiring(rng: np.random.Generator, inputs: int, cells: int, degree: int) -> np.ndarray:
    """A uniform subset of the inputs for each cell, by Floyd's algorithm on all cells at once."""
    chosen = np.empty((degree, cells), dtype=np.int32)  # torch cannot broadcast int16
    for j, top in enumerate(range(inputs - degree, inputs)):
        pick = rng.integers(top + 1, size=cells).astype(chosen.dtype)
        chosen[j] = np.where((chosen[:j] == pick).any(axis=0), top, pick)
    return np.ascontiguousarray(np.sort(chosen.T, axis=1))


def wire_new_input(
    rng: np.random.Generator,
    indices: np.ndarray,
    strengths: np.ndarray,
    position: int,
    weights: str,
    cells_each: int | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Give one more input synapses onto the cells that have fewest, widening the arrays if need be.

    It is wired as the others were, or else with the weight 1 onto ``cells_each`` cells.
    """
    used = (strengths != 0).sum(axis=1)
    usual = 2.5 if weights == "mixed" else min(indices.shape[1], 6)
    count = cells_each or math.ceil(len(used) * min(usual / (position + 1), 0.5))
    keys, count = used + rng.random(len(used)), min(count, len(used))
    cells = np.sort(np.argpartition(keys, count - 1)[:count])
    if used[cells].max() == indices.shape[1]:
        indices, strengths = (np.pad(array, ((0, 0), (0, 1))) for array in (indices, strengths))
    drawn = rng.standard_normal(count) / math.sqrt(usual if weights == "mixed" else 1)
    drawn = np.sign(drawn) if weights == "signed" else drawn
    indices[cells, used[cells]] = position
    strengths[cells, used[cells]] = 1 if cells_each else drawn
    return indices, strengths
