"""Fit a user's data to what one model takes: its input shape, its targets and its columns."""

import math
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from bayesfly.common import inputs
from bayesfly.common.inputs import BadInputError, BadRowError, Bundle, Inputs, Shape, TaskKey
from bayesfly.inference.prepared.calling import Caller
from bayesfly.inference.prepared.front import Front
from bayesfly.inference.prepared.probe import Probed, Watch, probe, uncompiled
from bayesfly.inference.prepared.structure import Structure
from bayesfly.likelihoods.base import Likelihood
from bayesfly.models.multihead import MultiHead
from bayesfly.models.passes import sampling
from bayesfly.models.training_state import training_state

_KEPT_SHAPES = 1024


class Rows(NamedTuple):
    """Inputs and targets with one row a sample.

    Attributes:
        outputs: The shape of the model's output for one row.
        columns: The names of the features, if they came as a table.
        intake: The one that shaped them. Its model may have changed since.
        task: The head that they are for.
    """

    x: Inputs
    y: np.ndarray
    outputs: Shape
    columns: list[str] | None = None
    intake: "Intake | None" = None
    task: TaskKey = None

    def part(self, start: int, stop: int | None = None) -> "Rows":
        return Rows(self.x[start:stop], self.y[start:stop], *self[2:])


class Intake:
    """Shapes whole arrays without copying them, and cleans them a block at a time.

    Attributes:
        model_draws_noise: Whether the model was seen to be random in evaluation mode.
        endings: For each task, the softmax or sigmoid that the model was seen to end in, if any.
    """

    def __init__(self, caller: Caller, structure: Structure, front: Front | None) -> None:
        model = caller.model
        self._caller, self._front, self._record = caller, front, training_state(model)
        self._floats = np.float64 if caller.dtype == torch.float64 else np.float32
        self._target_floats = np.float64 if structure.learns_itself else self._floats
        self._core_widths = structure.widths
        self._widths = None if front else structure.widths
        self._takes_integers = any(
            isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in model.modules()
        )
        self._probed: dict[Hashable, Probed | BadInputError] = {}
        self.model_draws_noise = False
        self.endings: dict[TaskKey, str] = {}
        # A head that is more than one layer counts classes, and has no gradient for soft labels.
        self._counts_classes = structure.head is not None and isinstance(structure.stack, str)

    def pair(
        self, x: Any, y: Any, batched: bool | None, task: TaskKey, likelihood: Likelihood
    ) -> Rows:
        """From one sample or from a batch. If ``batched`` is None, the shapes decide."""
        y = inputs.array(y, "y")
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

    def rows(self, x: Any, task: TaskKey) -> tuple[Inputs, Shape, list[str] | None]:
        """Inputs to predict from with one row a sample, one output's shape, and their columns."""
        x, columns = self._features(x, None)
        if isinstance(x, np.ndarray) and self._is_one_sample(x):
            x = x[None]
        return *self.shaped(x, task), columns

    def clean(self, rows: Rows, likelihood: Likelihood) -> Rows:
        """A block that engines can trust, or a `BadRowError` at its first faulty row."""
        try:
            y = likelihood._clean_targets(rows.y, rows.outputs, self._target_floats)
            if self._counts_classes and y.ndim > 1:
                y = _as_class_numbers(y, likelihood)
        except BadRowError as error:
            if isinstance(self._caller.model, MultiHead) and "out of range" in error.fault:
                error.fault += (
                    ". For a head a task, data.class_incremental(renumber=True) starts at 0"
                )
            if error.row:
                self.clean_inputs(rows.x[: error.row], rows.columns)  # an earlier fault comes first
            raise
        return Rows(self.clean_inputs(rows.x, rows.columns), y, *rows[2:])

    def clean_inputs(self, x: Inputs, columns: list[str] | None = None) -> Inputs:
        if isinstance(x, Bundle):
            return x.map(
                lambda part: part.copy() if part.dtype == bool else self._clean(part, None)
            )
        return self._clean(x, self._record.columns or columns)

    def shaped(self, x: Inputs, task: TaskKey) -> tuple[Inputs, Shape]:
        """The rows in the shape that the model takes, and the shape of one row's output."""
        if task is not None and not isinstance(self._caller.model, MultiHead):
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
        return inputs.clean_numbers(x, self._floats, names=columns)

    def _features(self, x: Any, rows: int | None) -> tuple[Inputs, list[str] | None]:
        if type(x) is np.ndarray or isinstance(x, Bundle):
            return x, None
        if self._widths is None and inputs.is_bundle(x) and not _is_list_of_rows(x, rows):
            return inputs.bundle(x), None
        if isinstance(x, dict):  # one row, or columns, by name
            names, values = list(map(str, x)), inputs.array(list(x.values()), "x").T
        else:
            values, names = inputs.array(x, "x"), inputs.column_names(x)  # type: ignore[assignment]
        expected = self._record.columns
        if names and expected and names != expected:
            values = values[..., inputs.column_order(names, expected)]
        return values, names

    def _is_one_sample(self, x: np.ndarray) -> bool:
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
    ) -> Rows:
        if not batched:
            x, y = x[None], y[None]
        elif y.ndim == 0 or (isinstance(x, np.ndarray) and x.ndim == 0):
            raise BadInputError("a batch needs one row of x and one target for each sample")
        if len(x) != len(y):
            raise BadInputError(f"x and y differ in length: {len(x)} rows, and {len(y)} targets")
        if not len(y):
            raise BadInputError("the stream is empty: there are no samples to learn from")
        x, outputs = self.shaped(x, task)
        return Rows(x, likelihood._shape_targets(y, outputs), outputs, columns, self, task)

    def _probe(self, x: Inputs, task: TaskKey) -> Probed:
        arrays = x.arrays if isinstance(x, Bundle) else [x]
        key = (task, *((array.shape[1:], array.dtype.kind in "iu") for array in arrays))
        if (found := self._probed.get(key)) is None:
            model = self._caller.model
            if isinstance(model, MultiHead):
                model.head(task)
            try:
                with self._record.lock:
                    found = self._probe_anew(x, task)
            except BadInputError as error:
                found = BadInputError(str(error))  # without the frames, which hold the model
                if any(array.dtype.kind in "iu" for array in arrays):  # tried with their own values
                    raise
            if len(self._probed) == _KEPT_SHAPES:
                self._probed.clear()
            self._probed[key] = found
        if isinstance(found, BadInputError):
            raise BadInputError(str(found))
        return found

    def _probe_anew(self, x: Inputs, task: TaskKey) -> Probed:
        """Integers are passed as they are if the model takes them so. Bytes are read as pixels."""

        def run(trial: Inputs) -> Shape:
            return self._try(self.clean_inputs(trial), task)

        kinds = [array.dtype for array in (x.arrays if isinstance(x, Bundle) else [x])]
        if self._takes_integers or not any(k.kind in "iu" and k.itemsize > 1 for k in kinds):
            return probe(x, run)
        self._takes_integers = True
        try:
            return probe(x, run)
        except (BadInputError, TypeError):
            self._takes_integers = False
        return probe(x, run)

    def _try(self, trial: Inputs, task: TaskKey) -> Shape:
        if self._front is not None and self._core_widths is not None:
            with suppress(BadRowError):  # made-up rows may give any values
                self._front.features(trial)
            return len(trial), self._core_widths[1]
        watch = Watch(self._caller.device)
        with self._caller.evaluating(), sampling(False), uncompiled(), watch:
            outputs = self._caller(trial, task)
        self.model_draws_noise |= watch.drew_noise
        if (ending := watch.squashing(outputs)) is not None:
            self.endings[task] = ending
        return tuple(outputs.shape)


def _as_class_numbers(y: np.ndarray, likelihood: Likelihood) -> np.ndarray:
    numbers = likelihood._class_numbers(y)
    if numbers is not None and numbers.min() < 0:
        fault = "has a soft label, which needs head='mean-field' with one compartment"
        raise BadRowError(int(np.argmax(numbers < 0)), fault)
    return y if numbers is None else numbers


def _is_list_of_rows(x: Any, rows: int | None) -> bool:
    """Whether a list holds one array a sample. A DataLoader turns tuples into lists too."""
    if not isinstance(x, list) or len({tuple(np.shape(item)) for item in x}) > 1:
        return False
    return rows is None or (len(x) == rows and np.shape(x[0])[:1] != (rows,))
