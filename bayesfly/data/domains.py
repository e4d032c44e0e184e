"""Scenarios in which every task is the same data set, changed in its own way."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bayesfly.common import checks
from bayesfly.data.scenario import Dataset, Scenario, Split, Task


def _unchanged(values: Any, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    return checks.as_array(values)[rows]


class Domain(NamedTuple):
    """A task's change. Each function takes an array and the rows wanted of it."""

    name: str
    inputs: Callable[..., np.ndarray] = _unchanged
    labels: Callable[..., np.ndarray] = _unchanged


def domain_incremental(
    data: Dataset, domains: Iterable[Domain], seed: int, samples_per_task: int | None, shuffle: bool
) -> Scenario:
    """A task for each domain, whose arrays are built when they are asked for."""
    total = len(data.train[1])
    count = total if samples_per_task is None else samples_per_task
    if samples_per_task is not None and checks.count("samples_per_task", count) > total:
        raise ValueError(f"samples_per_task={count} exceeds the {total} training samples")
    return Scenario(
        Task(
            partial(_changed, data.train, domain, count, (seed, index, 1) if shuffle else None),
            partial(_changed, data.test, domain),
            name=domain.name,
            transform=domain.inputs,
        )
        for index, domain in enumerate(domains)
    )


def _changed(split: Split, domain: Domain, count: int | None = None, key: Any = None) -> Split:
    """The first ``count`` samples, after a shuffle if there is a ``key`` to seed it."""
    x, y = split
    rows = np.arange(len(y)) if key is None else np.random.default_rng(key).permutation(len(y))
    return domain.inputs(x, rows[:count]), domain.labels(y, rows[:count])
