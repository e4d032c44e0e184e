"""Predict a ``DataLoader``, a batch at a time."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import DataLoader, RandomSampler

from bayesfly.common import checks
from bayesfly.common.inputs import BadInputError
from bayesfly.likelihoods.prediction import Prediction, concatenate


def predict_all(x: Any, predict: Callable[[Any], Prediction]) -> Prediction:
    """``predict`` on ``x``, or on each of its batches if it is a loader."""
    if not isinstance(x, DataLoader):
        return predict(x)
    if isinstance(x.sampler, RandomSampler):
        checks.warn("The loader shuffles, so the predictions are not in the data set's order.")
    parts = []
    for index, item in enumerate(x):
        try:
            parts.append(predict(_without_targets(item)))
        except BadInputError as error:
            raise BadInputError(f"batch {index + 1} (index {index}): {error}") from None
    if not parts:
        raise BadInputError("the loader is empty")
    return concatenate(parts)


def _without_targets(item: Any) -> Any:
    if isinstance(item, Mapping):
        return {key: part for key, part in item.items() if key != "labels"}
    if not isinstance(item, tuple | list):
        return item
    if len(item) > 2:
        raise BadInputError(f"expected x or a pair (x, y), got {len(item)} parts")
    return item[0]
