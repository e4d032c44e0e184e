"""Check labels in each of their forms, and name the first that is wrong."""

import numpy as np

from bayesfly.common import inputs
from bayesfly.common.inputs import BadRowError
from bayesfly.common.numerics import IGNORED


def clean_class_numbers(block: np.ndarray, classes: int) -> np.ndarray:
    """One class number a row, as int64."""
    if block.dtype.kind in "iub":
        labels = block.astype(np.int64)
        unsigned = labels.view(np.uint64)  # in which negative labels are huge
        if (unsigned[0] if len(labels) == 1 else unsigned.max()) < classes:
            return labels
    for row, label in enumerate(block.tolist()):
        if not isinstance(label, int | float | np.number):
            fault = "is not a class number. bayesfly.FlyClassifier takes labels of any type"
        elif label != label:
            fault = "is missing (NaN)"
        elif label < 0:
            fault = "is negative"
        elif label >= classes:
            fault = f"is out of range for a model with {classes} classes, 0 to {classes - 1}"
        elif label != int(label):
            fault = "is fractional. For regression, pass likelihood='gaussian'"
        else:
            continue
        raise BadRowError(row, f"has the label {label!r}, which {fault}")
    return block.astype(np.int64)


def clean_positions(block: np.ndarray, classes: int) -> np.ndarray:
    """A class number or `IGNORED` at each position, as int64."""
    values = block if block.dtype.kind in "iub" else inputs.clean_numbers(block, float, "label")
    labels = values.astype(np.int64, order="C")
    valid = (labels == values) & ((labels == IGNORED) | ((labels >= 0) & (labels < classes)))
    _refuse(block, valid, f"is neither a class from 0 to {classes - 1} nor {IGNORED}, for none")
    return labels


def clean_probabilities(block: np.ndarray, dtype: type) -> np.ndarray:
    """Soft labels, with the classes last. What rounding has left of their sum is divided out."""
    y = inputs.clean_numbers(block, dtype, "probability")
    _refuse(y, y >= 0, "is no probability")
    sums = y.sum(-1, keepdims=True)
    if (wrong := np.abs(sums - 1) > 0.02).any():
        raise BadRowError(
            int(np.argwhere(wrong)[0, 0]),
            f"has class probabilities that sum to {sums[wrong][0]:.3g}, not 1. If several labels "
            "can hold at once, pass likelihood='bernoulli', and for regression 'gaussian'",
        )
    return y / sums


def clean_bits(block: np.ndarray, dtype: type) -> np.ndarray:
    """For each output a 0, a 1, a probability between them, or `IGNORED`."""
    y = inputs.clean_numbers(block, dtype, "target")
    _refuse(
        y, (y == IGNORED) | ((y >= 0) & (y <= 1)), f"is neither in [0, 1] nor {IGNORED}, for none"
    )
    return y


def closeness(probs: np.ndarray) -> np.ndarray:
    """Minus the margin between each row's two likeliest classes, averaged over its positions."""
    if probs.shape[-1] < 2:
        return np.zeros(len(probs))
    second, first = np.moveaxis(np.partition(probs, -2, axis=-1)[..., -2:], -1, 0)
    return (second - first).reshape(len(probs), -1).mean(1)


def _refuse(block: np.ndarray, valid: np.ndarray, fault: str) -> None:
    if not valid.all():
        row, *position = np.argwhere(~valid)[0].tolist()
        where = f" at {position}" if block[row].size > 1 else ""
        raise BadRowError(row, f"has the label {block[row, *position]}{where}, which {fault}")
