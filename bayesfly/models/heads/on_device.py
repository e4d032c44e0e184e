"""The conjugate heads' large sums in torch, for devices on which the kernels cannot run.

Codes come as arrays. Whatever has only an entry for each row and class goes back as one.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_STRIPE = 1024  # rows of a triangle that are worked on at once


def holds(sums: Tensor) -> bool:
    """Whether these sums are for this module, and not for the kernels."""
    return not sums.is_cpu


def dense(cells: np.ndarray, values: np.ndarray, width: int, like: Tensor) -> Tensor:
    places = like.new_tensor(cells, dtype=torch.int64)
    return like.new_zeros(len(cells), width).scatter_(1, places, like.new_tensor(values))


def add_outer_products(
    gram: Tensor, width: int, cells: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> None:
    """Add each weighted z z^T to a lower triangle that is packed by rows."""
    for first in range(0, len(cells), 2 * _STRIPE):
        part = slice(first, first + 2 * _STRIPE)
        codes = dense(cells[part], values[part], width, gram)
        weighted = codes * gram.new_tensor(weights[part, None])
        for rows, packed, lower in _stripes(gram, width):
            packed += (codes[:, rows].T @ weighted[:, : rows.stop])[lower]


@torch.inference_mode(False)
def precision(gram: Tensor, width: int, penalty: float) -> Tensor:
    """The lower triangle of ``gram + penalty I``."""
    matrix = gram.new_zeros(width, width)
    for rows, packed, lower in _stripes(gram, width):
        matrix[rows, : rows.stop][lower] = packed
    matrix.diagonal().add_(penalty)
    return matrix


def _stripes(gram: Tensor, width: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some rows, their entries in ``gram``, and where those lie up to the last row's diagonal."""
    for top in range(0, width, _STRIPE):
        stop = min(top + _STRIPE, width)
        lower = gram.new_ones(stop - top, stop, dtype=torch.bool).tril_(top)
        yield slice(top, stop), gram[top * (top + 1) // 2 : stop * (stop + 1) // 2], lower


def votes(
    counts: Tensor, scales: np.ndarray, prior: float, cells: np.ndarray, values: np.ndarray
) -> list[np.ndarray]:
    """As `voting.votes`."""
    parts, size = [], rows_at_once(cells.shape[1], counts.shape[1])
    for first in range(0, max(len(cells), 1), size):
        rows = slice(first, first + size)
        active = counts[counts.new_tensor(cells[rows], dtype=torch.int64)]
        parts.append(_votes(active * counts.new_tensor(scales), prior, values[rows]))
    return [torch.cat(found).numpy(force=True) for found in zip(*parts, strict=True)]


def vote_and_count(
    counts: Tensor,
    scales: np.ndarray,
    prior: float,
    cells: np.ndarray,
    values: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Count rows. Returns the mean vote that each had before its step, given each step's scales.

    The rows are sorted by cell and step. A running sum then gives what the earlier steps add.
    """
    (rows, active), steps = cells.shape, len(scales)
    flat, labels = (counts.new_tensor(a, dtype=torch.int64) for a in (cells.ravel(), y))
    added = counts.new_zeros(rows * active, counts.shape[1])
    amounts = counts.new_tensor(values * weights[:, None]).reshape(-1, 1)
    added.scatter_(1, labels.repeat_interleave(active)[:, None], amounts)
    step = torch.arange(rows * active, device=counts.device) // (rows // steps * active)
    keys, order = (flat * steps + step).sort()
    running = torch.nn.functional.pad(added[order].cumsum(0), (0, 0, 1, 0))
    until, since = (running[torch.searchsorted(keys, flat * steps + at)] for at in (step, 0))
    before = (counts[flat] + (until - since).clamp_min_(0)) * counts.new_tensor(scales)[step]
    counts.index_add_(0, flat, added)
    return _votes(before.reshape(rows, active, -1), prior, values)[0].numpy(force=True)


def rows_at_once(active: int, classes: int) -> int:
    return max(2**22 // (active * classes), 1)


def _votes(counts: Tensor, prior: float, values: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """From the active cells' counts, (rows, active, classes)."""
    activities = counts.new_tensor(values)[..., None]
    total = activities.sum(1, keepdim=True)
    shares = torch.where(total > 0, activities / total, 1 / values.shape[1])
    strengths = (counts + prior).sum(2, keepdim=True)
    chances = (counts + prior) / strengths
    variances = shares**2 / (strengths + 1) * chances * (1 - chances)
    return (shares * chances).sum(1), variances.sum(1), (shares / (strengths + 1)).sum((1, 2))
