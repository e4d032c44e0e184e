"""A scikit-learn regressor for tables that keep arriving."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from scipy import stats
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from bayesfly.common import checks
from bayesfly.common.batch import BadInputError
from bayesfly.tables.base import FlyEstimator
from bayesfly.tables.columns import values
from bayesfly.tables.columns.text import LARGEST
from bayesfly.tables.stream import Stream

_PLAIN = (float, int, np.integer, np.float32)
_FEW = 30  # rows


class FlyRegressor(RegressorMixin, FlyEstimator):
    """A `FlyModel` that predicts raw targets from raw tables, with intervals.

    It learns from the first row on, and never looks ahead. ``y`` may have several columns. While
    no target has been negative, no answer is.

    Args:
        head: ``"adaptive"`` for rows in time order: it follows drift, uses the latest targets, and
            keeps its intervals' coverage. ``"full"`` where the order does not matter.

    The other arguments are those of `FlyClassifier`.

    Attributes:
        n_samples_seen_: Rows learned from.
        learner_: The `Learner`. Under the full head it learns standardised targets.

    >>> regressor = FlyRegressor(random_state=0)
    >>> for hour in range(300):
    ...     regressor.learn_one({"shop": "ab"[hour % 2], "hour": hour % 24}, 10 + 20 * (hour % 2))
    >>> round(regressor.predict_one({"shop": "a", "hour": 12}))
    10
    """

    _regression = True
    _stored_as = "FlyRegressor"

    def __init__(
        self,
        head: str = "adaptive",
        *,
        delay: int | None = None,
        categorical: Any = None,
        kenyon_cells: int | None = None,
        synaptic_degree: int | None = None,
        coding_level: float | None = None,
        weights: str | None = None,
        offset: bool | None = None,
        prior: float | None = None,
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
        self.N = N
        self.warm_up = warm_up
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Start afresh, as `FlyClassifier.fit` does."""
        rows, targets = self._input(X, y), _Targets(y)
        return self._refit(lambda fresh: fresh._learn(rows, targets, sample_weight, whole=True))

    def partial_fit(self, X: Any, y: Any, *, sample_weight: Any = None) -> Self:
        """Learn from more rows. If any is refused, none is learned."""
        self._learn(self._input(X, y), _Targets(y), sample_weight, whole=False)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Each row's target, and if asked for, also the standard deviation of its error."""
        with self._lock:
            mean = self._shaped(self._means(X))
            return (mean, np.sqrt(self.uncertainty(X).total)) if return_std else mean

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of intervals that hold a share ``level`` of the targets."""
        with self._lock:
            ends = self._predict(X, lambda found: np.stack(found.interval(level), 1), samples=1)
            pipeline = self._fitted().pipeline
            ends = ends.reshape(len(ends), 2, pipeline.model.n_classes)
            if pipeline.seen <= _FEW:  # Student's t, since the noise is hardly known
                quantiles = stats.t.ppf((1 + level) / 2, [max(pipeline.seen - 1, 1), _FEW])
                middle = ends.mean(axis=1, keepdims=True)
                ends = middle + (ends - middle) * quantiles[0] / quantiles[1]
            low, high = pipeline.encoder.targets.restored(ends).swapaxes(0, 1)
            return self._shaped(low), self._shaped(high)

    def _in_own_units(self, uncertainty: np.ndarray) -> np.ndarray:
        spread = self._fitted().pipeline.encoder.targets.spread
        return self._shaped(uncertainty.reshape(len(uncertainty), len(spread)) * spread**2)

    def _targets(self, y: Any) -> "_Targets":
        return _Targets(y)

    def _plain_target(self, stream: Stream, y: Any) -> float | None:
        plain = isinstance(y, _PLAIN) and abs(y if type(y) is int else float(y)) <= LARGEST
        return float(y) if plain and stream.flat else None

    def _learn_row(self, x: Mapping[Any, Any], y: Any, weight: Any) -> None:
        self.partial_fit([x], [y], sample_weight=weight)

    def _answer_of_one(self, x: Any) -> Any:
        if (stream := self._stream) is None:
            return None
        means = stream.pipeline.predict_one(x) or self._means_of_row(x)
        floor = stream.pipeline.encoder.targets.floor
        return max(means[0], floor.item(0)) if stream.flat else np.maximum(means, floor).tolist()

    def to_river(self) -> Any:
        """This estimator, with what it has learned, as a regressor of River's."""
        from bayesfly.tables import river_adapter

        return river_adapter.FlyRegressor.around(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _means(self, X: Any) -> np.ndarray:
        targets = self._fitted().pipeline.encoder.targets
        means = self._predict(X, lambda found: found.mean, scored=False)
        return targets.restored(means.reshape(len(means), len(targets.centre)))

    def _shaped(self, columns: np.ndarray) -> np.ndarray:
        return columns[:, 0] if self._fitted().flat else columns


class _Targets:
    def __init__(self, y: Any) -> None:
        given = _clean_targets(y)
        self._flat, self._columns = given.ndim == 1, given[:, None] if given.ndim == 1 else given
        self.length, self.outputs = self._columns.shape

    def check(self, stream: Stream, counted: np.ndarray) -> int:
        if self.outputs != (outputs := stream.pipeline.model.n_classes):
            raise BadInputError(f"y has {self.outputs} columns, and had {outputs} before")
        return outputs

    def take(self, stream: Stream) -> np.ndarray:
        if not stream.pipeline.seen:
            stream.flat = self._flat
        return self._columns

    def known(self, stream: Stream, counted: np.ndarray) -> np.ndarray:
        self.check(stream, counted)
        return self._columns[counted]


def _clean_targets(y: Any) -> np.ndarray:
    given = checks.as_array(y)
    if given.ndim not in (1, 2) or (len(given) and not given.size):
        raise BadInputError(f"y must have one row a sample, but has the shape {given.shape}")
    if given.dtype.kind == "c":
        raise BadInputError("Complex data not supported")
    if given.dtype.kind in "fiub":
        numbers = given.astype(np.float64)
        if (np.abs(numbers) <= LARGEST).all():
            return numbers
    numbers = np.zeros(given.shape)
    for place, value in np.ndenumerate(given):
        try:
            numbers[place] = values.number(value)
        except values.BadValueError:
            numbers[place] = np.nan
        if np.isnan(numbers[place]):
            raise BadInputError(
                f"sample {place[0] + 1} (index {place[0]}) has the target {value}: a target must "
                f"be a number within {LARGEST:g} of 0, and not missing, NaN or inf"
            )
    return numbers
