"""Feed a model's sketch of its inputs, and read `Prediction.ood_score` from it."""

import copy
import math
from functools import cached_property
from typing import Any

import numpy as np
import torch

from bayesfly.common.inputs import Bundle, Inputs, TaskKey
from bayesfly.inference.prepared.calling import Caller, own_randomness
from bayesfly.inference.prepared.codes import fused_search
from bayesfly.inference.prepared.features import FeatureTap
from bayesfly.inference.prepared.module_route import _VALUES_AT_ONCE
from bayesfly.inference.prepared.scaler import Scaler
from bayesfly.inference.prepared.structure import Structure
from bayesfly.likelihoods import prediction
from bayesfly.likelihoods.outputs import DeferredOutputs, Outputs
from bayesfly.likelihoods.prediction import Fields
from bayesfly.models.passes import sampling
from bayesfly.models.training_state import TrainingState, training_state
from bayesfly.ood.ranks import UNDECIDED
from bayesfly.ood.sketch import InputSketch

_MOST_RAW = 1024  # numbers in a general module's input, beyond which its features are sketched
# Reading features costs a forward pass. So it is done at every fourth step, and later more rarely.
_EARLY_ROWS, _EARLY_PERIOD, _LATE_PERIOD = 16_384, 4, 16
# A large call to `predict` only copies its rows, since many callers never read the score.
_DEFERRED_FROM_ROWS, _DEFERRED_BYTES = 128, 2**26


class Reader:
    """Finds the rows that a model's sketch holds: its inputs, or else its own features."""

    def __init__(self, caller: Caller, structure: Structure, scaler: Scaler) -> None:
        self._scaler = scaler
        self._caller, self._record = caller, training_state(caller.model)
        self._is_general = structure.widths is None and structure.expansion is None
        self._expansion = structure.expansion
        self._gain: np.ndarray | None = None

    @property
    def gain(self) -> np.ndarray | None:
        """An expansion's factor for each feature, under which no column's unit matters."""
        if self._scaler.applied is not None:  # `rows` has applied it
            return None
        if self._expansion is None or self._expansion._category_inputs is not None:
            return None
        if self._gain is not None:
            return self._gain
        gain = self._expansion.gain
        found = gain.float().numpy(force=True)
        self._gain = found if found.ctypes.data == gain.data_ptr() else None  # a view stays true
        return found

    def needs_features(self, x: Inputs) -> bool:
        if not self._is_general:
            return False
        if not isinstance(x, np.ndarray) or x.dtype.kind != "f":
            return True
        width, sketch = math.prod(x.shape[1:]), self._record.sketch
        return width > _MOST_RAW if sketch is None else sketch.of_features or sketch.width != width

    def rows(self, x: Inputs, task: TaskKey) -> np.ndarray | None:
        """For features this takes a pass of its own, in evaluation mode and at the means."""
        if not self.needs_features(x):
            assert isinstance(x, np.ndarray)
            if self._expansion is not None and self._expansion._category_inputs is not None:
                x = x[:, self._expansion._category_inputs.numbers]
            x, scale = x if x.ndim == 2 else x.reshape(len(x), -1), self._scaler.applied
            if scale is not None and scale.shape[1] == x.shape[1]:
                x = (x - scale[0]) * scale[1]
            return np.ascontiguousarray(x, np.float32)
        caller, tap = self._caller, FeatureTap(self._caller.model, len(x))
        with caller.evaluating(), own_randomness(caller.device) as reseed, tap.reading():
            reseed(0, 0)
            with sampling(False), fused_search():
                caller(x, task)
        return tap.features

    def period(self, batch: int) -> int:
        """Features are read at each step whose number is a multiple of this."""
        early = self._record.steps // _LATE_PERIOD * _LATE_PERIOD * batch < _EARLY_ROWS
        return _EARLY_PERIOD if early else _LATE_PERIOD


def rows_in_one_pass(x: Inputs) -> int:
    """As many as a general module takes without cutting them, so that one pass has all features."""
    values = sum(math.prod(part.shape[1:]) for part in (x.arrays if isinstance(x, Bundle) else [x]))
    return max(1, _VALUES_AT_ONCE // max(values, 1))


class Scorer(prediction.Scorer):
    """Gathers the rows of one prediction, and scores them against the sketch as it was then."""

    def __init__(self, sketch: InputSketch | None, gain: np.ndarray | None, rows: int) -> None:
        self._ranks = None if sketch is None else sketch.ranks()
        self._conformal = None if sketch is None else sketch.conformal
        self._targets = None if sketch is None else sketch.targets
        self._measures: list[np.ndarray] = []
        self._deferred: list[np.ndarray] = []
        self._uncalibrated: list[Outputs | np.ndarray] = []
        self._calibrated = False
        self._defers = (
            sketch is not None
            and rows >= _DEFERRED_FROM_ROWS
            and 4 * rows * sketch.width <= _DEFERRED_BYTES
        )
        self._sketch, self._gain = copy.deepcopy((sketch, gain)) if self._defers else (sketch, gain)

    @property
    def wants_rows(self) -> bool:
        return self._ranks is not None

    def add(self, rows: np.ndarray | None) -> None:
        if self._sketch is None or rows is None or rows.shape[1] != self._sketch.width:
            self._ranks = None
        elif self._defers:
            self._deferred.append(rows.copy())
        else:
            self._measures.append(self._sketch.measure(rows, self._gain))

    def add_outputs(self, outputs: Outputs | DeferredOutputs) -> None:
        """Note what kind of doubt the prediction has.

        A head may work out the probabilities itself. If it only corrects those of the draws, the
        stream's doubts come from before that correction, and so these have to as well.
        """
        if isinstance(outputs, DeferredOutputs):
            self._calibrated = True
        elif outputs.belief is not None:
            self._calibrated = outputs.belief.probs is not None
        elif self.wants_rows and outputs.calibration is not None:
            self._uncalibrated.append(outputs if outputs.draws.size < 4096 else _mean(outputs))

    def finished(self) -> "Scorer":
        """Let go of the model's live sketch."""
        if not self._defers:
            self._sketch = self._gain = None
        return self

    def __call__(self, fields: Fields) -> np.ndarray:
        if self._ranks is None:
            return super().__call__(fields)
        if not len(measures := self._all_measures):
            return np.zeros(0)
        probs = self._probs(fields)
        doubt = None if probs is None else 1 - probs.max(1)
        return self._ranks.score(measures, doubt, self._calibrated)

    def sets(self, fields: Fields, level: float) -> np.ndarray:
        probs = self._probs(fields)
        # Where classes come in turn, the latest rows are the easy ones, and speak for no others.
        in_turn = self._ranks is not None and not self._ranks.classes_are_mixed
        if probs is None or self._conformal is None or not self._conformal.seen or in_turn:
            return super().sets(fields, level)
        return self._conformal.sets(probs, level)

    def half_width(self, level: float) -> float:
        scale = None if self._conformal is None else self._conformal.interval_scale
        return (scale or super().half_width)(level)

    def excess(self, fields: Fields) -> np.ndarray | None:
        """An unfamiliar row's target may be anything that targets are, and more so further out."""
        mean, targets = fields["mean"], self._targets
        if self._ranks is None or targets is None or not len(self._all_measures):
            return None
        width = targets.sums.shape[1]
        if width not in (1, mean[0].size):  # the model has grown since
            return None
        share, reach = (part[:, None] for part in self._ranks.reach(self._all_measures))
        gaps = mean.reshape(len(mean), -1) - targets.mean
        return (share * (targets.variance * reach + gaps**2)).reshape(mean.shape)

    @cached_property
    def _all_measures(self) -> np.ndarray:
        measures = self._measures
        if self._sketch is not None and self._deferred:
            measures = [self._sketch.measure(rows, self._gain) for rows in self._deferred]
        return np.concatenate(measures) if measures else np.zeros(0)

    def _probs(self, fields: Fields) -> np.ndarray | None:
        """Each row's, of the kind that the stream's rows got."""
        if self._uncalibrated:
            parts = (_mean(p) if isinstance(p, Outputs) else p for p in self._uncalibrated)
            return np.concatenate(list(parts))
        probs = fields.get("probs")
        return probs if probs is not None and probs.ndim == 2 else None


class StepScorer(prediction.Scorer):
    """The scorer of a step's prediction. It costs nothing if that is dropped unread."""

    def __init__(
        self, record: TrainingState, gain: np.ndarray | None, rows: np.ndarray | None
    ) -> None:
        self._record: TrainingState | None = record
        self._gain, self._rows = gain, rows  # which must not be written to
        self._scorer: Scorer | None = None
        self.outputs: Outputs | None = None
        record.sketch_queue.show(self)

    def visit(self, sketch: InputSketch | None) -> None:
        scorer = Scorer(sketch, self._gain, 0)
        scorer.add(self._rows)
        self._scorer, self._record, self._rows = scorer.finished(), None, None

    def __call__(self, fields: Fields) -> np.ndarray:
        scorer = self._resolved()
        # The first step has no earlier row to rank against, and says neither yes nor no.
        return scorer(fields) if scorer.wants_rows else np.full(len(fields["total"]), UNDECIDED)

    def sets(self, fields: Fields, level: float) -> np.ndarray:
        return self._resolved().sets(fields, level)

    def excess(self, fields: Fields) -> np.ndarray | None:
        return self._resolved().excess(fields)

    def half_width(self, level: float) -> float:
        return self._resolved().half_width(level)

    def __getstate__(self) -> dict[str, Any]:
        self._resolved()
        return vars(self)

    def _resolved(self) -> Scorer:
        if (record := self._record) is not None:
            with record.lock:
                record.sketch_queue.current()
        assert self._scorer is not None
        if self.outputs is not None:
            self._scorer.add_outputs(self.outputs)
            self.outputs = None
        return self._scorer


def _mean(outputs: Outputs) -> np.ndarray:
    probs = torch.from_numpy(outputs.draws).softmax(2).numpy()
    return np.average(probs, 0, outputs.draw_weights)
