"""Hold a prediction against the model's sketch, for its ``ood_score``, sets and intervals."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from bayesfly.likelihoods import prediction
from bayesfly.likelihoods.outputs import DeferredOutputs, Outputs
from bayesfly.likelihoods.prediction import Fields
from bayesfly.ood.detector import InputSketch
from bayesfly.ood.ranks import UNDECIDED

# A large call to `predict` only copies its rows, since many callers never read the score.
_DEFERRED_FROM_ROWS, _DEFERRED_BYTES = 128, 2**26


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
        """Note what kind of confidence the prediction has.

        A head may work out the probabilities itself. If it only corrects those of the draws, the
        stream's confidences come from before that correction, and so these have to as well.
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
        error_chance = None if probs is None else 1 - probs.max(1)
        return self._ranks.score(measures, error_chance, self._calibrated)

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
    """The scorer of a step's prediction. It costs nothing if that is dropped unread.

    Attributes:
        catch_up: Until `read` has been called, a function that has it called.
        outputs: Those of the step.
    """

    catch_up: Callable[[], None] | None = None
    outputs: Outputs | None = None
    _scorer: Scorer

    def read(
        self, sketch: InputSketch | None, gain: np.ndarray | None, rows: np.ndarray | None
    ) -> None:
        """Hold the step's rows against the sketch from just before it."""
        scorer = Scorer(sketch, gain, 0)
        scorer.add(rows)
        self._scorer, self.catch_up = scorer.finished(), None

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
        if (catch_up := self.catch_up) is not None:
            catch_up()
        if self.outputs is not None:
            self._scorer.add_outputs(self.outputs)
            self.outputs = None
        return self._scorer


def _mean(outputs: Outputs) -> np.ndarray:
    probs = torch.from_numpy(outputs.draws).softmax(2).numpy()
    return probs.mean(0)
