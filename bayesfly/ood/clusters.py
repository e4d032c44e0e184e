"""Running low-rank Gaussians, one or a few for each class, that forget with the memory window."""

from typing import Any, NamedTuple, Self

import numpy as np

from bayesfly.common.state import State
from bayesfly.kernels.ood import layout
from bayesfly.kernels.ood.layout import AGE, MASS, PICKED, REST, SEEN, TOTAL, VARIANCES

_NO_LABELS, _NO_PROBS = np.zeros(0, np.int64), np.zeros((0, 0), np.float32)
_KEPT_MEASURES, _KEPT_AT_LEAST = 1536, 24  # shared among the classes, and for each cluster
_ARRAYS = dict.fromkeys(("vectors", "history", "drift"), "f4") | {"stats": "f8", "clock": "f8"}


class Pace(NamedTuple):
    """How much of the stream is looked at.

    Attributes:
        class_rows: A class is sampled at the rate ``class_rows`` / (its cluster's rows), plus
        stream_rows: this over all the remembered rows.
        least: The rate below which the sample is not thinned.
        recency: How many times its due the newest row counts. Above 1, the first rough estimates
            fade sooner.
        shift: A class starts a new cluster once its latest rows' mean offset, squared, is this
            share of its variance, and more than chance explains. 0 is never.
        seeds: The clusters that a class's first rows start.
    """

    class_rows: float
    stream_rows: float
    least: float
    recency: float
    shift: float = 0
    seeds: int = 0


class Clusters:
    """Each cluster has a mean, a few principal directions, and the variance that those leave.

    A row goes to the nearest cluster of its class. Which rows are sampled depends on their number
    in the stream, so the result does not depend on how the stream is cut into calls.

    Args:
        width: Of a row.
        rank: Directions a cluster.
        per_class: Clusters a class.
        shortlist: The clusters that a row is measured against. With 0, nothing is measured.

    Attributes:
        vectors: Each cluster's mean and then its directions, (clusters, 1 + rank, width).
        stats: A row a cluster, as in `layout`.
        clock: The rows that have passed, and the same in windows.
        history: The measures of each cluster's latest rows before it learned them, newest first.
        drift: For each class, a running mean of its latest rows' offsets from their clusters.
    """

    def __init__(self, width: int, rank: int, per_class: int, shortlist: int) -> None:
        self.per_class = per_class
        self.vectors: np.ndarray = np.zeros((0, 1 + min(rank, width), width), np.float32)
        self.stats: np.ndarray = np.zeros((0, VARIANCES + min(rank, width)))
        self.clock = np.zeros(2)
        self.history = np.zeros((0, _KEPT_MEASURES * bool(shortlist), layout.MEASURES), np.float32)
        self.drift: np.ndarray = np.zeros((0, width * bool(shortlist)), np.float32)
        self._work = np.zeros((2, width), np.float32), np.zeros((2, shortlist))
        self._latest = np.zeros((1, layout.MEASURES), np.float32)

    @property
    def width(self) -> int:
        return self.vectors.shape[2]

    @property
    def masses(self) -> np.ndarray:
        """The rows that each cluster stands for now."""
        return layout.masses(self.stats, self.clock)

    def make_room(self, classes: int) -> None:
        """Have clusters for so many classes. Labels beyond them share the earlier ones'."""
        clusters = classes * self.per_class
        if (missing := clusters - len(self.stats)) > 0:
            kept = max(_KEPT_MEASURES // classes, _KEPT_AT_LEAST)
            self.vectors, self.stats, self.history = (
                np.concatenate([part, np.zeros((missing, *part.shape[1:]), part.dtype)])
                for part in (self.vectors, self.stats, self.history[:, :kept])
            )
            self.drift = np.pad(self.drift, ((0, classes - len(self.drift)), (0, 0)))

    def widen(self, per_class: int) -> None:
        """Have so many clusters for each class."""
        if per_class <= self.per_class:
            return
        for name in ("vectors", "stats", "history"):
            part = getattr(self, name)
            wider = np.zeros((len(part) // self.per_class, per_class, *part.shape[1:]), part.dtype)
            wider[:, : self.per_class] = part.reshape(len(wider), self.per_class, *part.shape[1:])
            setattr(self, name, wider.reshape(-1, *part.shape[1:]))
        self.per_class = per_class

    def learn(
        self,
        x: np.ndarray,
        labels: np.ndarray | None,
        probs: np.ndarray | None,
        gain: np.ndarray,
        window: float,
        pace: np.ndarray,
        most_per_class: int = 0,
    ) -> None:
        """Learn from ``x * gain``, with a window in rows."""
        from bayesfly.kernels.ood import learning

        labels = _NO_LABELS if labels is None else labels
        probs = _NO_PROBS if probs is None else probs
        while True:
            state = self._operands(gain), self.history, self._latest, self.drift
            settings = self.per_class, int(self.per_class < most_per_class), 1 / window, pace
            if not (taken := int(learning.learn(x, labels, probs, *state, *settings))):
                return
            self.widen(self.per_class + 1)
            x, labels, probs = x[taken:], labels[taken:], probs[taken:]

    def measure(self, x: np.ndarray, gain: np.ndarray) -> np.ndarray:
        """The measures of ``x * gain``, (rows, MEASURES), with ERROR_PROB left open."""
        from bayesfly.kernels.ood import measuring

        found = np.zeros((len(x), layout.MEASURES), np.float32)
        measuring.measure(x, self._operands(gain), found)
        return found

    def _operands(self, gain: np.ndarray) -> tuple[np.ndarray, ...]:
        """What both kernels read."""
        return gain, self.vectors, self.stats, self.clock, *self._work

    def rescale(self, factor: np.ndarray, shift: np.ndarray) -> None:
        """Become the clusters of the rows ``x * factor + shift``."""
        self.drift[:] = 0
        for c in np.flatnonzero(self.stats[:, MASS]):
            vectors, stats = self.vectors[c], self.stats[c]
            spans = np.sqrt(stats[VARIANCES:, None]) * vectors[1:] * factor
            _, singular, vectors[1:] = np.linalg.svd(spans, full_matrices=False)
            vectors[0] = vectors[0] * factor + shift
            growth = np.square(singular).sum() / (stats[VARIANCES:].sum() or 1)
            stats[[TOTAL, REST]] *= growth
            stats[VARIANCES:] = singular**2

    def merge(self, other: Self) -> None:
        """Add what ``other`` remembers, as if its rows had come after these."""
        self.make_room(len(other.stats) // other.per_class)
        self.widen(max(other.per_class, 3))  # so that shards of other regimes can stay apart
        theirs, rows = other.masses, self.clock[layout.ROWS]
        for source in np.flatnonzero(theirs).tolist():
            first = source // other.per_class * self.per_class
            mine, means = (a[first : first + self.per_class] for a in (self.masses, self.vectors))
            gaps = np.square(means[:, 0] - other.vectors[source, 0], dtype=float).sum(1)
            # A free cluster takes it, unless it nearly coincides with one that is in use.
            target = first + int(np.where(mine > 0, gaps, other.stats[source, TOTAL] / 2).argmin())
            self._pool(target, mine[target - first], other, source, theirs[source])
            self.stats[target, [AGE, SEEN]] = (
                self.clock[layout.WINDOWS],
                rows + other.stats[source, SEEN],
            )
        self.clock[layout.ROWS] += other.clock[layout.ROWS]

    def _pool(self, target: int, mass: float, other: Self, source: int, added: float) -> None:
        """Give a cluster the mean and covariance of its own rows and another's together."""
        shares = np.array([mass, added]) / (mass + added)
        vectors = np.stack([self.vectors[target], other.vectors[source]]).astype(float)
        stats = np.stack([self.stats[target] * (mass > 0), other.stats[source]])
        lengths = np.sqrt(shares[:, None] * stats[:, VARIANCES:])
        gap = np.sqrt(shares.prod()) * (vectors[0, 0] - vectors[1, 0])
        factor = np.vstack([*(lengths[..., None] * vectors[:, 1:]), gap])
        _, singular, directions = np.linalg.svd(factor, full_matrices=False)
        rank, pooled = lengths.shape[1], self.stats[target]
        self.vectors[target] = np.vstack([shares @ vectors[:, 0], directions[:rank]])
        pooled[MASS], pooled[PICKED] = mass + added, stats[:, PICKED].sum()
        pooled[TOTAL] = shares @ stats[:, TOTAL] + gap @ gap
        pooled[REST] = shares @ stats[:, REST] + np.square(singular[rank:]).sum()
        pooled[VARIANCES:] = singular[:rank] ** 2
        # The two histories are interleaved by how far back each entry lies in its own stream.
        both = self.history[target], other.history[source]
        places = [
            np.arange(1, len(h) + 1) / (n + 1e-9)
            for h, n in zip(both, stats[:, PICKED], strict=True)
        ]
        order = np.argsort(np.concatenate(places), kind="stable")
        self.history[target] = np.concatenate(both)[order[: len(both[0])]]

    def state_dict(self) -> State:
        """All that has been learned. These are the live arrays."""
        return {name: getattr(self, name) for name in _ARRAYS}

    @classmethod
    def from_state_dict(cls, state: State, *sizes: int) -> Self:
        """With copies of the arrays. Their shapes are checked, since the kernels do not."""
        new, clusters = cls(*sizes), len(state["stats"])
        found = {name: np.array(state[name], kind, order="C") for name, kind in _ARRAYS.items()}
        wanted = {
            "vectors": (clusters, *new.vectors.shape[1:]),
            "stats": (clusters, new.stats.shape[1]),
            "clock": (2,),
            "drift": (clusters // new.per_class, new.drift.shape[1]),
            "history": (clusters, *found["history"].shape[1:2], layout.MEASURES),
        }
        if clusters % new.per_class or any(found[k].shape != wanted[k] for k in wanted):
            raise ValueError("the stored sketch is damaged: its arrays do not fit one another")
        vars(new).update(found)
        return new

    def __getstate__(self) -> dict[str, Any]:
        """Without the latest row, which is still in the kernels' working space."""
        return vars(self) | {"_work": tuple(map(np.zeros_like, self._work))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Copied, since joblib may have mapped the arrays read-only."""
        copies = {name: np.array(state[name]) for name in (*_ARRAYS, "_latest")}
        vars(self).update(state, **copies, _work=tuple(map(np.array, state["_work"])))
