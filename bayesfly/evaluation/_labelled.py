"""Bring probabilities and labels of every likelihood to one form, for the metrics."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bayesfly.common.numerics import IGNORED
from bayesfly.evaluation._arrays import is_chunks, joined, whole


def probs_and_targets(probs: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """Predicted and true probabilities, both (decisions, classes).

    A decision is a row, a labelled pixel or token, or one yes or no of a multi-label row.
    """
    probs, labels = (list(v) if isinstance(v, Iterator) else v for v in (probs, labels))
    if is_chunks(probs, 2) and len({np.shape(chunk)[1:] for chunk in probs}) > 1:  # lengths vary
        parts = [probs_and_targets(*pair) for pair in zip(probs, labels, strict=True)]
        return np.concatenate([p for p, _ in parts]), np.concatenate([t for _, t in parts])
    p = whole(probs, is_chunks(probs, 2))
    y = whole(labels, is_chunks(labels, 1) and sum(map(len, labels)) == len(p))
    if len(p) != len(y):
        raise ValueError(f"probs and labels differ in length: {len(p)} and {len(y)}")
    y = joined(y, "labels", max(y.ndim, 1))
    p, y = _decisions(p, y)
    if not len(p):
        raise ValueError(f"there is no label: all are {IGNORED}")
    p = joined(p, "probs", 2)
    if p.min() < 0 or not np.allclose(p.sum(axis=1), 1, atol=1e-2):
        raise ValueError("each row of probs must be probabilities that sum to 1, not logits")
    if y.ndim == 2:
        if y.min() < 0:
            raise ValueError("labels that are shaped like probs must be 0, 1 or a probability")
        return p, y
    if (wrong := (y < 0) | (y >= p.shape[1]) | (y != np.floor(y))).any():
        raise ValueError(f"the label {y[wrong][0]:g} is not a class from 0 to {p.shape[1] - 1}")
    return p, (y[:, None] == np.arange(p.shape[1])).astype(np.float64)


def _decisions(p: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Probabilities (decisions, classes), with a class number or probabilities for each."""
    if p.size == y.size:
        if p.squeeze().shape != y.squeeze().shape:
            raise ValueError(f"probs {p.shape} and labels {y.shape} differ in shape")
        y = y.reshape(p.shape)
        if (
            p.ndim > 1
            and np.allclose(y.sum(-1), 1, atol=2e-2)
            and np.allclose(p.sum(-1), 1, atol=1e-3)
        ):
            return p.reshape(-1, p.shape[-1]), y.reshape(-1, p.shape[-1])
        yes, wanted = p[y != IGNORED], y[y != IGNORED]
        return np.column_stack([1 - yes, yes]), np.column_stack([1 - wanted, wanted])
    for axis in (-1, 1)[: p.ndim - 1]:
        moved = np.moveaxis(p, axis, -1)
        if moved[..., 0].squeeze().shape == y.squeeze().shape:
            y = y.reshape(moved.shape[:-1])
            if (
                p.ndim == 2 == p.shape[1]
                and (y != np.floor(y)).any()
                and 0 <= y.min() <= y.max() <= 1
            ):
                return p, np.column_stack([1 - y, y])  # the chance of the second class
            return moved[y != IGNORED], y[y != IGNORED]
    raise ValueError(f"probs {p.shape} need a label for each row or position, got {y.shape}")
