"""Read every form of stream as a sequence of batches, pulling nothing ahead of time."""

from collections.abc import Callable, Iterator, Mapping, Sized
from operator import itemgetter
from typing import Any

import numpy as np
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, IterableDataset

from bayesfly.common import checks
from bayesfly.common.batch import BadInputError, Batch, Bundle, TaskKey
from bayesfly.data.scenario import Dataset, Scenario, Task
from bayesfly.models.multihead import MultiHead

# Makes one row a sample of a raw x and y, given whether that is a batch, and their own task.
Pairing = Callable[[Any, Any, bool | None, TaskKey], Batch]


def is_arrays(stream: Any) -> bool:
    """A tuple of two is (X, y), unless it is itself two (x, y) pairs."""
    if not isinstance(stream, tuple) or len(stream) != 2:
        return False
    pairs = all(isinstance(item, tuple) and len(item) == 2 for item in stream)
    return not (pairs and np.ndim(stream[1][0]) > 0)


def as_scenario(stream: Any) -> Any:
    """A task, or a list of them, as a scenario. Any other stream as it is."""
    if isinstance(stream, Task):
        return Scenario([stream])
    listed = isinstance(stream, list | tuple) and stream and isinstance(stream[0], Task)
    return Scenario(stream) if listed else stream


def head_of(scenario: Scenario, index: int, task: TaskKey, model: nn.Module) -> TaskKey:
    """The head that learns a scenario's task, unless the call has named one."""
    return scenario[index].head if task is None and isinstance(model, MultiHead) else task


def parts(stream: Any, task: TaskKey, model: nn.Module) -> Iterator[tuple[Any, TaskKey]]:
    """Each task's stream with its head."""
    if not isinstance(stream := as_scenario(stream), Scenario):
        yield stream, task
        return
    for index, own in enumerate(stream):
        yield own.train, head_of(stream, index, task, model)


def check(stream: Any, epochs: int) -> None:
    if isinstance(stream, Dataset):
        raise TypeError("this is a whole data set: pass its .train as the stream")
    iterable = hasattr(stream, "__iter__") or hasattr(stream, "__getitem__")
    if not iterable or hasattr(stream, "shape") or isinstance(stream, str | Mapping):
        raise TypeError(
            "the stream must be a tuple (X, y), an iterable of (x, y) or a Scenario, "
            f"got {type(stream).__name__}"
        )
    if epochs > 1 and isinstance(stream, Iterator):
        raise ValueError(f"epochs={epochs} needs a stream that can be read again, not an iterator")


def length(stream: Any) -> int | None:
    """The number of samples, where that is known without reading the stream."""
    source = stream[1] if is_arrays(stream) else None
    if isinstance(stream, DataLoader) and not isinstance(stream.dataset, IterableDataset):
        source = stream.sampler
    return len(source) if isinstance(source, Sized) and getattr(source, "ndim", None) != 0 else None


def batches(
    stream: Any,
    pair: Pairing,
    batch_size: int | None,
    batched: bool | None,
    take: Callable[[Any, Any], bool] | None = None,
) -> Iterator[tuple[Batch, int] | BadInputError]:
    """Each batch with the size of its steps, or the error of an item that could not be read.

    Arrays are one batch. An iterable's batches are one each, and its samples are grouped. An item
    that may be a step of one sample is first offered to ``take``, which says if it has learned it.
    """
    if is_arrays(stream):
        yield pair(stream[0], stream[1], True, None), batch_size or 1
        return
    if batched is None and isinstance(stream, DataLoader):
        batched = stream.batch_sampler is not None or None
    waiting: list[Batch] = []
    take = None if batched or (batch_size or 1) > 1 else take
    for number, item in enumerate(stream):
        if take and type(item) is tuple and len(item) == 2 and take(*item):
            continue
        try:
            x, y, tasks = _x_y_and_tasks(item)
            found = [pair(part[0], part[1], batched, task) for task, part in by_task((x, y), tasks)]
        except BadInputError as error:
            yield BadInputError(f"item {number + 1} (index {number}): {error}")
            continue
        for rows in found:
            whole = len(rows.y) > 1 or (batch_size or 1) == 1
            if waiting and (whole or rows.task != waiting[0].task):
                yield _joined(waiting)
            if whole:
                yield rows, batch_size or len(rows.y)
                continue
            # Copied, since a live source may fill the same buffer again.
            x = rows.x.map(np.copy) if isinstance(rows.x, Bundle) else rows.x.copy()
            waiting.append(rows._replace(x=x, y=rows.y.copy()))
            if len(waiting) == batch_size:
                yield _joined(waiting)
    if waiting:
        yield _joined(waiting)


def by_task(batch: Any, tasks: Any, in_order: bool = False) -> list[tuple[TaskKey, Any]]:
    """Split a batch's arrays by its tasks, which are None, one for all rows, or one a row."""
    if tasks is None:
        return [(None, batch)]
    keys = checks.as_array(tasks).reshape(-1)
    if keys.dtype.kind not in "iuU" or not keys.size:
        raise BadInputError(f"the third part must be a task's number or name, got {keys.dtype}")
    if (keys == keys[0]).all():
        return [(keys[0].item(), batch)]
    groups = [np.flatnonzero(keys == key) for key in np.unique(keys)]
    if in_order:
        groups = np.split(np.arange(len(keys)), np.flatnonzero(keys[1:] != keys[:-1]) + 1)
    return [(keys[rows[0]].item(), tree_map(itemgetter(rows), batch)) for rows in groups]


def _x_y_and_tasks(item: Any) -> tuple[Any, Any, Any]:
    if isinstance(item, tuple | list) and len(item) in (2, 3):
        return item[0], item[1], item[2] if len(item) == 3 else None
    if isinstance(item, Mapping) and "labels" in item:
        return {key: part for key, part in item.items() if key != "labels"}, item["labels"], None
    size = f" of length {len(item)}" if isinstance(item, tuple | list) else ""
    raise BadInputError(
        f"expected a pair (x, y) or a triple (x, y, task), got {type(item).__name__}{size}. "
        "Two whole arrays go in a tuple, (X, y)"
    )


def _joined(waiting: list[Batch]) -> tuple[Batch, int]:
    """Make one batch of the waiting samples, and empty the list."""
    trees = [rows.x.tree if isinstance(rows.x, Bundle) else rows.x for rows in waiting]
    x = tree_map(lambda *parts: np.concatenate(parts), *trees)
    y = np.concatenate([rows.y for rows in waiting])
    joined = waiting[0]._replace(x=x if isinstance(x, np.ndarray) else Bundle(x), y=y)
    waiting.clear()
    return joined, len(y)
