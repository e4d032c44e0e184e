"""Blur the boundaries between a scenario's tasks."""

from functools import partial

import numpy as np

from bayesfly.common import checks
from bayesfly.data.scenario import Scenario, Split, Task


def blurry(scenario: Scenario, overlap: float = 0.5, seed: int | None = None) -> Scenario:
    """The same samples, in a stream on which each task fades into the next.

    Every sample moves in time by a random amount, of at most ``overlap`` / 2 tasks either way.
    Around a boundary the next task's share then rises evenly from nothing to all. Each sample still
    comes once, and names and test sets stay as they are.

    Args:
        scenario: Its training streams have to be arrays ``(X, y)``.
        overlap: The length of each transition, in tasks: from 0 for a sharp one, up to 1.
        seed: Fixes the moves.

    >>> from bayesfly.data import class_incremental, odours
    >>> x, y = blurry(class_incremental(odours(classes=3), seed=0), seed=0)[1].train
    >>> np.unique(y).tolist(), np.unique(y[-1000:]).tolist()
    ([0, 1, 2], [1, 2])
    """
    if not isinstance(scenario, Scenario):
        raise TypeError(f"blurry needs a Scenario, got {type(scenario).__name__}")
    overlap, seed = checks.real("overlap", overlap, 0, 1), checks.draw_seed(seed)
    return Scenario(
        Task(
            partial(_blurred, scenario, index, overlap, seed),
            partial(getattr, task, "test"),
            name=task.name,
            head=task.head,
            transform=task.transform,
        )
        for index, task in enumerate(scenario)
    )


def _blurred(scenario: Scenario, index: int, overlap: float, seed: int) -> Split:
    """The samples of this task and its neighbours whose new times fall within it."""
    last, parts = len(scenario) - 1, []
    for source in range(max(index - 1, 0), min(index + 1, last) + 1):
        stream = scenario[source].train
        if not isinstance(stream, tuple) or len(stream) != 2:
            raise TypeError(f"blurry needs arrays (X, y), and task {source + 1} has other data")
        x, y = map(checks.as_array, stream)
        moves = np.random.default_rng((seed, source)).uniform(-0.5, 0.5, len(y))
        times = source + (np.arange(len(y)) + 0.5) / len(y) + overlap * moves
        here = np.floor(times).clip(0, last) == index
        parts.append((x[here], y[here], times[here]))
    x, y, times = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(times, kind="stable")
    return x[order], y[order]
