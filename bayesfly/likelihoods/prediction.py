"""What a model says about each row, and how sure it is."""

from collections.abc import Callable, Sequence
from functools import cached_property
from statistics import NormalDist

import numpy as np

from bayesfly.common import checks
from bayesfly.common.numerics import IGNORED
from bayesfly.likelihoods.outputs import IntervalScale

Fields = dict[str, np.ndarray]


class Scorer:
    """Holds a prediction against the model's stream. This base knows nothing of any stream."""

    def __call__(self, fields: Fields) -> np.ndarray:
        """`Prediction.ood_score`."""
        raise ValueError(
            "this model has no reference of familiar rows for ood_score to rank against. If it was "
            "trained elsewhere, call bayesfly.fit_posterior(model, (X, y)) on rows that it knows"
        )

    def sets(self, fields: Fields, level: float) -> np.ndarray:
        """`Prediction.sets`."""
        return sets_by_mass(fields["probs"], level)

    def half_width(self, level: float) -> float:
        """Of a central interval, in predictive standard deviations."""
        return NormalDist().inv_cdf((1 + level) / 2)

    def excess(self, fields: Fields) -> np.ndarray | None:
        """In regression, the variance that rows far from the data have beyond the model's own."""
        return None


class Prediction:
    """NumPy arrays with one row for each input row.

    In classification the uncertainties are entropies in nats. In regression they are variances,
    shaped like ``mean``. Either way ``total = aleatoric + epistemic``. With a target at each
    pixel or token, or several labels a row, they have an entry for each.
    """

    def __init__(
        self,
        fields: Fields,
        interval_scale: IntervalScale | None = None,
        scorer: Scorer | None = None,
    ) -> None:
        self._fields, self._interval_scale, self._scorer = fields, interval_scale, scorer

    def _get(self, name: str) -> np.ndarray:
        if name not in self._fields:
            raise AttributeError(f"this prediction has no {name}, only {', '.join(self._fields)}")
        return self._fields[name]

    def _widened(self, name: str) -> np.ndarray:
        return self._get(name) if self._excess is None else self._get(name) + self._excess

    @cached_property
    def _excess(self) -> np.ndarray | None:
        scorer = self._scorer
        return scorer.excess(self._fields) if scorer and "mean" in self._fields else None

    @property
    def probs(self) -> np.ndarray:
        """Class probabilities, averaged over the posterior, (n, classes)."""
        return self._get("probs")

    @property
    def labels(self) -> np.ndarray:
        """The most probable class, (n,)."""
        return self._get("labels")

    @property
    def mean(self) -> np.ndarray:
        """Regression only: the predicted targets, (n,) for one output, else (n, outputs)."""
        return self._get("mean")

    @property
    def total(self) -> np.ndarray:
        """All of the uncertainty."""
        return self._widened("total")

    @property
    def aleatoric(self) -> np.ndarray:
        """The part that lies in the data, which more data would not remove."""
        return self._get("aleatoric")

    @property
    def epistemic(self) -> np.ndarray:
        """The part that comes from not knowing the weights, or from being far from the data."""
        return self._widened("epistemic")

    @property
    def novelty(self) -> np.ndarray:
        """The model's best score for unfamiliar input, (n,). Higher is less familiar."""
        return self._get("novelty")

    @cached_property
    def ood_score(self) -> np.ndarray:
        """The recommended score for unfamiliar input, (n,) in [0, 1].

        About 5% of familiar rows exceed 0.95, and likewise for any other threshold. A model that
        was trained elsewhere raises a ``ValueError`` until it has had `fit_posterior`.
        """
        return (self._scorer or Scorer())(self._fields)

    def sets(self, level: float = 0.9) -> np.ndarray:
        """Classes only: a mask shaped like ``probs`` that holds the true class at this rate.

        The rate is over rows like the stream's latest. Where the model is right more often than
        ``level``, that leaves some sets empty.
        """
        _check_level(level)
        if self.probs.ndim == self.total.ndim:
            raise ValueError("sets are for one class a sample, and these labels are independent")
        return (self._scorer or Scorer()).sets(self._fields, level)

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Regression only: the lower and upper ends of the central predictive interval.

        Its width in standard deviations is the one that held ``level`` of the stream's latest
        targets before they were learned.
        """
        _check_level(level)
        half = (self._interval_scale or (self._scorer or Scorer()).half_width)(level) * np.sqrt(
            self.total
        )
        return self.mean - half, self.mean + half

    def __len__(self) -> int:
        return len(self._get("total"))

    def __repr__(self) -> str:
        return f"Prediction({len(self)} rows: {', '.join(self._fields)})"


class DeferredPrediction(Prediction):
    """Summarised when first read: that costs as much as a step, and many callers never look."""

    def __init__(
        self,
        summarise: Callable[[], Fields],
        interval_scale: IntervalScale | None,
        scorer: Scorer | None = None,
        labels: Callable[[], np.ndarray] | None = None,
    ) -> None:
        self._summarise = summarise
        self._interval_scale, self._scorer, self._labels = interval_scale, scorer, labels

    @cached_property
    def _fields(self) -> Fields:  # type: ignore[override]
        fields = self._summarise()
        fields |= {} if self._labels is None else {"labels": self._labels()}
        self._summarise, self._labels = fields.copy, None  # the functions may hold much memory
        return fields

    def _get(self, name: str) -> np.ndarray:
        known = self._labels if name == "labels" else None
        return super()._get(name) if known is None else known()

    def __len__(self) -> int:
        return len(self._get("total" if self._labels is None else "labels"))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Prediction, (self._fields, self._interval_scale, self._scorer)


class _Joined(Scorer):
    """Asks each part, and only when an answer is wanted."""

    def __init__(self, parts: Sequence[Prediction]) -> None:
        self._parts = parts

    def __call__(self, fields: Fields) -> np.ndarray:
        return np.concatenate([part.ood_score for part in self._parts])

    def sets(self, fields: Fields, level: float) -> np.ndarray:
        return _padded([part.sets(level) for part in self._parts], False)

    def half_width(self, level: float) -> float:
        return (self._parts[0]._scorer or Scorer()).half_width(level)

    def excess(self, fields: Fields) -> np.ndarray:
        return _padded([part.total - part._get("total") for part in self._parts], np.nan)


def concatenate(parts: Sequence[Prediction]) -> Prediction:
    """Rows of unequal lengths are padded: labels with `IGNORED`, and all else with NaN."""
    fields = {
        name: _padded([p._fields[name] for p in parts], IGNORED if name == "labels" else np.nan)
        for name in parts[0]._fields
    }
    return Prediction(fields, parts[0]._interval_scale, _Joined(parts))


def _padded(arrays: list[np.ndarray], filler: float) -> np.ndarray:
    widest = np.max([array.shape[1:] for array in arrays], axis=0)
    for index, array in enumerate(arrays):
        if (missing := widest - array.shape[1:]).any():
            edges = [(0, 0), *((0, n) for n in missing)]
            arrays[index] = np.pad(array, edges, constant_values=filler)
    return np.concatenate(arrays)


def sets_by_mass(probs: np.ndarray, level: float) -> np.ndarray:
    """The likeliest classes, up to ``level`` of each row's probability (Romano et al., 2020).

    The class that crosses the level is taken at the rate which makes that exact. The chance comes
    from the low digits of the row's probabilities, so that an answer repeats.
    """
    order = np.argsort(-probs, axis=-1, kind="stable")
    ranked = np.take_along_axis(probs, order, -1).astype(np.float64)
    chance = 1000 * np.log(ranked[..., 1:2] + 1e-300).sum(-1, keepdims=True) % 1
    found = np.empty(probs.shape, bool)
    np.put_along_axis(found, order, ranked.cumsum(-1) - (1 - chance) * ranked <= level, -1)
    return found


def _check_level(level: float) -> None:
    if not 0 < checks.real("level", level) < 1:
        raise ValueError(f"level must lie between 0 and 1, got {level}")
