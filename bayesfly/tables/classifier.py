"""A scikit-learn classifier for tables that keep arriving."""

import itertools
from collections.abc import Hashable
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import column_or_1d

from bayesfly.tables import labels as class_labels
from bayesfly.tables.base import FlyEstimator


class FlyClassifier(ClassifierMixin, FlyEstimator):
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

    _numbers: dict[Hashable, int]  # of the labels, in the order of first appearance
    _announced: int
    _hits: float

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

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn from more rows. If any is refused, none is learned.

        ``classes`` may announce labels, which gives them a column before they are first seen.
        """
        if y is None:
            raise ValueError("FlyClassifier requires y to be passed, but the target y is None")
        (x, found), y = self._read(X), class_labels.array(y)
        labels = class_labels.as_list(y if y.ndim == 1 else column_or_1d(y, warn=True))
        announced = (
            [] if classes is None else class_labels.as_list(class_labels.array(classes).ravel())
        )
        if len(x) != len(labels):
            raise ValueError(f"X and y differ in length: {len(x)} rows, and {len(labels)} labels")
        with self._turns:
            if not self.__sklearn_is_fitted__():
                self._numbers, self._announced, self._hits = {}, 1, 0.0
                self._begin(found, np.zeros(0, np.int64))
            if announced:
                self._announced = max(self._announced, 1 + int(self._number(announced).max()))
            numbers = self._number(labels)
        self._feed(x, numbers)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        with self._turns:
            best = self.predict_proba(X).argmax(axis=1)
            return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities (n, classes), in the order of ``classes_``."""
        probs = self._predict(X).probs
        return probs[:, class_labels.order(list(self._numbers)[: probs.shape[1]])]

    @property
    def classes_(self) -> np.ndarray:
        return class_labels.sorted_array(list(self._numbers)[: self._model.n_classes])

    @property
    def online_accuracy_(self) -> float:
        return self._hits / self.n_samples_seen_

    def _describe(self) -> dict[str, Any]:
        return {
            "labels": [class_labels.to_json(label) for label in self._numbers],
            "counters": [self._seed, self.n_samples_seen_, self._announced, self._hits],
        }

    def _recall(self, own: dict[str, Any]) -> None:
        self._numbers = {class_labels.from_json(label): n for n, label in enumerate(own["labels"])}
        self._seed, self.n_samples_seen_, self._announced, self._hits = own["counters"]

    def _number(self, labels: list[Hashable]) -> np.ndarray:
        numbers = self._numbers
        return np.array([numbers.setdefault(label, len(numbers)) for label in labels], np.int64)

    def _learn(self, x: np.ndarray, y: np.ndarray, again: bool) -> None:
        """Grow the head just before each new class's first row."""
        model, named = self._model, max(self._announced, self._model.n_classes)
        classes_needed = np.maximum.accumulate(np.concatenate([[named], y + 1]))
        firsts = np.flatnonzero(np.diff(classes_needed))
        for start, stop in itertools.pairwise(sorted({0, *firsts, len(y)})):
            model.add_classes(int(classes_needed[start + 1]) - model.n_classes)
            hits = self._steps(x[start:stop], y[start:stop])[:, 1]
            first_of_its_class = start in firsts or self.n_samples_seen_ + start == 0
            if first_of_its_class and not np.isnan(hits[0]):
                hits[0] = 0  # a class that nobody had named cannot have been predicted
            if not again:
                self._hits += float(hits.sum())
