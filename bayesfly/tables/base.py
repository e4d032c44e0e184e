"""What the estimators share: the warm-up, the learner, uncertainty and checkpoints."""

import weakref
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from bayesfly.common import checks
from bayesfly.common.turns import Turns
from bayesfly.inference.checkpoint import container, snapshot
from bayesfly.inference.prepared.intake import Rows
from bayesfly.inference.training.learner import Learner
from bayesfly.likelihoods.entropy import Uncertainty
from bayesfly.likelihoods.prediction import Prediction
from bayesfly.models.fly import FlyModel
from bayesfly.tables import columns

_MAX_WARM_UP = 2**20
_ROWS_A_TURN = 1024  # few enough for Ctrl-C not to wait long
_NOT_OF_THE_MODEL = ("N", "warm_up", "random_state")
_locks: "weakref.WeakKeyDictionary[Any, Turns]" = weakref.WeakKeyDictionary()


class FlyEstimator(BaseEstimator, ABC):
    """A `FlyModel` behind a table's columns. A subclass says what its targets are."""

    N: float | None
    warm_up: int
    random_state: Any
    learner_: Learner
    extra_: Any
    n_samples_seen_: int
    _seed: int
    _columns: columns.Columns
    _held_x: np.ndarray
    _held_y: np.ndarray

    @abstractmethod
    def partial_fit(self, X: Any, y: Any) -> Self: ...

    def fit(self, X: Any, y: Any) -> Self:
        """Start afresh and learn from the rows in order. If they are refused, nothing is lost."""
        fresh = type(self)(**self.get_params(deep=False)).partial_fit(X, y)
        with self._turns:
            self.__dict__.pop("feature_names_in_", None)
            self.__dict__.update(vars(fresh))
        return self

    def uncertainty(self, X: Any) -> Uncertainty:
        """Each row's ``total``, ``aleatoric`` and ``epistemic`` entropy, in nats."""
        found = self._predict(X)
        return Uncertainty(found.total, found.aleatoric, found.epistemic)

    def novelty(self, X: Any) -> np.ndarray:
        """The head's best score for unfamiliar rows. Higher is less familiar."""
        return self._predict(X).novelty.astype(np.float64)

    def score_samples(self, X: Any) -> np.ndarray:
        """Minus `novelty`: as everywhere in scikit-learn, lower is more abnormal."""
        return -self.novelty(X)

    @property
    def compartment_weights_(self) -> dict[float, float]:
        """For each compartment's window, its present share of the prediction."""
        head, window = self._model.head, self.learner_.rule.window
        return dict(zip(head.windows(window), head.weights.tolist(), strict=True))

    def save(self, path: container.FilePath, extra: Any = None) -> None:
        """Write a checkpoint with the scale and all names, for `bayesfly.load`."""
        with self._turns:
            check_is_fitted(self)
            state = self.learner_.trainer.state
            contents, tensors = snapshot.take(state, self.extra_ if extra is None else extra)
            seeded = isinstance(self.random_state, int | np.integer | None)
            own = {
                "parameters": self.get_params() | ({} if seeded else {"random_state": self._seed}),
                "feature_names": getattr(self, "feature_names_in_", None),
                "columns": self._columns.names,
            }
            contents |= {"kind": "estimator", "estimator": snapshot.plain(own | self._describe())}
            arrays = self._columns.centre, self._columns.gain, self._held_x, self._held_y
            for name, array in zip(("centre", "gain", "held_x", "held_y"), arrays, strict=True):
                tensors[f"estimator/{name}"] = torch.from_numpy(array)
            container.write(path, contents, tensors)

    @classmethod
    def restore(
        cls, learner: Learner, own: dict[str, Any], tensors: dict[str, torch.Tensor]
    ) -> Self:
        new = cls(**own["parameters"])
        new._adopt(learner)
        new.extra_, new.n_features_in_ = learner.extra, new._model.expansion.in_features
        names = ("centre", "gain", "held_x", "held_y")
        centre, gain, new._held_x, new._held_y = (tensors[f"estimator/{n}"].numpy() for n in names)
        new._columns = columns.Columns(own["columns"], centre, gain)
        if own["feature_names"] is not None:
            new.feature_names_in_ = np.array(own["feature_names"], dtype=object)
        new._recall(own)
        return new

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "learner_")

    @abstractmethod
    def _describe(self) -> dict[str, Any]:
        """What a checkpoint has to hold of the targets, and the counters."""

    @abstractmethod
    def _recall(self, own: dict[str, Any]) -> None:
        """Undo `_describe`."""

    @abstractmethod
    def _learn(self, x: np.ndarray, y: np.ndarray, again: bool) -> None:
        """Learn standardised rows. ``again`` says that they were learned on an earlier scale."""

    @property
    def _turns(self) -> Turns:
        """Its own lock, since the model is replaced during the warm-up."""
        return _locks.get(self) or _locks.setdefault(self, Turns())

    @property
    def _model(self) -> FlyModel:
        model = self.learner_.model
        assert isinstance(model, FlyModel)
        return model

    @property
    def _warming(self) -> bool:
        return len(self._held_y) == self.n_samples_seen_ < self.warm_up

    def _next_rescale(self) -> int:
        return min(1 << self.n_samples_seen_.bit_length(), self.warm_up)

    def _read(self, X: Any) -> tuple[np.ndarray, columns.Columns]:
        return columns.read(self, X, self._columns if self.__sklearn_is_fitted__() else None)

    def _begin(self, found: columns.Columns, no_targets: np.ndarray) -> None:
        checks.count("warm_up", self.warm_up, maximum=_MAX_WARM_UP)
        if self.random_state is None:
            self._seed = checks.draw_seed(None)
        else:
            self._seed = int(check_random_state(self.random_state).randint(2**31))
        self._columns, self.n_samples_seen_, self.extra_ = found, 0, None
        self._held_x, self._held_y = np.zeros((0, len(found.centre))), no_targets
        self._restart(1)

    def _restart(self, outputs: int) -> None:
        given = self.get_params(deep=False)
        options = {name: value for name, value in given.items() if name not in _NOT_OF_THE_MODEL}
        model = FlyModel(len(self._columns.centre), outputs, seed=self._seed, **options)
        window: dict[str, Any] = {} if self.N is None else {"N": self.N}
        self._adopt(Learner(model, seed=self._seed, **window))

    def _adopt(self, learner: Learner) -> None:
        learner.trainer.scale.watching = False  # the scale is this class's business
        self.learner_ = learner

    def _feed(self, x: np.ndarray, y: np.ndarray) -> None:
        """Learn clean rows, in pieces that end where the warm-up rescales."""
        while len(x):
            with self._turns:
                size = (
                    self._next_rescale() - self.n_samples_seen_ if self._warming else _ROWS_A_TURN
                )
                self._take(x[:size], y[:size])
            x, y = x[size:], y[size:]

    def _take(self, x: np.ndarray, y: np.ndarray) -> None:
        self._learn(self._columns.standardised(x), y, again=False)
        rescale = self._warming and self.n_samples_seen_ + len(y) == self._next_rescale()
        if self._warming:
            self._held_x, self._held_y = np.r_[self._held_x, x], np.r_[self._held_y, y]
        self.n_samples_seen_ += len(y)
        if rescale:
            self._columns.rescale(self._held_x)
            self._restart(self._model.n_classes)
            self._learn(self._columns.standardised(self._held_x), self._held_y, again=True)
        if not self._warming and len(self._held_y):
            self._held_x, self._held_y = self._held_x[:0].copy(), self._held_y[:0].copy()

    def _steps(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """One step a row. Returns the loss and the hit of what each would have predicted."""
        trainer = self.learner_.trainer
        with trainer.turns:
            return trainer.learn(trainer.engines(), Rows(x, y, (self._model.n_classes,)), 1)

    def _predict(self, X: Any) -> Prediction:
        with self._turns:
            check_is_fitted(self)
            return self.learner_.predict(self._columns.standardised(self._read(X)[0]))
