"""Predict a ``DataLoader``, a batch at a time."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, RandomSampler

from bayesfly.common import checks
from bayesfly.common.inputs import BadInputError, TaskKey
from bayesfly.likelihoods.prediction import Prediction, concatenate


def predict_all(x: Any, predict: Callable[[Any, TaskKey], Prediction]) -> Prediction:
    """``predict`` on ``x``, or on each of a loader's batches with any task that they bring."""
    if not isinstance(x, DataLoader):
        return predict(x, None)
    if isinstance(x.sampler, RandomSampler):
        checks.warn("The loader shuffles, so the predictions are not in the data set's order.")
    parts = []
    for index, item in enumerate(x):
        try:
            tasks = item[2] if isinstance(item, tuple | list) and len(item) == 3 else None
            runs = by_task(_without_targets(item), tasks, in_order=True)
            parts += [predict(rows, task) for task, rows in runs]
        except BadInputError as error:
            raise BadInputError(f"batch {index + 1} (index {index}): {error}") from None
    if not parts:
        raise BadInputError("the loader is empty")
    return concatenate(parts)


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


def _without_targets(item: Any) -> Any:
    if isinstance(item, Mapping):
        return {key: part for key, part in item.items() if key != "labels"}
    if not isinstance(item, tuple | list):
        return item
    if len(item) > 3:
        raise BadInputError(f"expected x, (x, y) or (x, y, task), got {len(item)} parts")
    return item[0]
