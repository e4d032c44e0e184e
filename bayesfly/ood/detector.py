"""What a model remembers of its stream: a sketch of the rows, and of how it fared on them.

`Prediction.ood_score` comes from the first, and conformal sets and intervals from the second.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np

from bayesfly.common import checks
from bayesfly.common.batch import Shape, are_class_labels
from bayesfly.common.moments import Moments
from bayesfly.common.state import State
from bayesfly.kernels.ood.layout import BEST, ERROR_PROB, MISS, ROWS, SEEN, UNKNOWN, VOID
from bayesfly.likelihoods.outputs import Calibration, IntervalScale
from bayesfly.ood.clusters import Clusters, Pace
from bayesfly.ood.ranks import Ranks

_RANK = 16
_WIDE = 4 * _RANK  # features, from which on most of a row lies outside a cluster's directions
_SHORTLISTS = 8, 3  # the clusters that a narrow row is measured against, and a wide one
_MOST_CLASSES, _MOST_NUMBERS = 512, 2**24  # past either, classes share their clusters
_MOST_PER_CLASS = 16  # regimes that are kept apart. A further one replaces the stalest.
_FEW_HELD_OUT = 100  # rows
_LEAST_WINDOW = 256  # rows. A shorter memory would hold too few of them to rank against.
# Wide rows are costly, and few to their width: a class has one cluster until its inputs change.
_WIDE_PACE = Pace(class_rows=96, stream_rows=512, least=1 / 32, recency=2, shift=0.1)
_NARROW_PACE = Pace(class_rows=64, stream_rows=2048, least=1 / 16, recency=2, shift=2, seeds=4)
# A network's own features move as it learns, and only a sample of them arrives here.
_FEATURE_PACE = Pace(class_rows=128, stream_rows=2048, least=1 / 4, recency=4, shift=0.25)

_KEPT = 6000
# The scores' weights decay over this share of the stream, so that an early model's fade fast.
_LATEST, _SHORTEST, _LONGEST = 1 / 8, 100, 1500
_SUREST = 1 - 1e-6  # above it, float32 probabilities differ by rounding alone
_ENOUGH, _TAIL = 16, 3.0  # errors to scale an interval by, and those beyond a level to vouch for it
_POWERS = np.geomspace(1 / 8, 8, 97)
_AROUND = np.linspace(-1, 1, 9)
_FADES_IN = 2000  # further rows, in which the model outgrows a temperature


class ConformalScores(NamedTuple):
    """The probability that each of the latest rows' classes got before the row was learned.

    In regression it is the size of each error instead, in predictive standard deviations.

    Attributes:
        hits: Those probabilities, the newest last. The array is never written to.
        seen: How many there have been in all.
        power: The inverse temperature that suited held-out rows.
        since: What ``seen`` was then.
    """

    hits: np.ndarray = np.zeros(0, np.float32)
    seen: int = 0
    power: float = 1.0
    since: int = 0

    @classmethod
    def of_held_out(cls, probs: np.ndarray, y: np.ndarray) -> "ConformalScores":
        """From one model's probabilities, whose scores therefore all count about the same.

        The power makes the mean confidence equal the accuracy, with one more miss and one more
        hit. Among the powers that come within one standard error, it is the nearest to 1.
        """
        accuracy = (np.sum(probs.argmax(1) == y) + 1) / (len(y) + 2)
        gaps = np.array([abs(_raised(p, probs).max(1).mean() - accuracy) for p in _POWERS])
        fits = _POWERS[gaps <= max(gaps.min(), np.sqrt(accuracy * (1 - accuracy) / len(y)))]
        power, seen = float(fits[np.abs(np.log(fits)).argmin()]), round(_LONGEST / _LATEST)
        return cls(probs[np.arange(len(y)), y].astype(np.float32), seen, power, seen)

    @classmethod
    def of_held_out_errors(cls, errors: np.ndarray) -> "ConformalScores":
        return cls(errors.astype(np.float32)[-_KEPT:], round(_LONGEST / _LATEST))

    @property
    def interval_scale(self) -> IntervalScale | None:
        return self._half_width if len(self.hits) >= _ENOUGH else None

    def _half_width(self, level: float) -> float:
        """The errors' quantile, smoothed over its own standard error. Past them, a normal tail."""
        order = _order(self.hits)
        weights = self._weights()[:-1][order]
        weights /= weights.sum()
        count = 1 / np.square(weights).sum()
        within = min(level, 1 - _TAIL / count)
        places = (weights.cumsum() - weights / 2) * count / (count + 1)
        asked = within + _AROUND * np.sqrt(within * (1 - within) / count)
        found = np.exp(np.interp(asked, places, np.log(self.hits[order] + 1e-12)).mean())
        normal = NormalDist().inv_cdf
        return float(found * normal((1 + level) / 2) / normal((1 + within) / 2))

    def _weights(self) -> np.ndarray:
        """Of each score, and last of the row that is asked about."""
        memory = np.clip(_LATEST * self.seen, _SHORTEST, _LONGEST)
        return np.exp(np.arange(-len(self.hits), 1) / memory)

    @property
    def calibration(self) -> Calibration | None:
        power = self.power ** np.exp((self.since - self.seen) / _FADES_IN)
        return None if abs(power - 1) < 1e-3 else partial(_raised, power)

    def extended(self, hits: np.ndarray) -> "ConformalScores":
        kept = np.concatenate([self.hits, hits], dtype=np.float32)[-_KEPT:]
        return self._replace(hits=kept, seen=self.seen + len(hits))

    def sets(self, probs: np.ndarray, level: float) -> np.ndarray:
        """The classes whose probability reaches the scores' lower weighted quantile.

        The row that is asked about counts as one more score, of 0. So while the scores are too few
        to vouch for a level, every class is in the set.
        """
        weights, scores = self._weights(), np.append(self.hits, 0.0)
        order = _order(scores)
        below = np.cumsum(weights[order]) / weights.sum()
        place = max(int(np.searchsorted(below, 1 - level, side="right")) - 1, 0)
        return probs >= min(scores[order[place]], _SUREST)


def _order(scores: np.ndarray) -> np.ndarray:
    """A stable argsort of float32 numbers that are not negative, at the speed of a plain sort."""
    keys = np.abs(scores).astype(np.float32).view(np.int32).astype(np.int64)
    return np.sort(keys << 32 | np.arange(len(keys))) & (2**32 - 1)


def _raised(power: float, probs: np.ndarray) -> np.ndarray:
    raised = (probs / probs.max(1, keepdims=True)).astype(np.float64) ** power
    return raised / raised.sum(1, keepdims=True)


class InputSketch:
    """Low-rank Gaussians of the rows that a model has learned, and those rows' own measures.

    Args:
        width: Of a row.
        labelled: Whether rows come with a class. If not, they are clustered as one class.
        of_features: Whether the rows are a network's own features, and not its inputs.
        ignored: The features that it reads as 0.

    Attributes:
        conformal: How the model has fared on rows that it had not learned.
        targets: The moments of any real targets.
    """

    conformal = ConformalScores()
    targets: Moments | None = None

    def __init__(
        self, width: int, labelled: bool, of_features: bool = False, ignored: Sequence[int] = ()
    ) -> None:
        self.kind = width, labelled, of_features
        self._wide = width >= _WIDE
        pace = _FEATURE_PACE if of_features else _WIDE_PACE if self._wide else _NARROW_PACE
        pace = pace if self._wide else pace._replace(shift=_NARROW_PACE.shift)
        pace = pace if labelled else pace._replace(seeds=8)
        per_class = max(pace.seeds, 1)
        self._pace = np.array(pace, np.float64)
        self._clusters = Clusters(width, _RANK, per_class, _SHORTLISTS[self._wide])
        most = _MOST_NUMBERS // ((1 + _RANK) * width)
        self._most_classes = max(1, min(_MOST_CLASSES, most // max(per_class, 3)))
        self._read = np.isin(range(width), ignored, invert=True).astype(np.float32)
        self._ranks: Ranks | None = None

    @property
    def width(self) -> int:
        return self.kind[0]

    @property
    def of_features(self) -> bool:
        return self.kind[2]

    def learn(
        self,
        x: np.ndarray,
        labels: np.ndarray | None,
        classes: int,
        window: float,
        probs: np.ndarray | None = None,
        gain: np.ndarray | None = None,
        targets: np.ndarray | None = None,
        errors: np.ndarray | None = None,
    ) -> None:
        """Take in clean float32 rows, (n, width).

        Args:
            labels: Their classes as int64, which are fewer than ``classes``.
            window: The memory window, in rows.
            probs: What the model predicted for them before it learned them.
            gain: A factor for each feature.
            targets: Their real targets, (n, outputs).
            errors: The model's errors on those before it learned them, in deviations.
        """
        self._clusters.make_room(min(classes, self._most_classes))
        if labels is not None and probs is not None:
            self.conformal = self.conformal.extended(probs[np.arange(len(labels)), labels])
        if errors is not None:
            self.conformal = self.conformal.extended(errors.ravel())
        gain, window = self._gain(gain), max(window, _LEAST_WINDOW)
        if targets is not None:
            if self.targets is None or self.targets.sums.shape[1] != targets.shape[1]:
                self.targets = Moments.of(targets.shape[1])
            self.targets = self.targets.extended(targets, window)
        clusters = self._clusters
        room = _MOST_NUMBERS * clusters.per_class // clusters.vectors.size
        clusters.learn(x, labels, probs, gain, window, self._pace, min(room, _MOST_PER_CLASS))
        if clusters.stats[:, SEEN].max() > clusters.clock[ROWS] - len(x):  # a row was sampled
            self._ranks = None

    def measure(self, x: np.ndarray, gain: np.ndarray | None = None) -> np.ndarray:
        """What `ranks` needs to know of these rows."""
        return self._clusters.measure(x, self._gain(gain))

    def ranks(self) -> Ranks:
        """The stream's own measures as they are now, which later rows leave alone."""
        if self._ranks is None:
            self._ranks = Ranks(self._clusters, self._wide)
        return self._ranks

    def rank_against(self, measures: np.ndarray, labels: np.ndarray, probs: np.ndarray) -> None:
        """Put held-out rows' measures in the place of the earlier ones of their classes.

        A cluster's measures stand for its mass. So those of a class, in the present regime or in
        the earlier ones, are dealt to its clusters there by mass, and all count about the same.
        """
        clusters, best, entries = self._clusters, measures[:, BEST].astype(int), measures.copy()
        entries[:, ERROR_PROB] = 1 - probs.max(1)
        entries[:, MISS] = best // clusters.per_class != labels % len(clusters.drift)
        present, masses = self.ranks().present, clusters.masses
        # Too few to rank against alone, so the first pass's distances stay, and only those.
        keeps = len(measures) < _FEW_HELD_OUT and not self.kind[2]
        groups = 2 * (np.arange(len(masses)) // clusters.per_class) + present
        of_rows = 2 * (labels % len(clusters.drift)) + present[best]
        for group in np.intersect1d(of_rows, groups[masses > 0]):
            rows, homes = entries[of_rows == group], np.flatnonzero(groups == group)
            ends = np.rint(len(rows) * masses[homes].cumsum() / masses[homes].sum()).astype(int)
            for c, dealt in zip(homes, np.split(rows, ends[:-1]), strict=True):
                earlier = clusters.history[c].copy()
                earlier[:, ERROR_PROB] = UNKNOWN
                own = np.concatenate([dealt, earlier if keeps else np.full_like(earlier, VOID)])
                clusters.history[c] = own[: len(earlier)]
        self._ranks = None

    def rescale(self, factor: np.ndarray, shift: np.ndarray) -> None:
        self._clusters.rescale(factor, shift)
        self._ranks = None

    def merge(self, other: Self) -> None:
        self._clusters.merge(other._clusters)
        # Each shard's errors are those of a model that knew less.
        self.conformal, self.targets = ConformalScores(), self.targets or other.targets
        self._ranks = None

    def state_dict(self) -> State:
        kind = np.array([*self.kind, self._clusters.per_class], np.float64)
        found = {"kind": kind, **self._clusters.state_dict()}
        found |= {} if self.targets is None else {"targets": self.targets.sums}
        found |= {} if self._read.all() else {"ignored": np.flatnonzero(self._read == 0)}
        return found | {"conformal": np.hstack(self.conformal, dtype=np.float64)}

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        if not state.keys() >= {"kind", "vectors", "stats", "clock", "history", "drift"}:
            raise ValueError(f"the stored sketch is incomplete: it has only {sorted(state)}")
        _, labelled, of_features, per_class = state["kind"].tolist()
        width, ignored = state["vectors"].shape[-1], state.get("ignored", ())
        new = cls(width, bool(labelled), bool(of_features), ignored)
        per_class = checks.count("the stored clusters a class", int(per_class))
        sizes = new.width, _RANK, per_class, _SHORTLISTS[new._wide]
        new._clusters = Clusters.from_state_dict(state, *sizes)
        *hits, seen, power, since = state["conformal"]
        new.conformal = ConformalScores(np.array(hits, "f4"), int(seen), power, int(since))
        if "targets" in state:
            new.targets = Moments(np.array(state["targets"]).reshape(5, -1))
        return new

    def _gain(self, gain: np.ndarray | None) -> np.ndarray:
        return self._read if gain is None else gain * self._read

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Copies, since joblib may have mapped the arrays read-only.
        vars(self).update(
            state, _ranks=None, _read=np.array(state["_read"]), _pace=np.array(state["_pace"])
        )


class Source(NamedTuple):
    """Where the detector's rows come from.

    Attributes:
        outputs: The shape of the model's output for one row.
        window: The memory window, in the rows that reach the detector.
        gain: A factor for each feature.
        of_features: Whether the rows are a network's own features, and not its inputs.
    """

    outputs: Shape
    window: float
    gain: np.ndarray | None
    of_features: bool


@dataclass(eq=False)
class OODDetector:
    """Holds a model's sketch, which is None before the first row. Callers hold the model's lock.

    A new sketch leaves out the ``ignored`` features.
    """

    sketch: InputSketch | None = None
    ignored: Sequence[int] = ()

    def learn(
        self,
        source: Source,
        x: np.ndarray,
        y: np.ndarray,
        probs: np.ndarray | None,
        errors: np.ndarray | None = None,
    ) -> None:
        """Take rows that the model has learned. Targets past the length of ``x`` are left out.

        ``probs`` and ``errors`` are those of `InputSketch.learn`, or start with NaN if unknown.
        """
        if not x.size:
            return
        outputs, window, gain, of_features = source
        y = y[: len(x)] if probs is None or y.ndim == 1 else y[: len(x)].argmax(1)
        probs, errors = (
            None if a is None or math.isnan(a[0, 0]) else a[: len(x)] for a in (probs, errors)
        )
        labels, classes, targets = None, 1, None
        if are_class_labels(y):
            labels, classes = y, outputs[0]
        elif y.dtype.kind == "f":  # a target at each pixel or token counts by the row's mean
            targets = y.reshape(len(y), -1)
            targets = targets.mean(1, keepdims=True) if len(outputs) > 1 else targets
        kind = x.shape[1], labels is not None, of_features
        if self.sketch is None or self.sketch.kind != kind:  # other rows start a new one
            self.sketch = InputSketch(*kind, self.ignored)
        self.sketch.learn(x, labels, classes, window, probs, gain, targets, errors)
