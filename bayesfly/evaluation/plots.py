"""Plots. Each draws on ``ax``, or on a new figure, and returns the axes.

Names that come from the user are drawn as text, never as formulas, and are shortened if
they are long. A name in a dict of runs keeps its colour from plot to plot.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from bayesfly.common import checks
from bayesfly.evaluation import calibration, continual
from bayesfly.evaluation._arrays import joined
from bayesfly.evaluation._drawing import axes, bands, colours, finish, named, shortened, text
from bayesfly.evaluation.abstention import accuracy_coverage
from bayesfly.evaluation.diagnostics import SigmaTracker
from bayesfly.evaluation.ood import ood_auroc

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_TICKS = 12
_MOST_BOUNDARIES = 100
_KINDS = ("epistemic", "aleatoric", "total", "novelty", "ood_score")
_LINE_STYLES = ("-", "--", ":", "-.")


def plot_accuracy_matrix(
    result: Any, *, limits: tuple[float, float] = (0, 1), ax: "Axes | None" = None
) -> "Axes":
    """Test accuracy on each task after each task, from a `FitResult` or its matrix.

    The colours span ``limits``, whatever the values, so that plots can be compared.
    """
    matrix = continual.square(result)
    ax, count = axes(ax), len(matrix)
    image = ax.imshow(
        matrix, extent=(0.5, count + 0.5, count + 0.5, 0.5), interpolation="nearest", clim=limits
    )
    ax.figure.colorbar(image, ax=ax, label="accuracy")
    if count <= _MOST_TICKS:
        places = np.arange(1, count + 1)
        names = [text(name) for name in getattr(result, "task_names", places)]
        ax.set_xticks(places, names, rotation=45, ha="right")
        ax.set_yticks(places, names)
        for after, task in np.argwhere(~np.isnan(matrix)):
            colour = "black" if matrix[after, task] > np.mean(image.get_clim()) else "white"
            label = f"{100 * matrix[after, task]:.0f}"
            ax.text(task + 1, after + 1, label, ha="center", va="center", color=colour, size=8)
    ax.set(xlabel="tested on", ylabel="after learning")
    return ax


def plot_learning_curve(
    results: Any, metric: str = "accuracy", *, points: int = 100, ax: "Axes | None" = None
) -> "Axes":
    """Predict-then-learn ``"accuracy"`` or ``"loss"`` along the stream.

    ``results`` is a `FitResult`, a list of them, a dict of either, or a `Comparison`. A list gives
    its mean, in a band of one standard error. Thin vertical lines mark where the tasks change.
    """
    checks.one_of("metric", metric, ("accuracy", "loss"))
    groups, curves = _groups(results), {}
    for name, runs in groups.items():
        histories = [run.history for run in runs]
        if all(np.isnan(getattr(history, metric)).all() for history in histories):
            continue
        bins = min(checks.count("points", points), *(len(one.samples) for one in histories))
        edges = np.linspace(0, min(one.samples.sum() for one in histories), bins + 1)
        curves[name] = edges[1:], [_binned(history, metric, edges) for history in histories]
    if not curves:
        raise ValueError(f"this fit has no history of {metric}")
    lines = bands(ax := axes(ax), curves)
    boundaries = {end for runs in groups.values() for end in runs[0].task_ends[:-1]}
    for end in boundaries if len(boundaries) <= _MOST_BOUNDARIES else ():
        ax.axvline(end, color="0.85", linewidth=0.6, zorder=0)
    return finish(ax, lines, xlabel="samples", ylabel=f"online {metric}")


def plot_average_accuracy(
    results: Any, *, last: int | None = None, ax: "Axes | None" = None
) -> "Axes":
    """After each task, the mean test accuracy on the tasks so far, or on the ``last`` so many.

    It takes what `plot_learning_curve` does, or accuracy matrices as arrays. By default ``last`` is
    as many as were tested.
    """
    groups = {n: list(map(continual.square, runs)) for n, runs in _groups(results).items()}
    matrices = list(itertools.chain(*groups.values()))
    if last is None and (gaps := [m for m in matrices if np.isnan(m[-1]).any()]):
        last = max(min(np.isfinite(matrix[-1]).sum() for matrix in gaps), 1)
    curves = {}
    for name, own in groups.items():
        if len(set(map(len, own))) > 1:
            raise ValueError(f"the runs of {name!r} differ in their number of tasks")
        averages = [continual.average_accuracy(matrix, last) for matrix in own]
        curves[name] = np.arange(1, len(own[0]) + 1), averages
    ax, tasks = axes(ax), "the tasks so far" if last is None else f"the last {last} tasks"
    lines = bands(ax, curves, marker="o" if max(map(len, matrices)) <= 30 else "", markersize=4)
    ax.locator_params("x", integer=True)
    return finish(ax, lines, xlabel="tasks learned", ylabel=f"mean accuracy on {tasks}")


def _groups(results: Any) -> dict[str, list[Any]]:
    """The runs under each name that has any."""
    listed = {
        n: runs if isinstance(runs, list | tuple) else [runs] for n, runs in named(results).items()
    }
    if not (groups := {name: list(runs) for name, runs in listed.items() if runs}):
        raise ValueError("there is no run to plot")
    return groups


def _binned(history: Any, metric: str, edges: np.ndarray) -> np.ndarray:
    samples, values = history.samples, getattr(history, metric)
    sums, known = (
        np.diff(np.interp(edges, np.r_[0, samples.cumsum()], np.r_[0, np.nancumsum(part)]))
        for part in (values * samples, ~np.isnan(values) * samples)
    )
    return sums / np.where(known, known, np.nan)


def plot_uncertainty(
    predictions: Any, kind: str = "epistemic", *, bins: int = 40, ax: "Axes | None" = None
) -> "Axes":
    """Histograms of one kind of uncertainty, for a `Prediction` or scores, or a dict of either."""
    checks.one_of("kind", kind, _KINDS)
    scores = {name: _scores(found, kind) for name, found in named(predictions).items()}
    edges = np.histogram_bin_edges(np.concatenate(list(scores.values())), bins)
    ax, colour = axes(ax), colours(scores)
    shapes = {
        name: ax.stairs(
            np.histogram(values, edges)[0] / len(values),
            edges,
            fill=True,
            alpha=0.55,
            facecolor=colour[name],
        )
        for name, values in scores.items()
    }
    label = kind if kind in ("novelty", "ood_score") else f"{kind} uncertainty"
    return finish(ax, shapes, xlabel=label, ylabel="fraction of inputs")


def plot_roc(
    known: Any, unknown: Any, *, kind: str = "ood_score", ax: "Axes | None" = None
) -> "Axes":
    """How a ``kind`` of score finds ``unknown``: a `Prediction` or scores, or a dict of either."""
    ax, familiar, lines = axes(ax), np.sort(_scores(known, checks.one_of("kind", kind, _KINDS))), {}
    ax.plot([0, 1], [0, 1], ":", color="grey")
    colour = colours(named(unknown))
    for name, found in named(unknown).items():
        strange = np.sort(_scores(found, kind))
        cuts = np.union1d(familiar, strange)
        rates = [np.r_[1 - np.searchsorted(s, cuts) / len(s), 0] for s in (familiar, strange)]
        area = f"AUROC {ood_auroc(familiar, strange):.3f}"
        lines[f"{shortened(name, 26)}, {area}" if name else area] = ax.plot(
            *rates, color=colour[name]
        )[0]
    return finish(ax, lines, xlabel="known inputs flagged", ylabel="unknown inputs flagged")


def plot_reliability(
    probs: Any, labels: Any, *, bins: int = 15, ax: "Axes | None" = None
) -> "Axes":
    """Accuracy against confidence. Each dot's area shows how many rows it stands for."""
    probs = getattr(probs, "probs", probs)
    counts, confidence, hits = calibration.reliability(probs, labels, bins)
    ax, used = axes(ax), counts > 0
    ax.plot([0, 1], [0, 1], ":", color="grey")
    x, y = confidence[used] / counts[used], hits[used] / counts[used]
    (line,) = ax.plot(x, y)
    ax.scatter(x, y, 8 + 200 * counts[used] / counts.sum(), color=line.get_color())
    error = calibration.expected_calibration_error(probs, labels, bins)
    return finish(ax, {f"ECE {error:.3f}": line}, xlabel="confidence", ylabel="accuracy")


def plot_band(
    prediction: Any, y: Any = None, *, x: Any = None, level: float = 0.9, ax: "Axes | None" = None
) -> "Axes":
    """A regression's mean and central interval, and the targets if they are given.

    Args:
        prediction: A `Prediction` of one output, or a tuple of arrays (low, mean, high).
        y: The targets. Those outside the band are marked.
        x: Where each row stands on the horizontal axis, such as a time. By default, its number.
        level: The interval's level.
    """
    if not isinstance(prediction, tuple):
        ends = prediction.interval(level)
        prediction = ends[0], prediction.mean, ends[1]
    low, mean, high = (joined(part, "the prediction") for part in prediction)
    places = np.arange(len(mean)) if x is None else np.ravel(checks.as_array(x))
    targets = mean if y is None else joined(y, "y")
    if not len(mean) == len(places) == len(targets):
        raise ValueError(f"{len(mean)} predictions need as many places in x, and targets in y")
    order, ax = np.argsort(places, kind="stable"), axes(ax)
    places, low, mean, high, targets = (a[order] for a in (places, low, mean, high, targets))
    (line,) = ax.plot(places, mean, linewidth=1)
    band = ax.fill_between(places, low, high, color=line.get_color(), alpha=0.25, linewidth=0)
    entries = {"mean": line, f"{level:.0%} interval": band}
    if y is not None:
        inside = (low <= targets) & (targets <= high)
        dots = ax.scatter(places, targets, 5, np.where(inside, "0.2", "C3"), linewidths=0, zorder=3)
        entries[f"targets, {inside.mean():.0%} inside"] = dots
    return finish(ax, entries, xlabel="row" if x is None else "", ylabel="target")


def plot_accuracy_coverage(novelty: Any, correct: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Accuracy on the rows that are answered, as the least familiar are left out."""
    ax = axes(ax)
    ax.plot(*accuracy_coverage(_scores(novelty, "novelty"), correct))
    return finish(ax, {}, xlabel="fraction answered", ylabel="accuracy")


def plot_sigma(
    trackers: SigmaTracker | Mapping[str, SigmaTracker], *, ax: "Axes | None" = None
) -> "Axes":
    """Each layer's mean sigma over time, from a `SigmaTracker` or a dict of them."""
    ax, lines = axes(ax), {}
    colour = colours(named(trackers))
    for run, tracker in named(trackers).items():
        styles = itertools.cycle(_LINE_STYLES if run else _LINE_STYLES[:1])
        for (name, values), style in zip(tracker.sigmas.items(), styles, strict=False):
            (line,) = ax.plot(tracker.steps, values, linestyle=style, color=colour[run])
            lines[f"{run}, {name}" if run else name] = line
    return finish(ax, lines, xlabel="step", ylabel="mean sigma", yscale="log")


def plot_kenyon_activity(
    model: Any, x: Any, labels: Any, *, cells: int = 300, ax: "Axes | None" = None
) -> "Axes":
    """How often the busiest cells of a fly model or expansion fire for each class."""
    expansion = getattr(model, "expansion", model)
    active = expansion.encode(torch.tensor(checks.as_array(x)).to(expansion.gain))[0].cpu().numpy()
    classes, group = np.unique(checks.as_array(labels).ravel(), return_inverse=True)
    if len(group) != len(active):
        raise ValueError(f"x and labels differ in length: {len(active)} and {len(group)}")
    rates = np.zeros((len(classes), expansion.kenyon_cells))
    np.add.at(rates, (group[:, None], active), (1 / np.bincount(group))[group, None])
    busiest = rates[:, np.argsort(-rates.max(axis=0))[: checks.count("cells", cells)]]
    ax = axes(ax)
    shown = busiest[:, np.argsort(busiest.argmax(axis=0), kind="stable")]
    image = ax.imshow(shown, aspect="auto", interpolation="nearest", cmap="magma")
    ax.figure.colorbar(image, ax=ax, label="fraction of inputs that fire it")
    if len(classes) <= 2 * _MOST_TICKS:
        ax.set_yticks(range(len(classes)), [text(name) for name in classes])
    return finish(ax, {}, xlabel="Kenyon cell, by preferred class", ylabel="class")


def plot_extremes(
    images: Any,
    prediction: Any,
    *,
    count: int = 8,
    names: Sequence[Any] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The images of least and most ``novelty``, under their predicted labels or those ``names``."""
    pictures, order = checks.as_array(images), np.argsort(_scores(prediction, "novelty"))
    if len(pictures) != len(order):
        raise ValueError(f"there are {len(pictures)} images for {len(order)} predictions")
    count, ax = min(checks.count("count", count), len(order)), axes(ax, (8, 2.8))
    labels = getattr(prediction, "labels", None)
    for row, chosen in enumerate((order[:count], order[::-1][:count])):
        top = 1.4 * row
        for column, index in enumerate(chosen):
            extent = (column + 0.04, column + 0.96, top + 0.92, top)
            ax.imshow(_picture(pictures[index]), cmap="gray_r", extent=extent)
            if labels is not None:
                name = labels[index] if names is None else names[labels[index]]
                ax.text(column + 0.5, top - 0.06, text(name, 12), ha="center", size=9)
    ax.set(xlim=(0, count), ylim=(2.4, -0.35), xticks=[], frame_on=False)
    ax.set_yticks([0.46, 1.86], ["most certain", "least certain"])
    ax.tick_params(length=0)
    return ax


def _picture(image: np.ndarray) -> np.ndarray:
    if image.ndim == 1 and (side := round(len(image) ** 0.5)) ** 2 == len(image):
        image = image.reshape(side, side)
    if image.ndim == 3 and len(image) in (1, 3, 4):
        image = np.moveaxis(image, 0, 2)
    if image.ndim not in (2, 3):
        raise ValueError(f"an array of the shape {image.shape} is not an image")
    image = image.astype(float)
    return (image - image.min()) / (np.ptp(image) or 1)


def _scores(found: Any, kind: str) -> np.ndarray:
    return joined(getattr(found, kind, found), kind)
