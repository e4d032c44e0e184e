"""A model as training and prediction both see it: built once, and again when the model changes."""

import itertools
import math
import operator
import weakref
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from bayesfly.common.batch import BadInputError, Batch, Bundle, Inputs, Shape, TaskKey
from bayesfly.inference.prepared.calling import Caller, own_randomness
from bayesfly.inference.prepared.features import FeatureTap
from bayesfly.inference.prepared.frozen_encoder import FrozenEncoder
from bayesfly.inference.prepared.validation import Validator
from bayesfly.likelihoods.base import Likelihood
from bayesfly.likelihoods.outputs import Calibration
from bayesfly.models.codes import compiled_search
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.multihead import MultiHead
from bayesfly.models.passes import sampling
from bayesfly.models.scaling import Scaler
from bayesfly.models.structure import placement, recognise, scaled_layers
from bayesfly.models.training_state import training_state

_ATTRIBUTE = "_bayesfly_prepared"
_TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_MOST_RAW = 1024  # numbers in a general module's input, beyond which its features are sketched
_VALUES_AT_ONCE = 2**23  # of input, since frozen layers' activations are kept between the passes
_requires_grad = operator.attrgetter("requires_grad")


class PreparedModel:
    """All that follows from a model's structure. It holds nothing that has been learned.

    Rows go through ``validator``, then `features`, and then to a backend.

    Attributes:
        caller: Runs the module itself.
        training: The model's `TrainingState`, with its clock, lock and OOD detector.
        structure: The parts that have fast paths.
        encoder: The frozen layers in front of a fly model, if there are any.
        gaussians: Those that a prediction draws from.
    """

    def __init__(self, model: nn.Module) -> None:
        self.caller = Caller(weakref.ref(model), *placement(model))
        self.training = training_state(model)
        self.structure = structure = recognise(model)
        self.encoder = FrozenEncoder(self.caller, structure) if structure.has_encoder else None
        self.validator = Validator(self.caller, structure, self.encoder)
        # Scales and a layer each, since holding the network itself would keep it alive.
        ends = {
            name: (training_state(network).scales, layer)
            for name, (network, layer) in scaled_layers(model, structure).items()
        }
        self.scaler = Scaler(ends, self.training.detector, structure.closed_form)
        trained = structure.head or model
        self.gaussians = [m for m in trained.modules() if isinstance(m, GaussianParameter)]
        self._gain: np.ndarray | None = None

        # A head that learns by itself looks after its own buffers.
        own = structure.head._buffers if structure.head and structure.closed_form else None
        found = (getattr(module, name) for module in model.modules() for name in _TABLES)
        tables = [table.values() for table in found if table is not own]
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
        return self.structure.closed_form or any(g.stochastic for g in self.gaussians)

    def features(self, batch: Batch, size: int = 1) -> Batch:
        """What the trained part of the model reads of clean rows, in steps of ``size``."""
        if self.encoder is None:
            return batch
        with self.training.lock.interruptible():
            return batch._replace(x=self.encoder.features(batch.x, size))

    def with_categories(self, batch: Batch) -> Batch:
        """A table's categories become further inputs, unless the head reads them itself."""
        categories, head, expansion = (
            batch.categories,
            self.structure.head,
            self.structure.expansion,
        )
        if categories is None or (head is not None and head._reads_categories):
            return batch
        x = batch.x
        if expansion is not None and expansion._category_inputs is not None:
            x = expansion._category_inputs.joined(x, categories)
        elif categories.units.size and categories.units.any():
            raise BadInputError("this batch has categories, and the model has learned none")
        return Batch(x, batch.y, batch.weight, None, batch.task, batch.columns)

    def calibration(self) -> Calibration | None:
        return None if self.structure.head is None else self.structure.head._calibration()

    def logits(self, outputs: Tensor, task: TaskKey, likelihood: Likelihood) -> Tensor:
        """Undo the softmax or sigmoid that the model ends in, if the likelihood applies its own."""
        if not likelihood._reads_logits or (ending := self.validator.endings.get(task)) is None:
            return outputs
        limits = torch.finfo(outputs.dtype)
        logs = outputs.clamp_min(limits.tiny).log()
        if ending == "softmax" and likelihood._shift_invariant:
            return logs
        return logs - (1 - outputs).clamp_min(limits.eps / 2).log()

    def check(self, likelihood: Likelihood) -> None:
        """Refuse a likelihood that the model's head cannot serve."""
        if self.structure.head is not None:
            self.structure.head._check(likelihood)

    def check_learning(self, likelihood: Likelihood, y: np.ndarray, outputs: Shape) -> None:
        if self.structure.head is None:  # a head may start with one class, and grow
            likelihood._check_outputs(outputs)
        if self.encoder is not None:
            self.encoder.check_targets(y)

    def task_of(self, named: TaskKey, own: TaskKey) -> TaskKey:
        """The head for rows that bring a task of their own, which only a `MultiHead` heeds."""
        return own if named is None and isinstance(self.caller.model(), MultiHead) else named

    def sketches_features(self, x: Inputs) -> bool:
        """Whether the OOD detector holds the model's features of such rows, and not the rows."""
        if self.structure.widths is not None:
            return False
        if not isinstance(x, np.ndarray) or x.dtype.kind != "f":
            return True
        width, sketch = math.prod(x.shape[1:]), self.training.sketch
        return width > _MOST_RAW if sketch is None else sketch.of_features or sketch.width != width

    def sketched(self, batch: Batch) -> np.ndarray | None:
        """The rows as the detector holds them. Features take a pass of their own, at the means."""
        x, caller = batch.x, self.caller
        if self.sketches_features(x):
            tap = FeatureTap(caller.model(), len(x))
            with caller.evaluating(), own_randomness(caller.device) as reseed, tap.reading():
                reseed(0, 0)
                with sampling(False), compiled_search():
                    caller(x, batch.task)
            return tap.features
        return self.input_transform()(x)

    def input_transform(self) -> Callable[[np.ndarray], np.ndarray]:
        """What `sketched` does to inputs, under the present scale and columns."""
        expansion = self.structure.expansion
        inputs = None if expansion is None else expansion._category_inputs
        return partial(_transformed, inputs.numbers if inputs else None, self.scaler.applied)

    @property
    def gain(self) -> np.ndarray | None:
        """An expansion's factor for each `sketched` feature, under which no unit matters."""
        expansion = self.structure.expansion
        if (
            expansion is None
            or expansion._category_inputs is not None
            or self.scaler.applied is not None
        ):
            return None
        if self._gain is not None:
            return self._gain
        found = expansion.gain.float().numpy(force=True)
        self._gain = (
            found if found.ctypes.data == expansion.gain.data_ptr() else None
        )  # a view stays true
        return found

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
    """The model's prepared form, which it keeps until it changes. The caller holds its lock."""
    prepared: PreparedModel | None = vars(model).get(_ATTRIBUTE)
    if prepared is None or prepared.caller.model() is not model or not prepared.is_current():
        prepared = vars(model)[_ATTRIBUTE] = PreparedModel(model)
    return prepared


def rows_in_one_pass(x: Inputs) -> int:
    """As many as a general module takes at once."""
    values = sum(math.prod(part.shape[1:]) for part in (x.arrays if isinstance(x, Bundle) else [x]))
    return max(1, _VALUES_AT_ONCE // max(values, 1))


def _transformed(columns: np.ndarray | None, scale: np.ndarray | None, x: np.ndarray) -> np.ndarray:
    x = x.reshape(len(x), math.prod(x.shape[1:])) if columns is None else x[:, columns]
    if scale is not None and scale.shape[1] == x.shape[1]:
        x = (x - scale[0]) * scale[1]
    return np.ascontiguousarray(x, np.float32)
