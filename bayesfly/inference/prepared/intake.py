"""Fit a user's data to what one model takes: its input shape, its classes and its columns."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import nn

from bayesfly.common import inputs
from bayesfly.common.inputs import BadInputError, BadRowError, Bundle, Inputs
from bayesfly.inference.prepared import calling
from bayesfly.likelihoods import base as likelihoods
from bayesfly.models.modes import evaluating
from bayesfly.models.multihead import MultiHead
from bayesfly.models.passes import sampling
from bayesfly.models.record import record_of
from bayesfly.models.stack import dense_widths

Task = int | str | None
Shape = tuple[int, ...]


class Intake:
    """Shapes whole arrays without copying them, and cleans them a block at a time."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._record = record_of(model)
        self._device, self._dtype = calling.placement(model)
        self._floats = np.float64 if self._dtype == torch.float64 else np.float32
        self._widths = dense_widths(model)
        self._embeds = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in model.modules())
        self._probed: dict[Hashable, tuple[Shape | None, int]] = {}
        self._names: list[str] | None = None

    def pair(self, x: Any, y: Any, batched: bool | None, task: Task) -> tuple[Inputs, np.ndarray]:
        """Inputs and targets with one row a sample, from one sample or from a batch."""
        y = inputs.array(y, "y")
        x = self._features(x, None if y.ndim == 0 else len(y))
        if not (self._is_batch(x, y, task) if batched is None else batched):
            x, y = x[None], y[None]
        elif y.ndim == 0 or (isinstance(x, np.ndarray) and x.ndim == 0):
            raise BadInputError("a batch needs one row of x and one target for each sample")
        if len(x) != len(y):
            raise BadInputError(f"x and y differ in length: {len(x)} rows, and {len(y)} targets")
        if not len(y):
            raise BadInputError("the stream is empty: there are no samples to learn from")
        x, width = self._shaped(x, task)
        return x, self._targets(y, width)

    def rows(self, x: Any, task: Task) -> tuple[Inputs, int]:
        """Inputs to predict from, with one row a sample, and the width of the output."""
        x = self._features(x, None)
        if isinstance(x, np.ndarray) and self._is_one_sample(x):
            x = x[None]
        x, width = self._shaped(x, task)
        likelihoods.widen_noise(self._record, width)
        return x, width

    def clean(self, x: Inputs, y: np.ndarray) -> tuple[Inputs, np.ndarray]:
        """A block that engines can trust, or a `BadRowError` at its first faulty row."""
        try:
            y = self.clean_targets(y)
        except BadRowError as error:
            self.clean_rows(x[: error.row])  # a fault further up comes first
            raise
        return self.clean_rows(x), y

    def clean_targets(self, y: np.ndarray) -> np.ndarray:
        if y.ndim == 2:
            return inputs.clean_numbers(y, self._floats, "target")
        return inputs.clean_labels(y, self._width)

    def clean_rows(self, x: Inputs) -> Inputs:
        if isinstance(x, Bundle):
            return x.map(self._clean_part)
        if x.dtype.kind in "iu" and self._embeds:
            return x.astype(np.int64)
        return inputs.clean_numbers(x, self._floats, names=self._record.columns or self._names)

    def remember_columns(self) -> None:
        """Hold later tables to the columns of the one that has just been learned from."""
        if self._record.columns is None:
            self._record.columns = self._names

    def _clean_part(self, part: np.ndarray) -> np.ndarray:
        if part.dtype.kind == "b":
            return part.copy()
        if part.dtype.kind in "iu" and self._embeds:
            return part.astype(np.int64)
        return inputs.clean_numbers(part, self._floats)

    def _features(self, x: Any, rows: int | None) -> Inputs:
        self._names = None
        if type(x) is np.ndarray or isinstance(x, Bundle):
            return x
        if self._widths is None and inputs.is_bundle(x) and not _is_list_of_rows(x, rows):
            return inputs.bundle(x)
        if isinstance(x, dict):  # one row, or columns, by name
            names, values = list(map(str, x)), inputs.array(list(x.values()), "x").T
        else:
            names, values = inputs.column_names(x), inputs.array(x, "x")  # type: ignore[assignment]
        expected = self._record.columns
        if names and expected and names != expected:
            values = values[..., inputs.column_order(names, expected)]
        self._names = names
        return values

    def _is_one_sample(self, x: np.ndarray) -> bool:
        if self._widths is None:
            return x.ndim <= 1
        features = self._widths[0]
        return x.ndim == 0 or (x.size == features and math.prod(x.shape[1:]) != features)

    def _is_batch(self, x: Inputs, y: np.ndarray, task: Task) -> bool:
        first = x.arrays[0] if isinstance(x, Bundle) else x
        if y.ndim == 0 or first.ndim == 0:
            return False
        if self._widths is not None:
            if first.size == self._widths[0] and (y.size == 1 or self._regression):
                return len(first) == 1 and len(y) == 1
            return first.ndim > 1 or len(y) > 1
        if y.ndim > 1 or (len(y) > 1 and not self._regression):
            return True
        if first.ndim == 1 or len(first) != len(y):
            return False
        # In regression, y may now be one sample's outputs, or a batch of single targets.
        if len(y) > 1 and self._shaped(x, task)[1] != 1:
            raise BadInputError(
                "this could be one sample with several targets, or a batch: pass batched="
            )
        return True

    @property
    def _regression(self) -> bool:
        return self._record.likelihood == "gaussian"

    def _shaped(self, x: Inputs, task: Task) -> tuple[Inputs, int]:
        if task is not None and not isinstance(self._model, MultiHead):
            raise ValueError("task= picks a head, and this model is not a MultiHead")
        if self._widths is not None:
            assert isinstance(x, np.ndarray)
            features, self._width = self._widths
            found = math.prod(x.shape[1:]) if x.size or x.ndim > 1 else features
            if found != features:
                raise BadInputError(
                    f"the model takes {features} features, but each sample has {found} "
                    f"(x has the shape {x.shape})"
                )
            return x.reshape(len(x), features), self._width
        arrays = x.arrays if isinstance(x, Bundle) else [x]
        key = (task, *(array.shape[1:] for array in arrays))
        if key not in self._probed:
            self._probed[key] = self._probe(x, task)
        shape, self._width = self._probed[key]
        return (
            x.reshape(len(x), *shape) if isinstance(x, np.ndarray) and shape else x
        ), self._width

    def _probe(self, x: Inputs, task: Task) -> tuple[Shape | None, int]:
        """Find the shape in which the model takes a sample, and its output's width, by trying."""
        if isinstance(self._model, MultiHead):
            self._model.head(task)
        first: Exception | None = None
        for shape in [None] if isinstance(x, Bundle) else _layouts(x.shape[1:]):
            trial = self.clean_rows(
                x.map(_two_rows) if isinstance(x, Bundle) else _two_rows(x, shape)
            )
            try:
                with evaluating(self._model), torch.no_grad(), sampling(False):
                    tensors = calling.to_device(trial, self._device, self._dtype)
                    with calling.own_randomness(self._device):
                        outputs = calling.call(self._model, tensors, task)
                if outputs.ndim == 2 and len(outputs) == 2:
                    return shape, outputs.shape[1]
                raise ValueError(
                    f"two rows gave the shape {tuple(outputs.shape)}, not (2, outputs)"
                )
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                first = first or error
        shapes = [a.shape[1:] for a in x.arrays] if isinstance(x, Bundle) else x.shape[1:]
        raise BadInputError(
            f"the model cannot take samples whose features have the shape {shapes}: {first}"
        ) from first

    def _targets(self, y: np.ndarray, width: int) -> np.ndarray:
        found = math.prod(y.shape[1:])
        if self._regression:
            if found != width:
                raise BadInputError(f"the model has {width} outputs, but each target has {found}")
            likelihoods.widen_noise(self._record, width)
            return y.reshape(len(y), width)
        if found != 1:
            raise BadInputError(
                f"labels must be one class number a sample, but y has the shape {y.shape}. "
                "For one-hot labels, pass y.argmax(1)"
            )
        if width == 1 and not hasattr(self._model, "add_classes"):
            raise ValueError(
                "a classifier needs one output a class, and this model has a single output. "
                "Give it two, or pass likelihood='gaussian' for regression"
            )
        return y.reshape(len(y))


def _is_list_of_rows(x: Any, rows: int | None) -> bool:
    """Whether a list holds one array a sample. A DataLoader turns tuples into lists too."""
    if not isinstance(x, list) or len({tuple(np.shape(item)) for item in x}) > 1:
        return False
    return rows is None or (len(x) == rows and np.shape(x[0])[:1] != (rows,))


def _layouts(shape: Shape) -> list[Shape | None]:
    """The shape as given, then the others in which the same image or vector could be meant."""
    size = math.prod(shape)
    side = math.isqrt(size)
    others: list[Shape | None] = [(size,)]
    if len(shape) > 2 and shape[0] == 1:
        others.append(shape[1:])
    if len(shape) == 2:
        others.append((1, *shape))
    if len(shape) == 1 and side * side == size:
        others.append((1, side, side))
    return [None, *others]


def _two_rows(like: np.ndarray, shape: Shape | None = None) -> np.ndarray:
    return np.ones(
        (2, *(shape or like.shape[1:])), like.dtype if like.dtype.kind in "biu" else float
    )
