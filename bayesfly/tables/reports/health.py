"""What `monitor` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesfly.evaluation._drawing import bars
from bayesfly.tables.encoding.encoder import TableEncoder
from bayesfly.tables.reports import monitor
from bayesfly.tables.reports.histograms import EARLIER, RECENT, Histograms
from bayesfly.tables.reports.monitor import COVERED, FLAGGED, JUDGED, LOSS, SCORED, WINDOW, Monitor
from bayesfly.tables.reports.owners import Owners

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LATEST = 1000  # rows
_RARE = 5  # rows, below which a category is pooled with the other rare ones of its column
_FIGURES = {"loss": (LOSS, JUDGED), "coverage": (COVERED, JUDGED), "flagged": (FLAGGED, SCORED)}


@dataclass(frozen=True, repr=False)
class Health:
    """How an estimator has fared on its latest 1,000 rows or so, before it learned them.

    Attributes:
        loss: The log loss, or in regression the mean absolute error. NaN if no row was judged.
        coverage: The share of rows whose 90% set or interval held the truth.
        flagged: The share that were unfamiliar, at an `ood_score` of 0.95. About 5% is normal.
        moved: For each column, how far its latest values are from the earlier ones, from 0 to 1,
            with the largest first. Times are left out.
        history: Arrays of the three figures for each window of 250 rows, and its last "row".
    """

    loss: float
    coverage: float
    flagged: float
    moved: dict[str, float]
    history: dict[str, np.ndarray]

    def plot(self) -> "Figure":
        """The three figures over time, and the columns that moved most."""
        from matplotlib import pyplot

        mosaic: Any = [[name, "moved"] for name in _FIGURES]
        figure, axes = pyplot.subplot_mosaic(
            mosaic, figsize=(9, 4.8), width_ratios=(2, 1), layout="constrained"
        )
        aims = {"coverage": monitor.LEVEL, "flagged": 1 - monitor.THRESHOLD}
        for name in _FIGURES:
            known = ~np.isnan(self.history[name])
            axes[name].plot(self.history["row"][known], self.history[name][known], ".-", ms=3)
            axes[name].set(ylabel=name, xlabel="rows learned" if name == "flagged" else "")
            if name in aims:
                axes[name].axhline(aims[name], color="grey", linestyle=":")
                axes[name].sharex(axes["loss"])
        bars(axes["moved"], self.moved).set(xlabel="distance from earlier rows", xlim=(0, 1))
        return figure

    def __repr__(self) -> str:
        moved = ", ".join(f"{name!r} {far:.2f}" for name, far in list(self.moved.items())[:3])
        return (
            f"Health(loss={self.loss:.4g}, coverage={self.coverage:.1%}, "
            f"flagged={self.flagged:.1%}, moved most: {moved})"
        )


def health(seen: Monitor, encoder: TableEncoder) -> Health:
    seen.settle()
    numbers = np.array(sorted(seen.windows), int)
    sums = np.array([seen.windows[number] for number in numbers]).reshape(-1, SCORED + 1)
    ends = np.minimum((numbers + 1) * WINDOW, seen.rows)
    latest = sums[ends > seen.rows - _LATEST].sum(axis=0)
    with np.errstate(invalid="ignore"):
        history = {name: sums[:, total] / sums[:, n] for name, (total, n) in _FIGURES.items()}
        figures = [float(latest[total] / latest[n]) for total, n in _FIGURES.values()]
    loss, coverage, flagged = figures
    return Health(
        loss, coverage, flagged, _moved(seen.histograms, encoder), {"row": ends} | history
    )


def _moved(counts: Histograms, encoder: TableEncoder) -> dict[str, float]:
    """Kolmogorov's distance for numbers. For categories, the total variation beyond chance."""
    owners, keys = Owners(encoder), np.r_[0, encoder.vocabulary.keys]
    counts.make_room(encoder.width, len(keys))
    distances = np.zeros(len(owners.names) + 1)
    if counts.rows.all():
        below = counts.numbers.cumsum(axis=2) / counts.rows[:, None, None]
        np.maximum.at(distances, owners.inputs, np.abs(below[RECENT] - below[EARLIER]).max(axis=1))
        columns = np.where(
            counts.slots < 0, owners.of_keys(keys), np.r_[owners.slots, -1][counts.slots]
        )
        for column in np.unique(columns[1:]).tolist():
            own = counts.units[:2, 1:][:, columns[1:] == column]
            distances[column] = max(distances[column], _variation(own, counts.rows))
    order = [at for at in np.argsort(-distances[:-1], kind="stable") if at not in owners.times]
    return {owners.names[at]: float(distances[at]) for at in order}


def _variation(counts: np.ndarray, rows: np.ndarray) -> float:
    rare = counts.sum(axis=0) < _RARE
    counts = np.column_stack([counts[:, ~rare], counts[:, rare].sum(axis=1)])
    rates, pooled = counts / rows[:, None], counts.sum(axis=0) / rows.sum()
    chance = np.sqrt(2 / np.pi * pooled * (1 - pooled).clip(0) * (1 / rows).sum())
    excess = np.abs(rates[RECENT] - rates[EARLIER]).sum() - chance.sum()
    return float(max(excess, 0) / max(rates.sum(), 1))
