"""Scores of predicted probabilities against labels.

Probabilities (n, classes) take class numbers or soft labels. With further axes, each position whose
label is not -100 counts as a row. Multi-label probabilities take labels of their own shape, and
each yes or no counts as a row with two classes.
"""

from typing import Any

import numpy as np

from bayesfly.common import checks
from bayesfly.evaluation._labelled import probs_and_targets


def accuracy(probs: Any, labels: Any) -> float:
    """The fraction of rows whose most probable class is right.

    >>> accuracy([[0.9, 0.1], [0.6, 0.4]], [0, 1])
    0.5
    """
    p, y = probs_and_targets(probs, labels)
    return float(np.mean(p.argmax(axis=1) == y.argmax(axis=1)))


def nll(probs: Any, labels: Any) -> float:
    """The mean negative log-likelihood in nats. A probability of zero counts as 1e-300.

    >>> round(nll([[0.5, 0.5]], [1]), 3)
    0.693
    """
    p, y = probs_and_targets(probs, labels)
    return float(-(y * np.log(np.maximum(p, 1e-300))).sum(axis=1).mean())


def brier_score(probs: Any, labels: Any) -> float:
    """The mean squared distance from the one-hot label, summed over classes: from 0 to 2.

    >>> brier_score([[0.5, 0.5]], [1])
    0.5
    """
    p, y = probs_and_targets(probs, labels)
    return float(((p - y) ** 2).sum(axis=1).mean())


def expected_calibration_error(probs: Any, labels: Any, bins: int = 15) -> float:
    """The mean gap between confidence and accuracy, over equally wide bins of confidence.

    >>> expected_calibration_error([[0.75, 0.25]] * 4, [0, 0, 0, 1])
    0.0
    """
    counts, confidence, hits = reliability(probs, labels, bins)
    return float(np.abs(confidence - hits).sum() / counts.sum())


def reliability(probs: Any, labels: Any, bins: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each bin of confidence: its rows, their summed confidence and their hits."""
    p, y = probs_and_targets(probs, labels)
    confidence = p.max(axis=1)
    place = (np.ceil(confidence * checks.count("bins", bins)) - 1).clip(0, bins - 1).astype(int)
    return (
        np.bincount(place, minlength=bins),
        np.bincount(place, confidence, bins),
        np.bincount(place, y[np.arange(len(y)), p.argmax(axis=1)], bins),
    )
