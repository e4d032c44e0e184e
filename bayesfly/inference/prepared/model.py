"""A model as training and prediction both see it: built once, and again when the model changes."""

import itertools
import math
import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bayesfly.common.batch import Batch, Categories
from bayesfly.common.inputs import BadInputError, BadRowError, Inputs, Shape, TaskKey
from bayesfly.inference.prepared.calling import Caller
from bayesfly.inference.prepared.codes import Coder
from bayesfly.inference.prepared.familiarity import Reader, Scorer, rows_in_one_pass
from bayesfly.inference.prepared.features import FeatureTap
from bayesfly.inference.prepared.front import Front
from bayesfly.inference.prepared.head_route import HeadRoute
from bayesfly.inference.prepared.intake import Intake, Rows
from bayesfly.inference.prepared.loaders import predict_all
from bayesfly.inference.prepared.module_route import ModuleRoute
from bayesfly.inference.prepared.route import Route
from bayesfly.inference.prepared.scaler import Scaler
from bayesfly.inference.prepared.stack_route import StackRoute
from bayesfly.inference.prepared.structure import last_layers_axis, recognise
from bayesfly.inference.prepared.trunk import extra_pass
from bayesfly.likelihoods.base import Likelihood
from bayesfly.likelihoods.outputs import Calibration, DeferredOutputs, Outputs
from bayesfly.likelihoods.prediction import DeferredPrediction, Fields, Prediction
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.multihead import MultiHead
from bayesfly.models.stack import Stack
from bayesfly.models.training_state import training_state

_ATTRIBUTE = "_bayesfly_prepared"
_TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_POSITIONS_AT_ONCE = 2**23  # outputs held at a time, where each pixel or token has its own
_requires_grad = operator.attrgetter("requires_grad")


class PreparedModel:
    """All that follows from a model's structure. It holds nothing that has been learned.

    Rows go through ``intake``, then `features`, and then to an engine or to ``route``.
    """

    def __init__(self, model: nn.Module) -> None:
        self.caller = Caller(model)
        self.record = training_state(model)
        self.structure = structure = recognise(model)
        self.front = Front(self.caller, structure) if structure.has_front else None
        self.coder = None if structure.expansion is None else Coder(structure.expansion)
        self.intake = Intake(self.caller, structure, self.front)
        self.route = self._route()
        self.scaler = Scaler(model, structure)
        self.reader = Reader(self.caller, structure, self.scaler)
        trained = structure.head or model
        self._gaussians = [m for m in trained.modules() if isinstance(m, GaussianParameter)]

        tables = [getattr(m, table).values() for m in model.modules() for table in _TABLES]
        self._tables = [table for table in tables if table]
        self._empty_tables = [table for table in tables if not table]
        self._members = list(itertools.chain(*self._tables))  # so that no id is reused
        self.tensors = [member for member in self._members if isinstance(member, Tensor)]
        self._layout = self._read_layout()

    def is_current(self) -> bool:
        """False once the user has moved, grown, frozen, hooked or replaced anything."""
        return not any(self._empty_tables) and self._read_layout() == self._layout

    @property
    def stochastic(self) -> bool:
        """Whether the model has a posterior to draw from."""
        return self.structure.learns_itself or any(g.stochastic for g in self._gaussians)

    def features(self, x: Inputs, batch: int = 1) -> Inputs:
        """What the trained part of the model reads of these clean rows."""
        if self.front is None:
            return x
        with self.record.lock.interruptible():
            return self.front.features(x, batch)

    def unpack(self, batch: Batch) -> tuple[np.ndarray, Categories | None]:
        """The model's inputs, and any categories that its head reads beside them."""
        categories, head, expansion = (
            batch.categories,
            self.structure.head,
            self.structure.expansion,
        )
        if categories is None or (head is not None and head._reads_categories):
            return batch.x, categories
        if expansion is not None and expansion._category_inputs is not None:
            return expansion._category_inputs.joined(batch.x, categories), None
        if categories.units.any():
            raise BadInputError("this batch has categories, and the model has learned none")
        return batch.x, None

    def calibration(self) -> Calibration | None:
        return None if self.structure.head is None else self.structure.head.calibration()

    def logits(self, outputs: Tensor, task: TaskKey, likelihood: Likelihood) -> Tensor:
        """Undo the softmax or sigmoid that the model ends in, if the likelihood applies its own."""
        if not likelihood._reads_logits or (ending := self.intake.endings.get(task)) is None:
            return outputs
        limits = torch.finfo(outputs.dtype)
        logs = outputs.clamp_min(limits.tiny).log()
        if ending == "softmax" and likelihood._shift_invariant:
            return logs
        return logs - (1 - outputs).clamp_min(limits.eps / 2).log()

    def check(self, likelihood: Likelihood) -> None:
        if self.structure.head is not None:
            self.structure.head._check(likelihood)

    def check_learning(self, likelihood: Likelihood, rows: Rows) -> None:
        if self.structure.head is None:
            likelihood._check_outputs(rows.outputs)
        else:  # a head may start with one class, and grow
            self.structure.head._check(likelihood)
        if self.front is not None:
            self.front.check_targets(rows.y)

    def task_of(self, named: TaskKey, own: TaskKey) -> TaskKey:
        """The head for rows that bring a task of their own, which only a `MultiHead` heeds."""
        return own if named is None and isinstance(self.caller.model, MultiHead) else named

    def predict_all(
        self,
        x: Any,
        samples: int,
        seed: int,
        task: TaskKey,
        likelihood: Likelihood,
        scored: bool = True,
    ) -> Prediction:
        """`predict` on rows, or on a loader."""
        return predict_all(
            x,
            lambda rows, own: self.predict(
                rows, samples, seed, self.task_of(task, own), likelihood, scored=scored
            ),
        )

    def predict(
        self,
        x: Any,
        samples: int,
        seed: int,
        task: TaskKey,
        likelihood: Likelihood,
        raw: bool = False,
        scored: bool = True,
    ) -> Prediction:
        """The caller has the model's turn.

        ``raw`` leaves out all that the stream has to add. Unless ``scored``, the rows are not held
        against the sketch, which is enough for probabilities, labels, means and novelty.
        """
        self.check(likelihood)
        categories = None
        if isinstance(x, Batch):
            task, (x, categories) = task if x.task is None else x.task, self.unpack(x)
        rows, shape, columns = self.intake.rows(x, task)
        if self.structure.head is None or (shape == (1,) and self._trained_elsewhere()):
            likelihood._check_outputs(shape)
        parts: list[Fields | DeferredOutputs] = []
        sketch = self.record.sketch if scored and not raw else None
        scale, scorer = None, Scorer(sketch, self.reader.gain, len(rows))
        calibration = None if raw else self.calibration()
        if not raw and self.structure.head is None and len(shape) == 1 and self.record.sketch:
            calibration = self.record.sketch.conformal.calibration
        for outputs in self._outputs(rows, shape, columns, samples, seed, task, scorer, categories):
            if isinstance(outputs, Outputs):
                outputs = outputs._replace(calibration=calibration)
                if task in self.intake.endings:
                    draws = self.logits(torch.from_numpy(outputs.draws), task, likelihood)
                    outputs = outputs._replace(draws=draws.numpy())
            scorer.add_outputs(outputs)
            if isinstance(outputs, DeferredOutputs):
                parts.append(outputs)
            else:
                parts.append(likelihood._summarise(outputs))
                scale = outputs.interval_scale
        if not any(isinstance(part, DeferredOutputs) for part in parts):
            return Prediction(_joined(parts, likelihood), scale, scorer.finished())
        labels = [p.labels if isinstance(p, DeferredOutputs) else p["labels"] for p in parts]
        later = partial(_joined, parts, likelihood._snapshot())
        return DeferredPrediction(later, scale, scorer.finished(), labels=np.concatenate(labels))

    def _outputs(
        self,
        rows: Inputs,
        shape: Shape,
        columns: list[str] | None,
        samples: int,
        seed: int,
        task: TaskKey,
        scorer: Scorer,
        categories: Categories | None,
    ) -> Iterator[Outputs | DeferredOutputs]:
        axis = last_layers_axis(self.caller.model, shape) if len(shape) > 1 else None
        if not len(rows):
            yield Outputs(np.zeros((1, 0, *shape)), last_layers_axis=axis)
        stochastic = self.stochastic
        samples = samples if stochastic else 1
        size = self.route.rows_at_once(samples)
        if scorer.wants_rows and len(rows) and self.reader.needs_features(rows):
            size = min(size, rows_in_one_pass(rows))
        if len(shape) > 1:
            size = max(1, min(size, _POSITIONS_AT_ONCE // (samples * math.prod(shape))))
        for start in range(0, len(rows), size):
            try:
                with self.record.lock.interruptible():
                    x = self.intake.clean_inputs(rows[start : start + size], columns)
                    route = self.route
                    if categories is not None and isinstance(route, HeadRoute):
                        route = route.reading(categories.rows(slice(start, start + size)))
                    outputs = self._sample(route, self.features(x), samples, seed, task, scorer)
                    if self.front is not None:
                        outputs = self.front.finish(x, outputs)
                if isinstance(outputs, Outputs):
                    _check_finite(outputs.draws)
                    outputs = outputs._replace(stochastic=stochastic, last_layers_axis=axis)
            except BadRowError as error:
                raise error.located(start) from None
            yield outputs

    def _trained_elsewhere(self) -> bool:
        """An optimizer leaves no steps on the record, but it does move a head's means off zero."""
        return not self.record.steps and any(g.mu.any() for g in self._gaussians)

    def _sample(
        self, route: Route, x: Inputs, samples: int, seed: int, task: TaskKey, scorer: Scorer
    ) -> Outputs | DeferredOutputs:
        """Draw outputs, and give the scorer the same rows as the sketch sees them."""
        if not scorer.wants_rows:
            return route.sample(x, samples, seed, task)
        if not self.reader.needs_features(x):
            scorer.add(self.reader.rows(x, task))
            return route.sample(x, samples, seed, task)
        if self.stochastic:
            with extra_pass(lambda: scorer.add(self.reader.rows(x, task))):
                return route.sample(x, samples, seed, task)
        tap = FeatureTap(self.caller.model, len(x))  # the one pass is at the means already
        with tap.reading():
            outputs = route.sample(x, samples, seed, task)
        scorer.add(tap.features)
        return outputs

    def _route(self) -> Route:
        stack, head = self.structure.stack, self.structure.head
        if isinstance(stack, Stack):
            return StackRoute(stack, self.coder)
        if head is not None and self.coder is not None:
            return HeadRoute(head, self.coder)
        return ModuleRoute(self.caller, self.intake)

    def _read_layout(self) -> list[int]:
        """This runs at every live step, hence loops that stay inside the interpreter's C code."""
        return [
            0 if self.structure.head is None else self.structure.head.out_features,
            *map(id, itertools.chain(*self._tables)),
            *map(Tensor.data_ptr, self.tensors),
            *map(Tensor.numel, self.tensors),
            *map(_requires_grad, self.tensors),
        ]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a copied or pickled model is prepared anew


def prepare(model: nn.Module) -> PreparedModel:
    """The model's prepared form, which it keeps until it changes. The caller has its turn."""
    prepared: PreparedModel | None = vars(model).get(_ATTRIBUTE)
    if prepared is None or not prepared.caller.serves(model) or not prepared.is_current():
        prepared = vars(model)[_ATTRIBUTE] = PreparedModel(model)
    return prepared


def _joined(parts: list[Fields | DeferredOutputs], likelihood: Likelihood) -> Fields:
    found = [
        likelihood._summarise(part.resolve()) if isinstance(part, DeferredOutputs) else part
        for part in parts
    ]
    if len(found) == 1:
        return found[0]
    return {name: np.concatenate([fields[name] for fields in found]) for name in found[0]}


def _check_finite(draws: np.ndarray) -> None:
    if not np.isfinite(draws).all():
        finite = np.isfinite(draws).all(0).reshape(draws.shape[1], -1).all(1)
        fault = "overflows the model's output: is its scale too large?"
        raise BadRowError(int(finite.argmin()), fault)
