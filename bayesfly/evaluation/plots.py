"""Plots. Each draws on ``ax``, or on a new figure, and returns the axes.

Names that come from the user are drawn as they are, never as formulas.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from bayesfly.common import checks
from bayesfly.evaluation import calibration, continual
from bayesfly.evaluation._arrays import joined
from bayesfly.evaluation.abstention import accuracy_coverage
from bayesfly.evaluation.diagnostics import SigmaTracker
from bayesfly.evaluation.ood import ood_auroc

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_TICKS = 12


def plot_accuracy_matrix(result: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Test accuracy on each task after each task, from a `FitResult` or its matrix."""
    matrix = continual.square(result)
    ax, count = _axes(ax), len(matrix)
    image = ax.imshow(matrix, extent=(0.5, count + 0.5, count + 0.5, 0.5), interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="accuracy")
    if count <= _MOST_TICKS:
        places = np.arange(1, count + 1)
        names = [_text(name) for name in getattr(result, "task_names", places)]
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
    """Predict-then-learn ``"accuracy"`` or ``"loss"`` of a `FitResult`, or of a dict of them."""
    checks.one_of("metric", metric, ("accuracy", "loss"))
    ax, lines = _axes(ax), {}
    for name, result in _named(results).items():
        samples, values = result.history.samples, getattr(result.history, metric)
        if np.isnan(values).all():
            raise ValueError(f"this fit has no history of {metric}")
        groups = min(checks.count("points", points), len(samples))
        starts = np.arange(groups) * len(samples) // groups
        sizes = np.add.reduceat(samples, starts)
        lines[name] = ax.plot(sizes.cumsum(), np.add.reduceat(values * samples, starts) / sizes)[0]
    return _finish(ax, lines, xlabel="samples", ylabel=f"online {metric}")


def plot_uncertainty(
    predictions: Any, kind: str = "epistemic", *, bins: int = 40, ax: "Axes | None" = None
) -> "Axes":
    """Histograms of one kind of uncertainty, for a `Prediction` or scores, or a dict of either."""
    checks.one_of("kind", kind, ("epistemic", "aleatoric", "total", "novelty"))
    scores = {name: _scores(found, kind) for name, found in _named(predictions).items()}
    edges = np.histogram_bin_edges(np.concatenate(list(scores.values())), bins)
    ax = _axes(ax)
    shapes = {
        name: ax.stairs(np.histogram(values, edges)[0] / len(values), edges, fill=True, alpha=0.55)
        for name, values in scores.items()
    }
    label = kind if kind == "novelty" else f"{kind} uncertainty"
    return _finish(ax, shapes, xlabel=label, ylabel="fraction of inputs")


def plot_roc(known: Any, unknown: Any, *, ax: "Axes | None" = None) -> "Axes":
    """How novelty finds ``unknown``: a `Prediction` or scores, or a dict of either."""
    ax, familiar, lines = _axes(ax), np.sort(_scores(known, "novelty")), {}
    ax.plot([0, 1], [0, 1], ":", color="grey")
    for name, found in _named(unknown).items():
        strange = np.sort(_scores(found, "novelty"))
        cuts = np.union1d(familiar, strange)
        rates = [np.r_[1 - np.searchsorted(s, cuts) / len(s), 0] for s in (familiar, strange)]
        area = f"AUROC {ood_auroc(familiar, strange):.3f}"
        lines[f"{name}, {area}" if name else area] = ax.plot(*rates)[0]
    return _finish(ax, lines, xlabel="known inputs flagged", ylabel="unknown inputs flagged")


def plot_reliability(
    probs: Any, labels: Any, *, bins: int = 15, ax: "Axes | None" = None
) -> "Axes":
    """Accuracy against confidence. Each dot's area shows how many rows it stands for."""
    probs = getattr(probs, "probs", probs)
    counts, confidence, hits = calibration.reliability(probs, labels, bins)
    ax, used = _axes(ax), counts > 0
    ax.plot([0, 1], [0, 1], ":", color="grey")
    x, y = confidence[used] / counts[used], hits[used] / counts[used]
    (line,) = ax.plot(x, y)
    ax.scatter(x, y, 8 + 200 * counts[used] / counts.sum(), color=line.get_color())
    error = calibration.expected_calibration_error(probs, labels, bins)
    return _finish(ax, {f"ECE {error:.3f}": line}, xlabel="confidence", ylabel="accuracy")


def plot_accuracy_coverage(novelty: Any, correct: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Accuracy on the rows that are answered, as the least familiar are left out."""
    ax = _axes(ax)
    ax.plot(*accuracy_coverage(_scores(novelty, "novelty"), correct))
    return _finish(ax, {}, xlabel="fraction answered", ylabel="accuracy")


def plot_sigma(
    trackers: SigmaTracker | Mapping[str, SigmaTracker], *, ax: "Axes | None" = None
) -> "Axes":
    """Each layer's mean sigma over time, from a `SigmaTracker` or a dict of them."""
    ax, lines = _axes(ax), {}
    for run, tracker in _named(trackers).items():
        for name, values in tracker.sigmas.items():
            lines[f"{run}, {name}" if run else name] = ax.plot(tracker.steps, values)[0]
    return _finish(ax, lines, xlabel="step", ylabel="mean sigma", yscale="log")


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
    ax = _axes(ax)
    shown = busiest[:, np.argsort(busiest.argmax(axis=0), kind="stable")]
    image = ax.imshow(shown, aspect="auto", interpolation="nearest", cmap="magma")
    ax.figure.colorbar(image, ax=ax, label="fraction of inputs that fire it")
    if len(classes) <= 2 * _MOST_TICKS:
        ax.set_yticks(range(len(classes)), [_text(name) for name in classes])
    return _finish(ax, {}, xlabel="Kenyon cell, by preferred class", ylabel="class")


def plot_extremes(
    images: Any,
    prediction: Any,
    *,
    count: int = 8,
    names: Sequence[Any] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The most and the least familiar images, under their predicted labels or those ``names``."""
    pictures, order = checks.as_array(images), np.argsort(_scores(prediction, "novelty"))
    if len(pictures) != len(order):
        raise ValueError(f"there are {len(pictures)} images for {len(order)} predictions")
    count, ax = min(checks.count("count", count), len(order)), _axes(ax, (8, 2.8))
    labels = getattr(prediction, "labels", None)
    for row, chosen in enumerate((order[:count], order[::-1][:count])):
        top = 1.4 * row
        for column, index in enumerate(chosen):
            extent = (column + 0.04, column + 0.96, top + 0.92, top)
            ax.imshow(_picture(pictures[index]), cmap="gray_r", extent=extent)
            if labels is not None:
                name = labels[index] if names is None else names[labels[index]]
                ax.text(column + 0.5, top - 0.06, _text(name), ha="center", size=9)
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


def _axes(ax: "Axes | None", size: tuple[float, float] = (5.5, 3.8)) -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=size, layout="constrained")[1]


def _finish(ax: "Axes", entries: Mapping[str, Any], **settings: Any) -> "Axes":
    for name, artist in entries.items():
        if name:
            # matplotlib hides a label that starts with an underscore.
            artist.set_label(" " * name.startswith("_") + _text(name))
    if any(entries):
        ax.legend(frameon=False)
    ax.set(**settings)
    return ax


def _text(name: Any) -> str:
    return str(name).replace("$", r"\$")


def _named(things: Any) -> dict[str, Any]:
    return {str(k): v for k, v in things.items()} if isinstance(things, Mapping) else {"": things}


def _scores(found: Any, kind: str) -> np.ndarray:
    return joined(getattr(found, kind, found), kind)
