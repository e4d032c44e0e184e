"""A scikit-learn classifier for tables that keep arriving."""

from collections.abc import Hashable, Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import column_or_1d

from bayesfly.common.batch import BadInputError
from bayesfly.tables import labels as class_labels
from bayesfly.tables.base import FlyEstimator
from bayesfly.tables.stream import Stream


class FlyClassifier(ClassifierMixin, FlyEstimator):
    """A `FlyModel` that takes raw tables, labels of any type and classes that appear unannounced.

    ``X`` may be an array, a sparse matrix, a pandas, polars or pyarrow table, or a list of dicts,
    with numbers, text, times and missing values. It learns from the first row on, and never looks
    ahead.

    Args:
        head: ``"full"`` keeps old classes in any order. ``"adaptive"`` is for rows in time order,
            and follows drift. ``"dirichlet"`` and ``"mean-field"`` are as in `FlyModel`.
        delay: How many rows are predicted before a row's label comes. Adaptive head only. By
            default that follows from the calls: the rows of one call count as a batch of labels.
        categorical: Names or positions of columns whose numbers are codes, not quantities.
        N: The memory window in rows. By default infinite for the conjugate heads, and 300,000 for
            the mean-field head. It caps the adaptive head's windows.
        warm_up: The number of rows from which the scale is taken. They are held, and relearned
            each time their number doubles. The adaptive head has a running scale instead.
        random_state: Fixes the wiring and the noise.

    The other arguments are those of `FlyModel`.

    Attributes:
        classes_: The labels seen so far, sorted. They name the columns of `predict_proba`.
        n_samples_seen_: Rows learned from.
        online_accuracy_: The fraction of them that was predicted correctly before being learned.
            NaN for the full head, which does not predict while it learns.
        learner_: The `Learner`. It predicts from raw tables, and from what `encode` gives.

    >>> classifier = FlyClassifier(kenyon_cells=200, random_state=0)
    >>> _ = classifier.partial_fit([[21.5, 1013], [22.0, 1015]], ["dry", "dry"])
    >>> _ = classifier.partial_fit([[12.0, 990], [11.0, 992]], ["rain", "rain"])
    >>> classifier.predict([[11.5, 991]]).tolist()
    ['rain']
    """

    _regression = False
    _stored_as = "FlyClassifier"

    def __init__(
        self,
        head: str = "full",
        *,
        delay: int | None = None,
        categorical: Any = None,
        kenyon_cells: int | None = None,
        synaptic_degree: int | None = None,
        coding_level: float | None = None,
        weights: str | None = None,
        offset: bool | None = None,
        prior: float | None = None,
        balanced: bool = False,
        N: float | None = None,
        warm_up: int = 512,
        random_state: Any = None,
    ) -> None:
        self.head = head
        self.delay = delay
        self.categorical = categorical
        self.kenyon_cells = kenyon_cells
        self.synaptic_degree = synaptic_degree
        self.coding_level = coding_level
        self.weights = weights
        self.offset = offset
        self.prior = prior
        self.balanced = balanced
        self.N = N
        self.warm_up = warm_up
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, classes: Any = None) -> Self:
        """Start afresh, to predict rows far ahead. If the rows are refused, nothing is lost.

        They are learned in their order, unless they have been sorted. Copies of a row count once.
        """
        rows, labels = self._input(X, y), _Labels(y, classes)
        return self._refit(lambda fresh: fresh._learn(rows, labels, sample_weight, whole=True))

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, *, sample_weight: Any = None
    ) -> Self:
        """Learn from more rows. If any is refused, none is learned.

        ``classes`` may announce labels, which gives them a column before they are first seen.
        ``sample_weight`` says how many times each row counts.
        """
        self._learn(self._input(X, y), _Labels(y, classes), sample_weight, whole=False)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        with self._lock:
            numbers = self._predict(X, lambda found: found.labels, scored=False)
            places = np.argsort(class_labels.order(self._labels()))
            return self.classes_[places[numbers]]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities (n, classes), in the order of ``classes_``."""
        with self._lock:
            return self._means(X)[:, class_labels.order(self._labels())]

    def predict_set(self, X: Any, level: float = 0.9) -> np.ndarray:
        """A mask (n, classes) that holds a row's true class at the rate ``level``."""
        with self._lock:
            sets = self._predict(X, lambda found: found.sets(level))
            return sets[:, class_labels.order(self._labels())]

    def _targets(self, y: Any) -> "_Labels":
        return _Labels(y, None)

    def _plain_target(self, stream: Stream, y: Any) -> float | None:
        number = stream.numbers.get(y) if type(y).__hash__ is not None else None
        return number if number is not None and number < stream.pipeline.head.out_features else None

    def _learn_row(self, x: Mapping[Any, Any], y: Any, weight: Any) -> None:
        self.partial_fit([x], np.fromiter([y], object), sample_weight=weight)

    def predict_proba_one(self, x: Any) -> dict[Any, float]:
        """Each label's probability for one dict. It is empty before anything has been learned."""
        return self._lock.read(self._probabilities_of_one, x)

    def _probabilities_of_one(self, x: Any) -> dict[Any, float]:
        if (stream := self._stream) is None:
            return {}
        probs = stream.pipeline.predict_one(x) or self._means_of_row(x)
        return dict(zip(stream.numbers, probs, strict=False))

    def _answer_of_one(self, x: Any) -> Any:
        if (stream := self._stream) is None:
            return None
        probs = (stream.pipeline.predict_one(x) or self._means_of_row(x))[: len(stream.numbers)]
        return [*stream.numbers][probs.index(max(probs))]

    def to_river(self) -> Any:
        """This estimator, with what it has learned, as a classifier of River's."""
        from bayesfly.tables import river_adapter

        return river_adapter.FlyClassifier.around(self)

    @property
    def classes_(self) -> np.ndarray:
        with self._lock:
            return class_labels.sorted_array(self._labels())

    @property
    def online_accuracy_(self) -> float:
        with self._lock:
            return self._fitted().hits / self.n_samples_seen_

    def _means(self, X: Any) -> np.ndarray:
        return self._predict(X, lambda found: found.probs, scored=False)

    def _labels(self) -> list[Hashable]:
        """Those that the model has an output for, in the order of its outputs."""
        stream = self._fitted()
        return list(stream.numbers)[: stream.pipeline.model.n_classes]


class _Labels:
    outputs = 1

    def __init__(self, y: Any, classes: Any) -> None:
        y = class_labels.array(y)
        self._labels = class_labels.as_list(y if y.ndim == 1 else column_or_1d(y, warn=True))
        self._announced = (
            [] if classes is None else class_labels.as_list(class_labels.array(classes).ravel())
        )
        self._new: list[Hashable] = []
        self.length = len(self._labels)

    def check(self, stream: Stream, counted: np.ndarray) -> int:
        learned = [self._labels[row] for row in counted.tolist()]
        self._new = class_labels.unseen(self._announced + learned, stream.numbers)
        return len(stream.numbers) + len(self._new)

    def take(self, stream: Stream) -> np.ndarray:
        numbers = stream.numbers
        numbers.update({label: len(numbers) + i for i, label in enumerate(self._new)})
        stream.announced = max([stream.announced, *(1 + numbers[c] for c in self._announced)])
        return np.array([numbers.get(label, 0) for label in self._labels], np.int64)

    def known(self, stream: Stream, counted: np.ndarray) -> np.ndarray:
        for row in counted.tolist():
            if (label := self._labels[row]) not in stream.numbers:
                raise BadInputError(
                    f"sample {row + 1} (index {row}) has the label {label!r}, "
                    "which was never learned"
                )
        return np.array([stream.numbers[self._labels[row]] for row in counted.tolist()], np.int64)
