"""Scenarios in which every task scrambles the same data in its own way."""

import math
from functools import partial
from typing import Any

import numpy as np

from bayesfly.common import checks
from bayesfly.data.scenario import Scenario, Split, Task, as_dataset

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
    train, test = as_dataset(dataset)
    features, seed = math.prod(train[0].shape[1:]), checks.draw_seed(seed)
    count = sample_count(train, samples_per_task)
    built = []
    for index in range(checks.count("tasks", tasks)):
        transform = partial(_permute, features=features, key=(seed, index))
        training = partial(transformed_split, train, transform, (seed, index, 1), count, shuffle)
        testing = partial(transformed_split, test, transform, None, len(test[1]), False)
        built.append(Task(training, testing, name=f"permutation {index + 1}", transform=transform))
    return Scenario(built)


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
    train, test = as_dataset(dataset)
    classes, seed = np.union1d(train[1], test[1]), checks.draw_seed(seed)
    count = sample_count(train, samples_per_task)
    built = []
    for index in range(checks.count("tasks", tasks)):
        renamed = np.random.default_rng((seed, index)).permutation(classes)
        relabel = partial(_relabelled_split, classes, renamed)
        training = partial(relabel, train, (seed, index, 1), count, shuffle)
        testing = partial(relabel, test, None, len(test[1]), False)
        built.append(Task(training, testing, name=f"labelling {index + 1}"))
    return Scenario(built)


def sample_count(train: Split, wanted: int | None) -> int:
    count = len(train[1]) if wanted is None else checks.count("samples_per_task", wanted)
    if count > len(train[1]):
        raise ValueError(f"samples_per_task={count} exceeds the {len(train[1])} training samples")
    return count


def _rows(total: int, key: Any, count: int, shuffle: bool) -> np.ndarray:
    return np.random.default_rng(key).permutation(total)[:count] if shuffle else np.arange(count)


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


def transformed_split(split: Split, transform: Any, key: Any, count: int, shuffle: bool) -> Split:
    rows = _rows(len(split[1]), key, count, shuffle)
    return transform(split[0], rows), split[1][rows]


def _relabelled_split(
    classes: np.ndarray, renamed: np.ndarray, split: Split, key: Any, count: int, shuffle: bool
) -> Split:
    rows = _rows(len(split[1]), key, count, shuffle)
    return split[0][rows], renamed[np.searchsorted(classes, split[1][rows])]
