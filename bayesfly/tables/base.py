"""What the estimators share: reading rows, the pipeline behind them, and uncertainty."""

import copy
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from bayesfly.common import checks
from bayesfly.common.batch import BadInputError, Batch
from bayesfly.common.lock import ModelLock
from bayesfly.common.state import State
from bayesfly.inference.checkpoint import container, parts
from bayesfly.inference.training.learner import Learner
from bayesfly.inference.training.state import LearnerState
from bayesfly.likelihoods.entropy import Uncertainty
from bayesfly.likelihoods.noise import SAMPLES
from bayesfly.likelihoods.prediction import Prediction
from bayesfly.tables import feeding, forgetting
from bayesfly.tables.columns.layout import ParsedRows, stack
from bayesfly.tables.columns.reader import Input
from bayesfly.tables.feeding import LONG_HORIZON, WEIGHTS
from bayesfly.tables.learner import TableLearner
from bayesfly.tables.reports.explanation import Explainer, Explanation
from bayesfly.tables.reports.health import Health, health
from bayesfly.tables.stream import Stream

KINDS: dict[str, Any] = {}  # the estimators, by the names under which they are stored
_locks: "weakref.WeakKeyDictionary[Any, ModelLock]" = weakref.WeakKeyDictionary()


class Targets(Protocol):
    """Those of one call."""

    length: int
    outputs: int  # with which a model begins

    def check(self, stream: Stream, counted: np.ndarray) -> int:
        """The outputs that the ``counted`` rows need. It may refuse, and changes nothing."""

    def take(self, stream: Stream) -> np.ndarray:
        """As the pipeline takes them. Nothing can be refused after this."""

    def known(self, stream: Stream, counted: np.ndarray) -> np.ndarray:
        """The same for the ``counted`` rows, which must be such as it has learned."""


class FlyEstimator(BaseEstimator, ABC):
    """A `FlyModel` behind a table's columns. A subclass says what its targets are."""

    extra_: Any
    _regression: ClassVar[bool]
    _stored_as: ClassVar[str]
    _stream: Stream | None = None  # all that has been learned

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        KINDS.setdefault(cls._stored_as, cls)

    def _refit(self, learn: Callable[[Self], object]) -> Self:
        """Have a fresh estimator learn, and take over what it knows. A refusal loses nothing."""
        fresh = type(self)(**self.get_params(deep=False))
        _locks[fresh] = self._lock
        learn(fresh)
        if fresh._stream is None:
            raise ValueError("fit needs at least one row with a weight above zero, and got 0")
        with self._lock:
            self._stream, self.extra_ = fresh._stream, None
        return self

    def encode(self, X: Any) -> Batch:
        """The rows as ``learner_`` takes them: standardised numbers, and units for categories."""
        with self._lock:
            return self._fitted().pipeline.encoder.transform(X)

    def learn_one(self, x: Any, y: Any, sample_weight: float | None = None) -> None:
        """Learn from one dict and its label or target."""
        with self._lock:
            stream, hit, weight, plain = self._stream, None, 1.0, True
            if sample_weight is not None:
                weight = sample_weight
                plain = isinstance(weight, (float, int)) and WEIGHTS[0] <= weight <= WEIGHTS[1]
            if stream and plain and (target := self._plain_target(stream, y)) is not None:
                if not stream.checked:
                    self._follow_parameters(stream)
                hit = stream.pipeline.learn_one(x, target, weight)
            if stream is None or hit is None:
                self._learn_row(as_dict(x), y, sample_weight)
                return
            stream.drifted = None
            stream.hits += 0 if self._regression else hit

    def predict_one(self, x: Any) -> Any:
        """One dict's most probable label or its target. None before anything has been learned."""
        return self._lock.read(self._answer_of_one, x)

    def uncertainty(self, X: Any) -> Uncertainty:
        """Each row's ``total``, ``aleatoric`` and ``epistemic`` uncertainty.

        For classes they are entropies in nats, and in regression variances in the targets' units.
        """
        with self._lock:
            parts = self._predict(
                X, lambda found: np.stack([getattr(found, f) for f in Uncertainty._fields], 1)
            )
            return Uncertainty(*map(self._in_own_units, parts.swapaxes(0, 1)))

    def novelty(self, X: Any) -> np.ndarray:
        """The head's own score for unfamiliar rows. Higher is less familiar."""
        return self._predict(X, lambda found: found.novelty.astype(np.float64), scored=False)

    def ood_score(self, X: Any) -> np.ndarray:
        """The recommended score for unfamiliar rows, from 0 to 1, as `Prediction.ood_score`."""
        return self._each_block(X, lambda events: self._fitted().pipeline.ood_score(events))

    def score_samples(self, X: Any) -> np.ndarray:
        """Minus `ood_score`: as everywhere in scikit-learn, lower is more abnormal."""
        return -self.ood_score(X)

    def explain(self, X: Any) -> Explanation:
        """Each column's share of each row's answer. For classes, of the predicted one's log odds.

        The shares are Shapley values, against the values that each column has had in the stream.
        """
        with self._lock:
            stream = self._fitted()
            explainer, encoder = self._explainer(), stream.pipeline.encoder
            blocks = [
                encoder.columns.layout.missing_rows(0),
                *encoder.blocks(X, type(self).__name__),
            ]
            return explainer.explain(blocks, stream.flat)

    @property
    def feature_importances_(self) -> np.ndarray:
        """The mean size of each column's share, in the order of `explain`. They sum to 1."""
        with self._lock:
            try:
                return self._explainer().importances()
            except BadInputError as error:
                raise AttributeError(str(error)) from None

    def monitor(self) -> Health:
        """The recent loss, coverage and share flagged, and the columns that have moved most."""
        with self._lock:
            pipeline = self._fitted().pipeline
            return health(pipeline.monitor, pipeline.encoder)

    def forget(self, X: Any, y: Any, *, sample_weight: Any = None) -> Self:
        """Take back rows, given as they were learned. Only the full head can.

        If any is refused, none is forgotten.
        """
        with self._lock:
            stream = self._fitted()
            forgetting.check(pipeline := stream.pipeline)
            rows, targets = self._input(X, y), self._targets(y)
            weights = _weights_of(rows, targets, sample_weight)
            if (counted := np.flatnonzero(weights)).size:
                events = stack(
                    [block for _, block in rows.blocks(stream.columns, pipeline.seen, False)]
                )
                known = targets.known(stream, counted)
                forgetting.forget(pipeline, events.rows(counted), known, weights[counted])
        return self

    @property
    def drift_detected(self) -> bool:
        """Whether the latest call that learned met errors that had risen beyond chance."""
        return self._stream is not None and self._lock.read(Stream.has_drifted, self._stream)

    @property
    def compartment_weights_(self) -> dict[float, float]:
        """For each of the head's memory windows, how far it is trusted at present."""
        with self._lock:
            return self._fitted().pipeline.head._window_weights(self.learner_.rule.window)

    @property
    def learner_(self) -> Learner:
        with self._lock:
            stream = self._fitted()
            stream.pipeline.share_target_scale()
            stream.pipeline.model._meaning = stream.pipeline.encoder.meaning(list(stream.numbers))
            return stream.pipeline.learner

    @property
    def n_samples_seen_(self) -> int:
        return self._fitted().pipeline.seen

    @property
    def n_features_in_(self) -> int:
        """The number of columns that it has seen."""
        columns = self._fitted().columns
        return len(columns.names) or columns.width

    @property
    def feature_names_in_(self) -> np.ndarray:
        """Their names, if they have any."""
        columns = self._fitted().columns
        if not columns.named_by_text:
            raise AttributeError("the columns that this estimator has learned have no names")
        return np.array(columns.names, dtype=object)

    def save(self, path: container.FilePath, extra: Any = None) -> None:
        """Write a checkpoint with the scale and all names, for `bayesfly.load`."""
        with self._lock:
            stream, extra = self._fitted(), self.extra_ if extra is None else extra
            stream.pipeline.share_target_scale()
            stream.change(self.get_params(deep=False))
            own = {
                "kind": "estimator",
                "estimator": stream.state_dict() | {"class": self._stored_as},
            }
            parts.write(path, stream.pipeline.learner._state_dict(extra) | own, self)
            self.extra_ = extra

    @classmethod
    def _from_state_dict(cls, state: State, model: Any, learner: LearnerState) -> Self:
        parameters = state["parameters"]
        if isinstance(parameters["head"], dict):  # a class, not a name
            parameters["head"] = type(model.head)
        new, bound = cls(**parameters), TableLearner._from_state(model, learner)
        parameters = new.get_params(deep=False)
        new._stream = Stream.from_state_dict(state, parameters, cls._regression, bound, new._lock)
        new.extra_ = learner.extra
        return new

    def __sklearn_is_fitted__(self) -> bool:
        return self._stream is not None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if self._stream is not None and name in self._get_param_names():
            self._stream.checked = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy, so that what is pickled is the state between two steps."""
        with self._lock:
            state = dict(super().__getstate__())
            if self._stream is not None:
                self._stream.pipeline.share_target_scale()
            return state | {"_stream": copy.deepcopy(self._stream)} if self._stream else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._stream is not None:
            scales = self._stream.pipeline.encoder.scales
            if not scales.flags.writeable:  # mapped from a file by joblib
                self._stream = copy.deepcopy(self._stream)
            self._stream.pipeline.adopt(self._stream.pipeline.learner, self._lock)

    @property
    def _lock(self) -> ModelLock:
        """One lock for the estimator and its model, which the warm-up replaces."""
        if (stream := self._stream) is not None:
            return stream.pipeline.lock
        return _locks.get(self) or _locks.setdefault(self, ModelLock())

    def _fitted(self) -> Stream:
        if self._stream is None:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet: it has learned no row"
            )
        return self._stream

    def _input(self, X: Any, y: Any) -> Input:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        return Input(X, type(self).__name__)

    def _learn(
        self,
        rows: Input,
        targets: Targets,
        sample_weight: Any,
        whole: bool,
    ) -> None:
        """Learn a call's rows, a block at a time. ``whole`` says that they are all, as in `fit`."""
        weights = _weights_of(rows, targets, sample_weight)
        if not weights.any():
            return
        with self._lock:
            stream = self._stream
            if stream is None:
                parameters = self.get_params(deep=False)
                stream, blocks = Stream.begin(
                    rows, parameters, self._regression, targets.outputs, self._lock
                )
            else:
                if not stream.checked:
                    self._follow_parameters(stream)
                blocks = rows.blocks(stream.columns, stream.pipeline.seen, learning=True)
            stream.pipeline.check_weights(weights)
            outputs = targets.check(stream, np.flatnonzero(weights))
            blocks = feeding.with_room(stream, blocks, outputs)
            y = targets.take(stream)
            if whole:
                blocks, y, weights = feeding.arranged(stream, blocks, y, weights)
            horizon = max(rows.length, whole * LONG_HORIZON)
            feed = feeding.feed(stream, rows, blocks, y, weights, horizon)
            more = next(feed, False)
            while more and not stream.pipeline.seen:  # rows of no weight
                more = next(feed)
            if self._stream is None:
                self._stream, self.extra_ = stream, None
        while more:
            with self._lock:
                more = next(feed, False)
        stream.warn_of_ambiguous_text()

    def _explainer(self) -> Explainer:
        pipeline = self._fitted().pipeline
        pipeline.monitor.catch_up()
        return Explainer(pipeline.encoder, pipeline.monitor.histograms, pipeline.means)

    @abstractmethod
    def _targets(self, y: Any) -> Targets:
        """Those of one call, checked."""

    @abstractmethod
    def _plain_target(self, stream: Stream, y: Any) -> float | None:
        """A known label's number, or one clean target. None if it needs a closer look."""

    @abstractmethod
    def _learn_row(self, x: Mapping[Any, Any], y: Any, weight: Any) -> None:
        """`partial_fit` on one row."""

    def _follow_parameters(self, stream: Stream) -> None:
        stream.checked = True
        if ignored := stream.change(self.get_params(deep=False)):
            checks.warn(
                f"{' and '.join(ignored)} cannot change now that the model is built, so "
                "learning goes on as before. Call fit to start afresh with the new value."
            )

    def _predict(
        self,
        X: Any,
        read: Callable[[Prediction], np.ndarray],
        samples: int = SAMPLES,
        scored: bool = True,
    ) -> np.ndarray:
        return self._each_block(
            X, lambda events: read(self._fitted().pipeline.predict(events, samples, scored))
        )

    def _each_block(self, X: Any, function: Callable[[ParsedRows], np.ndarray]) -> np.ndarray:
        """All under the lock, so that all answers come from the same state."""
        with self._lock:
            stream = self._fitted()
            stream.pipeline.share_target_scale()
            blocks, layout = (
                stream.pipeline.encoder.blocks(X, type(self).__name__),
                stream.columns.layout,
            )
            if parts := [function(events) for events in blocks]:
                return np.concatenate(parts)
            return function(layout.missing_rows(1))[:0]

    @abstractmethod
    def _means(self, X: Any) -> np.ndarray:
        """Probabilities in the order of the classes' numbers, or targets, (rows, outputs)."""

    @abstractmethod
    def _answer_of_one(self, x: Any) -> Any:
        """`predict_one`, under the lock."""

    def _in_own_units(self, uncertainty: np.ndarray) -> np.ndarray:
        return uncertainty

    def _means_of_row(self, x: Any) -> list[float]:
        return self._means([as_dict(x)])[0].tolist()


def _weights_of(rows: Input, targets: Targets, sample_weight: Any) -> np.ndarray:
    if rows.length != (length := targets.length):
        raise ValueError(f"X and y differ in length: {rows.length} rows, and {length} labels")
    return feeding.clean_weights(sample_weight, length)


def as_dict(x: Any) -> Mapping[Any, Any]:
    """One row: a dict, or a row of a pandas table."""
    if isinstance(x, Mapping):
        return x
    if getattr(x, "ndim", None) == 1 and hasattr(x, "to_dict"):
        return dict(x.to_dict())
    raise TypeError(f"x must be a dict from column names to values, got {type(x).__name__}")
