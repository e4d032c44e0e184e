"""A scikit-learn classifier for tables that keep arriving."""

import itertools
from collections.abc import Hashable
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from bayesfly.common import checks, inputs
from bayesfly.common.turns import Uninterrupted
from bayesfly.inference.checkpoint import container, snapshot
from bayesfly.inference.training.learner import Learner
from bayesfly.likelihoods.entropy import Uncertainty
from bayesfly.likelihoods.prediction import Prediction
from bayesfly.models.fly import WIDE, FlyModel
from bayesfly.models.heads.compartments import CompartmentHead
from bayesfly.models.standardise import centre_and_gain
from bayesfly.tables import labels as class_labels

_MAX_WARM_UP = 2**20
_FARTHEST = 1e9  # in deviations. Beyond it a value is as strange as it can be.
_NOT_OF_THE_MODEL = ("N", "warm_up", "random_state")


class FlyClassifier(ClassifierMixin, BaseEstimator):
    """A `FlyModel` that takes raw tables, labels of any type and classes that appear unannounced.

    It learns from the first row on, and never looks ahead. The first ``warm_up`` rows are held.
    Each time their number doubles, they set the scale anew and are relearned. After that the scale
    is fixed and the rows are dropped. The result does not depend on how rows are cut into calls.

    Args:
        head: ``"full"`` keeps old classes in any order. ``"mean-field"`` with ``compartments=3``
            follows drift. ``"dirichlet"`` is the cheapest.
        N: The memory window in rows. By default infinite for the conjugate heads, else 300,000.
        warm_up: The number of rows from which the scale is taken.
        random_state: Fixes the wiring and the noise.

    The other arguments are those of `FlyModel`.

    Attributes:
        classes_: The labels seen so far, sorted. They name the columns of `predict_proba`.
        n_samples_seen_: Rows learned from.
        online_accuracy_: The fraction of them that was predicted correctly before being learned.
            NaN for the full head, which does not predict while it learns.
        learner_: The `Learner`. Its model takes standardised rows.

    >>> classifier = FlyClassifier(kenyon_cells=200, random_state=0)
    >>> _ = classifier.partial_fit([[21.5, 1013], [22.0, 1015]], ["dry", "dry"])
    >>> _ = classifier.partial_fit([[12.0, 990], [11.0, 992]], ["rain", "rain"])
    >>> classifier.predict([[11.5, 991]]).tolist()
    ['rain']
    """

    _announced: int

    def __init__(
        self,
        head: str = "full",
        *,
        kenyon_cells: int | None = None,
        synaptic_degree: int | None = None,
        coding_level: float | None = None,
        compartments: int = 1,
        weights: str | None = None,
        offset: bool | None = None,
        prior: float | None = None,
        balanced: bool = False,
        N: float | None = None,
        warm_up: int = 512,
        random_state: Any = None,
    ) -> None:
        self.head = head
        self.kenyon_cells = kenyon_cells
        self.synaptic_degree = synaptic_degree
        self.coding_level = coding_level
        self.compartments = compartments
        self.weights = weights
        self.offset = offset
        self.prior = prior
        self.balanced = balanced
        self.N = N
        self.warm_up = warm_up
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Start afresh and learn from the rows in order. If they are refused, nothing is lost."""
        fresh = type(self)(**self.get_params()).partial_fit(X, y)
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(vars(fresh))
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn from more rows. If any is refused, none is learned.

        ``classes`` may announce labels, which gives them a column before they are first seen.
        """
        if y is None:
            raise ValueError("FlyClassifier requires y to be passed, but the target y is None")
        first = not self.__sklearn_is_fitted__()
        x, y = self._rows(X, reset=first), class_labels.array(y)
        labels = class_labels.as_list(y if y.ndim == 1 else column_or_1d(y, warn=True))
        announced = (
            [] if classes is None else class_labels.as_list(class_labels.array(classes).ravel())
        )
        if len(x) != len(labels):
            raise ValueError(f"X and y differ in length: {len(x)} rows, and {len(labels)} labels")
        if first:
            self._begin(x.shape[1])
        numbers = self._number(announced + labels)[len(announced) :]
        if announced:
            self._announced = max(
                self._announced, 1 + max(map(self._numbers.__getitem__, announced))
            )
        while len(x):
            # Up to the next doubling, or a piece short enough for Ctrl-C not to wait long.
            room = self._next_rescale() - self.n_samples_seen_ if self._warming else 1024
            with Uninterrupted():
                self._take(x[:room], numbers[:room])
            x, numbers = x[room:], numbers[room:]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities (n, classes), in the order of ``classes_``."""
        probs = self._predict(X).probs
        return probs[:, class_labels.order(list(self._numbers)[: probs.shape[1]])]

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
    def classes_(self) -> np.ndarray:
        return class_labels.sorted_array(list(self._numbers)[: self._model.n_classes])

    @property
    def compartment_weights_(self) -> dict[float, float]:
        """For each compartment's window, its present share of the prediction."""
        head, window = self._model.head, self.learner_.rule.window
        if not isinstance(head, CompartmentHead):
            return {window: 1.0}
        return dict(zip(head.windows(window), head.weights.tolist(), strict=True))

    @property
    def online_accuracy_(self) -> float:
        return self._hits / self.n_samples_seen_

    def save(self, path: container.FilePath, extra: Any = None) -> None:
        """Write a checkpoint with the scale and all names, for `bayesfly.load`."""
        check_is_fitted(self)
        contents, tensors = snapshot.take(self.learner_, self.extra_ if extra is None else extra)
        names = getattr(self, "feature_names_in_", None)
        seeded = isinstance(self.random_state, int | np.integer | None)
        own = {
            "parameters": self.get_params() | ({} if seeded else {"random_state": self._seed}),
            "labels": [class_labels.to_json(label) for label in self._numbers],
            "feature_names": names,
            "columns": self._columns,
            "counters": [self._seed, self.n_samples_seen_, self._announced, self._hits],
        }
        contents |= {"kind": "estimator", "estimator": snapshot.plain(own)}
        for name in ("centre", "gain", "held_x", "held_y"):
            tensors[f"estimator/{name}"] = torch.from_numpy(getattr(self, f"_{name}"))
        container.write(path, contents, tensors)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "learner_")

    @classmethod
    def _restore(
        cls, learner: Learner, own: dict[str, Any], tensors: dict[str, torch.Tensor]
    ) -> Self:
        new = cls(**own["parameters"])
        new._adopt(learner)
        new.extra_, new.n_features_in_ = learner.extra, new._model.expansion.in_features
        new._numbers = {class_labels.from_json(label): n for n, label in enumerate(own["labels"])}
        new._seed, new.n_samples_seen_, new._announced, new._hits = own["counters"]
        new._columns = own["columns"]
        if own["feature_names"] is not None:
            new.feature_names_in_ = np.array(own["feature_names"], dtype=object)
        for name in ("centre", "gain", "held_x", "held_y"):
            setattr(new, f"_{name}", tensors[f"estimator/{name}"].numpy())
        return new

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

    def _begin(self, features: int) -> None:
        checks.count("warm_up", self.warm_up, maximum=_MAX_WARM_UP)
        if self.random_state is None:
            self._seed = checks.draw_seed(None)
        else:
            self._seed = int(check_random_state(self.random_state).randint(2**31))
        self._numbers: dict[Hashable, int] = {}  # in the order of first appearance
        self._centre, self._gain = np.zeros(features), np.ones(features)
        self._held_x, self._held_y = np.zeros((0, features)), np.zeros(0, np.int64)
        self.n_samples_seen_, self._announced, self._hits, self.extra_ = 0, 1, 0.0, None
        self._restart(1)

    def _restart(self, classes: int) -> None:
        options = {k: v for k, v in self.get_params().items() if k not in _NOT_OF_THE_MODEL}
        model = FlyModel(len(self._centre), classes, seed=self._seed, **options)
        window: dict[str, Any] = {} if self.N is None else {"N": self.N}
        self._adopt(Learner(model, seed=self._seed, **window))

    def _adopt(self, learner: Learner) -> None:
        learner._scale.watching = False  # the scale is this class's business
        self.learner_ = learner

    def _number(self, labels: list[Hashable]) -> np.ndarray:
        numbers = self._numbers
        return np.array([numbers.setdefault(label, len(numbers)) for label in labels], np.int64)

    def _take(self, x: np.ndarray, y: np.ndarray) -> None:
        self._hits += self._learn(x, y)
        rescale = self._warming and self.n_samples_seen_ + len(y) == self._next_rescale()
        if self._warming:
            self._held_x, self._held_y = np.r_[self._held_x, x], np.r_[self._held_y, y]
        self.n_samples_seen_ += len(y)
        if rescale:
            self._centre, self._gain = centre_and_gain(self._held_x, x.shape[1] >= WIDE)
            self._restart(self._model.n_classes)
            self._learn(self._held_x, self._held_y)
        if not self._warming and len(self._held_y):
            self._held_x, self._held_y = self._held_x[:0].copy(), self._held_y[:0].copy()

    def _learn(self, x: np.ndarray, y: np.ndarray) -> float:
        """Grow the head just before each new class's first row. Returns the hits."""
        model, rows, hits = self._model, self._standardised(x), 0.0
        named = max(self._announced, model.n_classes)
        needed = np.maximum.accumulate(np.concatenate([[named], y + 1]))
        new = np.flatnonzero(np.diff(needed))
        for start, stop in itertools.pairwise(sorted({0, *new, len(y)})):
            model.add_classes(int(needed[start + 1]) - model.n_classes)
            scored = self.learner_._absorb(rows[start:stop], y[start:stop])
            # A class that nobody had named cannot have been predicted.
            scored[0] *= start not in new and self.n_samples_seen_ + start > 0
            hits += float(scored.sum())
        return hits

    def _standardised(self, x: np.ndarray) -> np.ndarray:
        """In float64, so that a small change in a large value, as in a timestamp, survives."""
        return ((x - self._centre) * self._gain).clip(-_FARTHEST, _FARTHEST).astype(np.float32)

    def _predict(self, X: Any) -> Prediction:
        check_is_fitted(self)
        return self.learner_.predict(self._standardised(self._rows(X, reset=False)))

    def _rows(self, X: Any, reset: bool) -> np.ndarray:
        names = inputs.column_names(X) if hasattr(X, "columns") else None
        known = None if reset else self._columns
        if names and known and names != known:
            order = inputs.column_order(names, known)
            X, names = X.iloc[:, order] if hasattr(X, "iloc") else X.select(known), known
        plain = type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind == "f" and X.size
        if reset or known or not plain or X.shape[1] != self.n_features_in_:
            numeric = (
                "numeric" if names is None else None
            )  # a table's faults get their column's name
            X = validate_data(self, X, reset=reset, dtype=numeric, ensure_all_finite=False)
        try:
            rows = inputs.clean_numbers(X, np.float64, names=names)
        except inputs.BadRowError as error:
            raise error.located(0) from None
        if reset:
            self._columns: list[str] | None = names
        return rows
