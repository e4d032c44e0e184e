"""Rehearsal from a running low-rank Gaussian for each class."""

import math

import numpy as np

from bayesfly.common import checks
from bayesfly.common.batch import are_class_labels
from bayesfly.common.state import prefixed, section
from bayesfly.inference.replay.base import Learned, Replay
from bayesfly.kernels.ood import layout
from bayesfly.models.scaling import RunningScale
from bayesfly.ood.clusters import Clusters, Pace

_MOST_NUMBERS = 2**28  # a gigabyte


class GaussianReplay(Replay):
    """Rehearses rows drawn from each class's mean and principal directions.

    ::

        class ~ its share of the remembered rows
        x     = mean + stretch sum_i sqrt(variance_i) e_i direction_i,   e_i ~ N(0, 1)

    The mean and the leading principal directions of each class are running estimates, which
    forget with the rule's window. The stretch gives the rows the class's whole variance, of
    which the directions hold only a part. These statistics hide no row of a small class: the mean
    of a class of one row is that row.

    Columns in very different units are first brought to one scale, or the directions would follow
    the largest alone.

    Args:
        rank: Directions a class.
        rows: Rehearsed rows for each real one.
    """

    name = "gaussian"
    _ahead = 128
    _least_share = 1 / 8  # of a class's rows, which its Gaussian learns from

    def __init__(self, rank: int = 64, rows: int = 3) -> None:
        super().__init__(rows)
        self.rank = checks.count("rank", rank)
        self._clusters: Clusters | None = None

    def _check(self, x: np.ndarray, y: np.ndarray) -> None:
        if not are_class_labels(y) or x.dtype.kind != "f":
            raise ValueError(
                "replay='gaussian' needs real-valued inputs and one class number a sample: use "
                "replay='reservoir', or put a frozen encoder in front of a fly model"
            )
        shape = tuple(self.memory["shape"].tolist()) if self.memory else x.shape[1:]
        if shape != x.shape[1:]:
            raise ValueError(
                f"replay='gaussian' remembers inputs of shape {shape}, and these have {x.shape[1:]}"
            )
        numbers = (int(y.max()) + 1) * (1 + min(self.rank, x[0].size)) * x[0].size
        if numbers > _MOST_NUMBERS:
            raise ValueError(
                f"replay='gaussian' would keep {numbers:,} numbers, and the limit is "
                f"{_MOST_NUMBERS:,}: lower its rank, or put a frozen encoder in front"
            )

    def remember(self, learned: Learned) -> None:
        rows = np.ascontiguousarray(learned.x.reshape(len(learned.x), -1), np.float32)
        clusters = self._current(rows.shape[1])
        clusters.make_room(int(learned.y.max()) + 1)
        pace = np.array(Pace(class_rows=256, stream_rows=0, least=self._least_share, recency=2))
        scale, window, done = self._scale(clusters.width), max(learned.window, 64), 0
        while done < len(rows):
            before, part = scale, slice(done, done := done + scale.rows_to_check)
            clusters.learn(rows[part], learned.y[part], None, _gain(scale), window, pace)
            scale = scale.observed(rows[part], None)
            if done <= len(rows):
                scale = scale.checked(before.is_early, length_matters=False, reluctant=False)
                if ((factor := _gain(scale) / _gain(before)) != 1).any():
                    clusters.rescale(factor, np.zeros_like(factor))
        shape = np.array(learned.x.shape[1:], np.int64)
        self.memory = (
            clusters.state_dict() | {"shape": shape} | prefixed("scale", scale.state_dict())
        )

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        from bayesfly.kernels.ood.combining import combine

        shape = self.memory["shape"].tolist()
        clusters = self._current(math.prod(shape))
        # One draw from each of `count` equal bands, so that every class gets close to its share.
        cumulative = np.cumsum(clusters.masses)
        bands = (np.arange(count) + rng.random()) / count * cumulative[-1]
        labels = np.searchsorted(cumulative, bands, side="right").clip(max=len(cumulative) - 1)
        stats = clusters.stats[labels]
        variances = stats[:, layout.VARIANCES :]
        stretch = stats[:, layout.TOTAL] / np.maximum(variances.sum(1), 1e-300)
        lengths = np.sqrt(variances * stretch[:, None]) * rng.standard_normal(variances.shape)
        rows = np.empty((count, clusters.width), np.float32)
        combine(clusters.vectors, labels, lengths.astype(np.float32), rows)
        if (scale := self._scale(clusters.width)).applied:
            rows /= _gain(scale)
        order = rng.permutation(count)  # only now, so that a class's directions stayed in the cache
        return rows[order].reshape(count, *shape), labels[order]

    def _scale(self, width: int) -> RunningScale:
        stored = section("scale", self.memory)
        return RunningScale.from_state_dict(stored) if stored else RunningScale.of(width)

    def _current(self, width: int) -> Clusters:
        """The clusters whose arrays are ``memory``, which a checkpoint may have replaced."""
        clusters = self._clusters
        if clusters is None or clusters.vectors is not self.memory.get("vectors"):
            sizes = width, self.rank, 1, 0  # one cluster a class, and no shortlist
            if not self.memory:
                clusters = self._clusters = Clusters(*sizes)
            else:
                clusters = self._clusters = Clusters.from_state_dict(self.memory, *sizes)
                self.memory |= clusters.state_dict()
        return clusters


def _gain(scale: RunningScale) -> np.ndarray:
    return scale.affine[1].astype(np.float32)
