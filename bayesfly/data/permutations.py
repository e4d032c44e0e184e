"""Scenarios in which every task scrambles the same data in its own way."""

import math
from functools import partial
from typing import Any

import numpy as np

from bayesfly.common import checks
from bayesfly.data.domains import Domain, domain_incremental
from bayesfly.data.scenario import Scenario, as_dataset

_ROWS_AT_ONCE = 128


def permuted(
    dataset: Any,
    tasks: int = 10,
    seed: int | None = None,
    *,
    samples_per_task: int | None = None,
    shuffle: bool = True,
) -> Scenario:
    """Each task, the first included, rearranges the input features by its own permutation.

    A task's arrays are built when it is reached, so memory does not grow with ``tasks``, and the
    first tasks of a longer scenario are those of a shorter one. ``scenario[i].transform(x)``
    applies task i's permutation to other inputs.

    Args:
        dataset: A `Dataset`, or any pair of (x, y) splits.
        tasks: The number of tasks.
        seed: Fixes the permutations and the order of the samples.
        samples_per_task: Train each task on only so many samples.
        shuffle: Whether each task has its own order of the samples.

    >>> from bayesfly.data import load
    >>> x, y = permuted(load("mnist", sample=True), tasks=200, seed=0)[199].train
    >>> x.shape
    (4000, 1, 28, 28)
    """
    data, seed = as_dataset(dataset), checks.draw_seed(seed)
    permute = partial(_permute, features=math.prod(data.train[0].shape[1:]))
    domains = [
        Domain(f"permutation {index + 1}", inputs=partial(permute, key=(seed, index)))
        for index in range(checks.count("tasks", tasks))
    ]
    return domain_incremental(data, domains, seed, samples_per_task, shuffle)


def label_permuted(
    dataset: Any,
    tasks: int = 10,
    seed: int | None = None,
    *,
    samples_per_task: int | None = None,
    shuffle: bool = True,
) -> Scenario:
    """Each task gives the same inputs its own rearrangement of the labels.

    The arguments are those of `permuted`.
    """
    data, seed = as_dataset(dataset), checks.draw_seed(seed)
    relabel = partial(_relabel, classes=np.union1d(data.train[1], data.test[1]))
    domains = [
        Domain(f"labelling {index + 1}", labels=partial(relabel, key=(seed, index)))
        for index in range(checks.count("tasks", tasks))
    ]
    return domain_incremental(data, domains, seed, samples_per_task, shuffle)


def _permute(x: Any, rows: np.ndarray | None = None, *, features: int, key: Any) -> np.ndarray:
    x = checks.as_array(x)
    if math.prod(x.shape[1:]) != features:
        raise ValueError(f"expected rows of {features} features, got the shape {x.shape}")
    order = np.random.default_rng(key).permutation(features)
    rows = np.arange(len(x)) if rows is None else rows
    out = np.empty((len(rows), features), x.dtype)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        x[rows[part]].reshape(-1, features).take(order, axis=1, out=out[part], mode="wrap")
    return out.reshape(len(rows), *x.shape[1:])


def _relabel(y: np.ndarray, rows: np.ndarray, *, classes: np.ndarray, key: Any) -> np.ndarray:
    return np.random.default_rng(key).permutation(classes)[np.searchsorted(classes, y[rows])]
