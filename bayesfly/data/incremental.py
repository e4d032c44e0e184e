"""Scenarios in which each task brings new classes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from bayesfly.common import checks
from bayesfly.data.scenario import Dataset, Scenario, Split, Task, as_dataset


def class_incremental(
    dataset: Any,
    tasks: int | None = None,
    seed: int | None = None,
    *,
    order: str | Sequence[Any] = "sorted",
    shuffle: bool = True,
    renumber: bool = False,
) -> Scenario:
    """Split a data set by class. By default labels are kept, so one head tells all apart.

    Args:
        dataset: A `Dataset`, or any pair of (x, y) splits.
        tasks: The number of tasks, among which classes are shared out evenly. By default, one each.
        seed: Fixes the order of the samples, and a random order of the classes.
        order: The order of the classes: ``"sorted"``, ``"random"`` or a list of them.
        shuffle: Whether to shuffle each task's training samples.
        renumber: Number each task's classes from 0, in their order, for a `MultiHead`.

    >>> scenario = class_incremental(odours(seed=0), tasks=5, seed=0)
    >>> scenario[1].name, len(scenario[1].train[1])
    ('classes 2, 3', 10000)
    """
    data, rng = as_dataset(dataset), np.random.default_rng(checks.draw_seed(seed))
    classes = _ordered(data, order, rng)
    members = [np.flatnonzero(data.train[1] == label) for label in classes]
    return _by_class(data, classes, members, tasks, rng if shuffle else None, renumber)


def imbalanced(
    dataset: Any,
    tasks: int | None = None,
    seed: int | None = None,
    *,
    ratio: float = 10,
    profile: str = "normal",
    order: str | Sequence[Any] = "sorted",
) -> Scenario:
    """A `class_incremental` scenario whose classes differ in size. Test sets stay whole.

    The k-th largest of C classes keeps n ratio^(-(k - 1) / (C - 1)) samples, where n is the size
    of the data set's smallest class.

    Args:
        dataset: A `Dataset`, or any pair of (x, y) splits.
        tasks: The number of tasks. By default, one a class.
        seed: Fixes the samples that are kept, and every random order.
        ratio: The size of the largest class over that of the smallest.
        profile: Along the stream, classes shrink (``"normal"``), grow (``"reverse"``) or vary at
            ``"random"``.
        order: The order of the classes: ``"sorted"``, ``"random"`` or a list of them.

    >>> [len(task.train[1]) for task in imbalanced(odours(classes=3, train=300), ratio=4)]
    [100, 50, 25]
    """
    data, rng = as_dataset(dataset), np.random.default_rng(checks.draw_seed(seed))
    classes = _ordered(data, order, rng)
    members = [rng.permutation(np.flatnonzero(data.train[1] == label)) for label in classes]
    shares = checks.real("ratio", ratio, low=1) ** -np.linspace(0, 1, len(classes))
    profile = checks.one_of("profile", str(profile).lower(), ("normal", "reverse", "random"))
    shares = {"normal": shares, "reverse": shares[::-1], "random": rng.permutation(shares)}[profile]
    sizes = np.maximum(np.rint(shares * min(map(len, members))), 1).astype(int)
    kept = [rows[:size] for rows, size in zip(members, sizes, strict=True)]
    return _by_class(data, classes, kept, tasks, rng)


def odours(
    seed: int | None = None,
    *,
    classes: int = 10,
    features: int = 50,
    noise: float = 0.5,
    train: int = 50_000,
    test: int = 10_000,
) -> Dataset:
    """The fly paper's synthetic odours: prototypes from U[0, 1], plus Gaussian noise.

    Args:
        seed: Fixes the prototypes and the noise.
        classes: The number of odours. They are equally frequent.
        features: The number of glomeruli.
        noise: The noise's standard deviation.
        train: Training samples.
        test: Test samples.
    """
    rng = np.random.default_rng(checks.draw_seed(seed))
    prototypes = rng.random((checks.count("classes", classes), checks.count("features", features)))

    def draw(name: str, size: int) -> Split:
        y = rng.permutation(np.arange(checks.count(name, size), dtype=np.int64) % classes)
        return rng.normal(prototypes[y], checks.real("noise", noise, low=0)).astype(np.float32), y

    return Dataset(draw("train", train), draw("test", test))


def _ordered(data: Dataset, order: str | Sequence[Any], rng: np.random.Generator) -> np.ndarray:
    classes = np.unique(data.train[1])
    if isinstance(order, str):
        at_random = checks.one_of("order", order, ("sorted", "random")) == "random"
        return rng.permutation(classes) if at_random else classes
    listed = np.asarray(order)
    if len(np.unique(listed)) < len(listed) or not np.isin(listed, classes).all():
        raise ValueError(f"order must list distinct classes out of {classes.tolist()}, got {order}")
    return listed


def _by_class(
    data: Dataset,
    classes: np.ndarray,
    members: list[np.ndarray],
    tasks: int | None,
    rng: np.random.Generator | None,
    renumber: bool = False,
) -> Scenario:
    count = len(classes) if tasks is None else checks.count("tasks", tasks)
    if count > len(classes):
        raise ValueError(f"{count} tasks cannot be made out of {len(classes)} classes")
    built = []
    for group in np.array_split(np.arange(len(classes)), count):
        rows = np.sort(np.concatenate([members[index] for index in group]))
        take = partial(_take, classes[group] if renumber else None)
        training = partial(take, data.train, rows if rng is None else rng.permutation(rows))
        tested = np.flatnonzero(np.isin(data.test[1], classes[group]))
        name = ("classes " if len(group) > 1 else "class ") + ", ".join(map(str, classes[group]))
        built.append(
            Task(training, partial(take, data.test, tested) if len(tested) else None, name=name)
        )
    return Scenario(built)


def _take(numbered: np.ndarray | None, split: Split, rows: np.ndarray) -> Split:
    x, y = split[0][rows], split[1][rows]
    return x, y if numbered is None else (y[:, None] == numbered).argmax(1)
