"""Fit a user's data to what one model takes: its input shape, its targets and its columns."""

import math
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from bayesfly.common.batch import (
    LARGEST_VALUE,
    BadInputError,
    BadRowError,
    Batch,
    Bundle,
    Inputs,
    Shape,
    TaskKey,
    array,
    bundle,
    clean_numbers,
    column_names,
    column_order,
    is_bundle,
)
from bayesfly.inference.prepared.calling import Caller
from bayesfly.inference.prepared.frozen_encoder import FrozenEncoder
from bayesfly.inference.prepared.probe import OperationTracer, Probed, probe, uncompiled
from bayesfly.likelihoods.base import Likelihood
from bayesfly.models.multihead import MultiHead
from bayesfly.models.passes import sampling
from bayesfly.models.structure import Structure
from bayesfly.models.training_state import training_state

_KEPT_SHAPES = 1024
_LARGEST_SQUARE = LARGEST_VALUE**2
_WHOLE_NUMBERS = (int, np.integer)


class Validator:
    """Shapes whole arrays without copying them, and cleans them a block at a time.

    Attributes:
        model_draws_noise: Whether the model was seen to be random in evaluation mode.
        endings: For each task, the softmax or sigmoid that the model was seen to end in, if any.
    """

    def __init__(self, caller: Caller, structure: Structure, encoder: FrozenEncoder | None) -> None:
        model = caller.model()
        self._caller, self._encoder, self._training = caller, encoder, training_state(model)
        self._floats = np.float64 if caller.dtype == torch.float64 else np.float32
        self._target_floats = np.float64 if structure.closed_form else self._floats
        self._core_widths = structure.widths
        self._widths = None if encoder else structure.widths
        self._takes_integers = any(
            isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in model.modules()
        )
        self._probed: dict[Hashable, Probed | BadInputError] = {}
        self.model_draws_noise = False
        self.endings: dict[TaskKey, str] = {}
        self._closed_form = structure.closed_form  # so it has no gradient for soft labels

    def pair(
        self, x: Any, y: Any, batched: bool | None, task: TaskKey, likelihood: Likelihood
    ) -> Batch:
        """From one sample or from a batch. If ``batched`` is None, the shapes decide."""
        y = array(y, "y")
        x, columns = self._features(x, None if y.ndim == 0 else len(y))
        likelier = self._looks_batched(x, y) if batched is None else batched
        try:
            return self._paired(x, y, likelier, task, likelihood, columns)
        except BadInputError as error:
            if batched is not None or y.ndim == 0 or self._widths is not None:
                raise
            try:
                return self._paired(x, y, not likelier, task, likelihood, columns)
            except BadInputError:
                raise error from error.__cause__

    def plain_row(self, x: Any, y: Any, likelihood: Likelihood) -> Batch | None:
        """`pair` and `clean` at a glance, for the commonest live sample: an array and its class."""
        if self._widths is None or self._floats is not np.float32 or not likelihood._classifies:
            return None
        features, classes = self._widths
        if type(x) is not np.ndarray or x.size != features or x.dtype.char not in "fd":
            return None
        if not isinstance(y, _WHOLE_NUMBERS) or not 0 <= y < classes:
            return None
        row = x.reshape(1, features)
        if not float(np.vdot(row, row)) <= _LARGEST_SQUARE:
            return None
        return Batch(row.astype(np.float32), np.array((y,), np.int64))

    def inputs(self, x: Any, task: TaskKey) -> Batch:
        """Rows to predict from, which are shaped but not yet clean."""
        batch = x if isinstance(x, Batch) else Batch(x)
        (x, columns), task = (
            self._features(batch.x, None),
            task if batch.task is None else batch.task,
        )
        if batch.categories is None:
            x = self._shaped(x[None] if self._is_one_sample(x) else x, task)[0]
        return Batch(x, None, None, batch.categories, task, columns)

    def outputs(self, batch: Batch) -> Shape:
        """The shape of the model's output for one of these rows."""
        return self._shaped(batch.x, batch.task)[1] if self._widths is None else self._widths[1:]

    def clean(self, batch: Batch, likelihood: Likelihood) -> Batch:
        """Rows that backends can trust, or a `BadRowError` at the first faulty one."""
        x, y, weight, categories, task, columns = batch
        x, outputs = self._shaped(x, task)  # the model may have changed since they were paired
        try:
            y = likelihood._clean_targets(
                likelihood._shape_targets(y, outputs), outputs, self._target_floats
            )
            if self._closed_form and y.ndim > 1:
                y = _as_class_numbers(y, likelihood)
        except BadRowError as error:
            if isinstance(self._caller.model(), MultiHead) and "out of range" in error.fault:
                error.fault += (
                    ". For a head a task, data.class_incremental(renumber=True) starts at 0"
                )
            if error.row:
                self.clean_inputs(x[: error.row], columns)  # an earlier fault comes first
            raise
        x = self.clean_inputs(x, columns)
        weight = None if weight is None else self._clean_weights(weight, len(y))
        return Batch(x, y, weight, categories, task, columns)

    def clean_inputs(self, x: Inputs, columns: list[str] | None = None) -> Inputs:
        if isinstance(x, Bundle):
            return x.map(
                lambda part: part.copy() if part.dtype == bool else self._clean(part, None)
            )
        return self._clean(x, self._training.columns or columns)

    def _clean_weights(self, weights: np.ndarray, rows: int) -> np.ndarray:
        if not self._closed_form:
            raise BadInputError("only a head that learns in closed form takes weights")
        weights = np.asarray(weights, np.float64)
        if weights.shape != (rows,) or not (np.isfinite(weights) & (weights >= 0)).all():
            raise BadInputError(f"the weights must be {rows} finite numbers, none of them negative")
        return weights

    def _shaped(self, x: Inputs, task: TaskKey) -> tuple[Inputs, Shape]:
        """The rows in the shape that the model takes, and the shape of one row's output."""
        if task is not None and not isinstance(self._caller.model(), MultiHead):
            raise ValueError("task= picks a head, and this model is not a MultiHead")
        if self._widths is None:
            layout, outputs = self._probe(x, task)
            return x.reshape(len(x), *layout) if isinstance(
                x, np.ndarray
            ) and layout else x, outputs
        assert isinstance(x, np.ndarray)
        features, width = self._widths
        found = math.prod(x.shape[1:]) if x.size or x.ndim > 1 else features
        if found != features:
            raise BadInputError(
                f"the model takes {features} features, but each sample has {found} "
                f"(x has the shape {x.shape})"
            )
        return x.reshape(len(x), features), (width,)

    def _clean(self, x: np.ndarray, columns: list[str] | None) -> np.ndarray:
        if x.dtype.kind in "iu" and self._takes_integers:
            return x.astype(np.int64)
        return clean_numbers(x, self._floats, names=columns)

    def _features(self, x: Any, rows: int | None) -> tuple[Inputs, list[str] | None]:
        if type(x) is np.ndarray or isinstance(x, Bundle):
            return x, None
        if self._widths is None and is_bundle(x) and not _is_list_of_rows(x, rows):
            return bundle(x), None
        if isinstance(x, dict):  # one row, or columns, by name
            names, values = list(map(str, x)), array(list(x.values()), "x").T
        else:
            values, names = array(x, "x"), column_names(x)  # type: ignore[assignment]
        expected = self._training.columns
        if names and expected and names != expected:
            values = values[..., column_order(names, expected)]
        return values, names

    def _is_one_sample(self, x: Inputs) -> bool:
        if isinstance(x, Bundle):
            return False
        if self._widths is None:
            return x.ndim <= 1
        features = self._widths[0]
        return x.ndim == 0 or (x.size == features and math.prod(x.shape[1:]) != features)

    def _looks_batched(self, x: Inputs, y: np.ndarray) -> bool:
        first = x.arrays[0] if isinstance(x, Bundle) else x
        if y.ndim == 0 or first.ndim == 0:
            return False
        if self._widths is None:
            return y.ndim > 1 or (first.ndim > 1 and (len(y) > 1 or len(first) == 1))
        if first.size == self._widths[0]:  # the features of one sample
            return len(first) == 1 and len(y) == 1
        return first.ndim > 1 or len(y) > 1

    def _paired(
        self,
        x: Inputs,
        y: np.ndarray,
        batched: bool,
        task: TaskKey,
        likelihood: Likelihood,
        columns: list[str] | None,
    ) -> Batch:
        if not batched:
            x, y = x[None], y[None]
        elif y.ndim == 0 or (isinstance(x, np.ndarray) and x.ndim == 0):
            raise BadInputError("a batch needs one row of x and one target for each sample")
        if len(x) != len(y):
            raise BadInputError(f"x and y differ in length: {len(x)} rows, and {len(y)} targets")
        if not len(y):
            raise BadInputError("the stream is empty: there are no samples to learn from")
        x, outputs = self._shaped(x, task)
        return Batch(x, likelihood._shape_targets(y, outputs), None, None, task, columns)

    def _probe(self, x: Inputs, task: TaskKey) -> Probed:
        arrays = x.arrays if isinstance(x, Bundle) else [x]
        if (found := self._probed.get(key := _kind_of(x, task))) is None:
            model = self._caller.model()
            if isinstance(model, MultiHead):
                model.head(task)
            try:
                with self._training.lock:
                    found = self._probe_anew(x, task)
            except BadInputError as error:
                found = BadInputError(str(error))  # without the frames, which hold the model
                if any(part.dtype.kind in "iu" for part in arrays):  # tried with their own values
                    raise
            if len(self._probed) >= _KEPT_SHAPES:
                self._probed.clear()
            self._probed[key] = found
        if isinstance(found, BadInputError):
            raise BadInputError(str(found))
        return found

    def _probe_anew(self, x: Inputs, task: TaskKey) -> Probed:
        """Integers are passed as they are if the model takes them so. Bytes are read as pixels."""

        def run(trial: Inputs) -> Shape:
            shape = self._try(clean := self.clean_inputs(trial), task)
            if len(shape) > 1 and shape[0] == len(trial):  # rows come again once shaped and clean
                for form in (trial, clean):
                    self._probed[_kind_of(form, task)] = Probed(None, shape[1:])
            return shape

        kinds = [part.dtype for part in (x.arrays if isinstance(x, Bundle) else [x])]
        if self._takes_integers or not any(k.kind in "iu" and k.itemsize > 1 for k in kinds):
            return probe(x, run)
        self._takes_integers = True
        try:
            return probe(x, run)
        except (BadInputError, TypeError):
            self._takes_integers = False
        return probe(x, run)

    def _try(self, trial: Inputs, task: TaskKey) -> Shape:
        if self._encoder is not None and self._core_widths is not None:
            with suppress(BadRowError):  # made-up rows may give any values
                self._encoder.features(trial)
            return len(trial), self._core_widths[1]
        tracer = OperationTracer(self._caller.device)
        with self._caller.evaluating(), sampling(False), uncompiled(), tracer:
            outputs = self._caller(trial, task)
        self.model_draws_noise |= tracer.drew_noise
        if (ending := tracer.squashing(outputs)) is not None:
            self.endings[task] = ending
        return tuple(outputs.shape)


def _kind_of(x: Inputs, task: TaskKey) -> Hashable:
    arrays = x.arrays if isinstance(x, Bundle) else [x]
    return task, *((part.shape[1:], part.dtype.kind in "iu") for part in arrays)


def _as_class_numbers(y: np.ndarray, likelihood: Likelihood) -> np.ndarray:
    numbers = likelihood._class_numbers(y)
    if numbers is not None and numbers.min() < 0:
        fault = "has a soft label, which needs head='mean-field'"
        raise BadRowError(int(np.argmax(numbers < 0)), fault)
    return y if numbers is None else numbers


def _is_list_of_rows(x: Any, rows: int | None) -> bool:
    """Whether a list holds one array a sample. A DataLoader turns tuples into lists too."""
    if not isinstance(x, list) or len({tuple(np.shape(item)) for item in x}) > 1:
        return False
    return rows is None or (len(x) == rows and np.shape(x[0])[:1] != (rows,))
