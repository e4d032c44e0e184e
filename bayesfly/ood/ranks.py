"""Join a row's measures into one score, and rank it among the scores of the stream itself."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch

from bayesfly.kernels.ood import layout
from bayesfly.kernels.ood.layout import ANGLE, BEST, ERROR_PROB, MARGIN, MISS, SIZE
from bayesfly.ood.clusters import Clusters

_LATEST = 1 / 4  # of a cluster's rows. The earlier ones met a sketch and a model that knew less.
_ENOUGH = 10  # rows to rank against
UNDECIDED = 0.5  # the score until there are so many
_RECENT, _MIXED = 0.15, 0.75  # see `Ranks`
_GROUP = 100  # rows, for a group of clusters to be ranked by itself
# The weights of the measures' surprises. Few features leave no residual, and so no angle.
_WIDE = {ANGLE: 1.0, MARGIN: 0.25, ERROR_PROB: 0.5}
_NARROW = {SIZE: 1.0, ERROR_PROB: 0.3}
# An angle is blind to scale, so for wide rows a size among the largest 5% counts as well.
_SIZE_COUNTS_FROM, _SIZE_WEIGHT = -math.log(0.05), 1.5
_HEADS_MISSES = 0.5  # about how many rows a head gets wrong for each one that the sketch does
_FAR_BETWEEN = 1.4, 2.0  # in log distances from the median to the 95% quantile
_MOST_REACH = 1000.0
_SLOWS_FROM = 10.0  # a surprise

Table = Callable[[np.ndarray], np.ndarray]


class Surprise:
    """-log of the share of a weighted sample that lies above a value.

    It goes on rising past the sample's largest value, as for an exponential tail, and falling
    below its least, so that values outside the sample keep their order.
    """

    def __init__(self, sample: np.ndarray, weights: np.ndarray) -> None:
        self._values, places = np.unique(sample, return_inverse=True)
        shares = np.bincount(places, weights) / weights.sum()
        above = np.cumsum(shares[::-1])[::-1] - shares / 2  # ties count half
        low, high = np.interp(-np.log([0.1, 0.02]), -np.log(above), self._values)
        # A new value passes the k-th largest of n with a chance of k / (n + 1).
        count = weights.sum() ** 2 / np.square(weights).sum()
        self._surprises = -np.log((count * above + 0.5) / (count + 1))
        self._scale = (high - low) / math.log(0.1 / 0.02) if high > low else 1.0

    def within(self, values: np.ndarray) -> np.ndarray:
        """The same without the tails, for a measure that is bounded."""
        return np.interp(values, self._values, self._surprises)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        below = np.maximum(self._values[0] - values, 0) / self._scale
        beyond = np.maximum(values - self._values[-1], 0) / self._scale
        return self.within(values) / (1 + below) + beyond


def expected_surprise(error_rate: float, error_prob: np.ndarray) -> np.ndarray:
    """The surprise of an ERROR_PROB, for a calibrated classifier with this error rate.

    If the log odds of the right class are normal, calibration makes them N(m, 2 m), and the error
    rate is Phi(-sqrt(m / 2)).
    """
    mean = 2 * NormalDist().inv_cdf(min(error_rate, 0.45)) ** 2
    log_odds = -torch.logit(torch.tensor(error_prob), 1e-12)
    return -torch.special.log_ndtr((log_odds - mean) / math.sqrt(2 * mean)).numpy()


class _Tables(NamedTuple):
    of_measures: dict[int, Table]
    joined: Surprise


class Ranks:
    """The stream's measures at one moment. It sorts them only when a score is first asked for.

    A row is ranked among the settled rows of the present regime if its best cluster is one of
    those, and else among the rows of the earlier regimes. ERROR_PROB counts in the
    present regime alone, since the model has moved on from the others. Nor does it count while
    most classes are absent: an early one had few rivals when its rows were measured.
    """

    def __init__(self, clusters: Clusters, wide: bool) -> None:
        self._history, self._stats = clusters.history.copy(), clusters.stats.copy()
        self._wide, self._per_class = wide, clusters.per_class
        self._tables: dict[tuple[bool, bool], _Tables | None] = {}

    def score(
        self, measures: np.ndarray, error_prob: np.ndarray | None, calibrated: bool
    ) -> np.ndarray:
        """The share of the stream's rows that were more familiar.

        ``calibrated`` says whether ``error_prob``, 1 less the largest probability, can be believed.
        """
        measures, found = measures.astype(np.float64), np.full(len(measures), UNDECIDED)
        measures[:, ERROR_PROB] = layout.UNKNOWN if error_prob is None else error_prob
        groups = self.present[measures[:, BEST].astype(int)]
        for present in set(groups.tolist()):
            if (key := (present, calibrated)) not in self._tables:
                self._tables[key] = self._sorted(present, calibrated)
            if (tables := self._tables[key]) is None:
                continue
            rows = groups == present
            surprise = tables.joined(self._join(tables.of_measures, measures[rows]))
            # The share above, exp(-surprise), would round the far rows' scores to 1.
            excess = np.maximum(surprise - _SLOWS_FROM, 0)
            found[rows] = 1 - np.exp(excess - surprise) / (1 + excess)
        return found

    def reach(self, measures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How surely each row is far, from 0 to 1, and its squared distance over the stream's.

        A linear function of unknown slope has a variance that grows by the latter. Both rest on
        the bulk of the stream's distances, since their tail holds rows that met a young sketch.
        """
        sizes, asked = self._history[self._used][:, SIZE], measures[:, SIZE]
        if len(sizes) < _ENOUGH:
            return np.zeros(len(asked)), np.ones(len(asked))
        median, usual, edge = np.quantile(sizes, [0.5, 0.7, 0.95])  # the second is about the mean
        far = np.interp((asked - median) / max(edge - median, 0.01), _FAR_BETWEEN, (0, 1))
        return far, np.exp((asked - usual).clip(0, math.log(_MOST_REACH)))

    @cached_property
    def classes_are_mixed(self) -> bool:
        """Whether most remembered rows belong to classes that have had a row lately."""
        latest = self._stats[:, layout.SEEN].reshape(-1, self._per_class).max(1)
        waited, masses = (latest.max() - latest).repeat(self._per_class), self._masses
        return bool(masses[waited <= _RECENT * masses.sum()].sum() >= _MIXED * masses.sum())

    @cached_property
    def _masses(self) -> np.ndarray:
        """As of the latest sampled row, so that it does not matter when the ranks were taken."""
        return layout.masses(self._stats, self._stats[:, [layout.SEEN, layout.AGE]].max(0))

    @cached_property
    def _used(self) -> np.ndarray:
        """The entries that count: each cluster's latest, (clusters, kept)."""
        counts = np.ceil(_LATEST * self._stats[:, layout.PICKED]) * (self._masses > 0)
        used = np.arange(self._history.shape[1]) < counts[:, None]
        return used & (self._history[..., SIZE] < layout.VOID)

    @cached_property
    def present(self) -> np.ndarray:
        """The clusters that still get rows. All count as such unless both groups are large."""
        masses, seen = self._masses, self._stats[:, layout.SEEN]
        of_class = masses.reshape(-1, self._per_class).sum(1).repeat(self._per_class)
        present = (seen.max() - seen) * of_class <= _RECENT * masses * masses.sum()
        sizes = self._used[present].sum(), self._used[~present].sum()
        return present | (min(sizes) < _GROUP or not self.classes_are_mixed)

    def _sorted(self, present: bool, calibrated: bool) -> _Tables | None:
        used = self._used & (self.present == present)[:, None]
        sample = self._history[used].astype(np.float64)
        weights = (self._masses / used.sum(1).clip(1))[np.nonzero(used)[0]]
        if len(sample) < _ENOUGH:
            return None
        found = {i: Surprise(sample[:, i], weights) for i in (SIZE, ANGLE, MARGIN, ERROR_PROB)}
        tables: dict[int, Table] = {SIZE: found[SIZE], ANGLE: found[ANGLE]}
        mixed = present and self.classes_are_mixed
        # A regime's only cluster had no rival while it learned, but a query also meets past ones.
        if mixed and np.median(sample[:, MARGIN]) > -layout.VOID / 2:
            tables[MARGIN] = found[MARGIN].within
        if mixed and (sample[:, ERROR_PROB] != layout.UNKNOWN).all():
            tables[ERROR_PROB] = found[ERROR_PROB].within
        joined, error_rate = self._join(tables, sample), weights @ sample[:, MISS] / weights.sum()
        if mixed and calibrated and self._wide and ERROR_PROB not in tables and error_rate > 0:
            # A head that does not predict while it learns has left no ERROR_PROB of its own to rank
            # against. In the sample, the sketch's margin stands in for it.
            tables[ERROR_PROB] = partial(expected_surprise, _HEADS_MISSES * error_rate)
            joined += _WIDE[ERROR_PROB] * found[MARGIN].within(sample[:, MARGIN])
        return _Tables(tables, Surprise(joined, weights))

    def _join(self, tables: dict[int, Table], measures: np.ndarray) -> np.ndarray:
        """Fisher's method, with weights: a sum of surprises."""
        joined = np.zeros(len(measures))
        for index, weight in (_WIDE if self._wide else _NARROW).items():
            if index in tables:
                joined += weight * tables[index](measures[:, index])
        if self._wide:
            size = tables[SIZE](measures[:, SIZE])
            joined += _SIZE_WEIGHT * np.maximum(size - _SIZE_COUNTS_FROM, 0)
        return joined
