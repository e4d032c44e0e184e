"""Continual-learning metrics, as Zou, Zang and Ji define them.

Each takes the task accuracy matrix, whose entry [t, i] is the accuracy on task i after task t, and
returns one value for each t. The last is the figure usually quoted.
"""

from typing import Any

import numpy as np

from bayesfly.common import checks
from bayesfly.evaluation._arrays import joined


def average_accuracy(matrix: Any, last: int | None = None) -> np.ndarray:
    """The mean accuracy on the tasks seen so far, or on the ``last`` so many of them.

    >>> average_accuracy([[0.9, np.nan], [0.5, 1.0]])
    array([0.9 , 0.75])
    """
    a = square(matrix)
    span = len(a) if last is None else checks.count("last", last)
    return np.array([_tested(a[t, max(0, t + 1 - span) : t + 1]).mean() for t in range(len(a))])


def accumulated_accuracy(matrix: Any) -> np.ndarray:
    """The mean of the average accuracies up to each task.

    >>> accumulated_accuracy([[0.9, np.nan], [0.5, 1.0]])
    array([0.9  , 0.825])
    """
    averages = average_accuracy(matrix)
    return averages.cumsum() / np.arange(1, len(averages) + 1)


def backward_transfer(matrix: Any) -> np.ndarray:
    """The mean change on earlier tasks since each was learned. Forgetting makes it negative.

    It is NaN after the first task.

    >>> backward_transfer([[0.9, np.nan], [0.5, 1.0]])
    array([ nan, -0.4])
    """
    a = square(matrix)
    changes = [_tested(a[t, :t] - a.diagonal()[:t]).mean() for t in range(1, len(a))]
    return np.array([np.nan, *changes])


def forward_transfer(matrix: Any, from_scratch: Any) -> np.ndarray:
    """The mean gain on each new task over a fresh model that learned that task alone.

    ``from_scratch`` holds those models' accuracies. Lost plasticity makes the result negative. It
    is NaN after the first task.

    >>> forward_transfer([[0.9, np.nan], [0.5, 0.75]], from_scratch=[0.9, 1.0])
    array([  nan, -0.25])
    """
    a, alone = square(matrix), joined(from_scratch, "from_scratch")
    if len(alone) != len(a):
        raise ValueError(f"from_scratch has {len(alone)} accuracies for {len(a)} tasks")
    gains = _tested(a.diagonal() - alone)[1:]
    return np.array([np.nan, *(gains.cumsum() / np.arange(1, len(a)))])


def memory_rigidity(matrix: Any) -> np.ndarray:
    """The MESU paper's resilience to rigidity, 1 / |A_0 - A_t|, for each task's own accuracy A_t.

    Higher is better: the model still learns a task as well as it learned the first, for which the
    value is infinite.

    >>> memory_rigidity([[1.0, np.nan], [0.5, 0.75]])
    array([inf,  4.])
    """
    own = _tested(square(matrix).diagonal())
    with np.errstate(divide="ignore"):
        return 1 / np.abs(own[0] - own)


def square(matrix: Any) -> np.ndarray:
    matrix = getattr(matrix, "accuracy_matrix", matrix)
    if matrix is None:
        raise ValueError("there is no accuracy matrix: only a data.Scenario gives one")
    a = checks.as_array(matrix).astype(np.float64)
    if a.ndim != 2 or a.shape[0] != a.shape[1] or not a.size:
        raise ValueError(f"the accuracy matrix must be square, got the shape {a.shape}")
    return a


def _tested(entries: np.ndarray) -> np.ndarray:
    if np.isnan(entries).any():
        raise ValueError("this metric needs tasks that were not tested: fit with evaluate='all'")
    return entries
