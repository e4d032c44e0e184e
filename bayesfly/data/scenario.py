"""Data sets, tasks, and the scenarios that string tasks together."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from bayesfly.common import checks

Split = tuple[np.ndarray, np.ndarray]


class Dataset(NamedTuple):
    """Two splits, each a tuple (x, y) of arrays."""

    train: Split
    """The split to learn from."""
    test: Split
    """The split to score on."""

    def __repr__(self) -> str:
        return f"Dataset(train: {np.shape(self.train[0])}, test: {np.shape(self.test[0])})"


def as_dataset(dataset: Any) -> Dataset:
    """Arrays and flat labels from anything with ``.train`` and ``.test``, or from such a pair."""
    splits = (dataset.train, dataset.test) if hasattr(dataset, "train") else dataset
    if not _is_pair(splits) or not all(map(_is_pair, splits)):
        raise TypeError("expected a data set: Dataset(train=(x, y), test=(x, y))")
    found = []
    for name, (x, y) in zip(Dataset._fields, splits, strict=True):
        x, y = checks.as_array(x), checks.as_array(y)
        if len(x) != len(y):
            raise ValueError(f"the {name} split's x and y differ in length: {len(x)} and {len(y)}")
        found.append((x, y[:, 0] if y.shape[1:] == (1,) else y))
    train, test = (getattr(split[0], "columns", None) for split in splits)
    if train is not None and test is not None and list(train) != list(test):
        raise ValueError(f"the splits' columns differ: {list(train)} and {list(test)}")
    if found[0][0].shape[1:] != found[1][0].shape[1:]:
        shapes = " and ".join(str(x.shape[1:]) for x, _ in found)
        raise ValueError(f"training and test samples differ in shape: {shapes}")
    return Dataset(*found)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


class Task:
    """One stage of a scenario.

    Args:
        train: A stream in any form, or a function that returns one when it is needed.
        test: The test set in the same forms, or None.
        name: What results call the task.
        head: Its head in a `MultiHead`. By default, its position in the first scenario that
            holds it, which slices therefore keep.
        transform: The function that takes other inputs into this task's domain, for reference.
            It is not applied to ``train`` or ``test``.
    """

    def __init__(
        self,
        train: Any,
        test: Any = None,
        *,
        name: str | None = None,
        head: int | str | None = None,
        transform: Callable[[Any], np.ndarray] = checks.as_array,
    ) -> None:
        self._train, self._test = train, test
        self.name = None if name is None else str(name)
        self.head = head
        self.transform = transform

    @property
    def train(self) -> Any:
        """The training stream. A lazy task builds it at each access, and keeps nothing."""
        return self._train() if callable(self._train) else self._train

    @property
    def test(self) -> Any:
        """The test set, or None."""
        return self._test() if callable(self._test) else self._test

    def __repr__(self) -> str:
        return f"Task({self.name!r})"


class Scenario(Sequence[Task]):
    """Tasks in order. As a stream, it marks their boundaries and has their test sets scored.

    Args:
        tasks: Each a `Task`, a `Dataset`, a pair ``(train, test)``, or just arrays ``(X, y)``.

    >>> x, y = np.zeros((6, 2)), np.zeros(6)
    >>> scenario = Scenario([Task((x, y), (x, y), name="summer"), ((x, y), (x, y))])
    >>> len(scenario), scenario[0].name
    (2, 'summer')
    """

    def __init__(self, tasks: Iterable[Any]) -> None:
        self._tasks = [_with_head(_as_task(task), place) for place, task in enumerate(tasks)]
        if not self._tasks:
            raise ValueError("the scenario is empty: it needs at least one task")

    def __len__(self) -> int:
        return len(self._tasks)

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> "Scenario": ...
    def __getitem__(self, index: int | slice) -> "Task | Scenario":
        return Scenario(self._tasks[index]) if isinstance(index, slice) else self._tasks[index]

    def __repr__(self) -> str:
        return f"Scenario({len(self)} tasks)"


def _with_head(task: Task, head: int) -> Task:
    if task.head is None:
        task = copy.copy(task)
        task.head = head
    return task


def _as_task(task: Any) -> Task:
    if isinstance(task, Task):
        return task
    if not isinstance(task, tuple) or len(task) != 2:
        return Task(task)
    second = task[1]
    targets = hasattr(second, "shape") or (isinstance(second, list) and np.isscalar(second[0]))
    return Task(task) if targets else Task(*task)
