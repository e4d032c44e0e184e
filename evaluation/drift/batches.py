"""Streams whose labels come a batch at a time, with no option, and a table that nobody cleaned."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import bayesfly
from bayesfly.evaluation import expected_calibration_error
from evaluation.common import report, sweep
from evaluation.drift import streams
from evaluation.drift.streams import CLASSES, REGRESSION, SETTLING, Stream

BATCH = 1000
FEEDS = (("adaptive", 1), ("adaptive", BATCH), ("full", BATCH))  # heads, and labels at a time
Results = list[dict[str, Any]]


def _before_learning(
    model: Any, stream: Stream, tiny: bool
) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
    """Each batch but the first, just before the model learns it."""
    size = len(stream.y) // 4 if tiny else BATCH
    for start in range(0, len(stream.y), size):
        x, y = stream.x[start : start + size], stream.y[start : start + size]
        if start:
            yield x, y
        model.partial_fit(x, y)


def measure(stream: str, seed: int, tiny: bool) -> dict[str, Any]:
    """Rows of a class that no batch has brought yet count as misses, and not for the ECE."""
    rows, found = streams.read(stream, tiny), []
    if stream in REGRESSION:
        regressor = bayesfly.FlyRegressor(random_state=seed)
        for x, y in _before_learning(regressor, rows, tiny):
            low, high = regressor.predict_interval(x, 0.9)
            found.append(np.c_[abs(regressor.predict(x) - y), (low <= y) & (y <= high)])
        error, coverage = np.concatenate(found).mean(axis=0)
        return {"error": error, "coverage": coverage}
    classifier, known = bayesfly.FlyClassifier("adaptive", random_state=seed), []
    for x, y in _before_learning(classifier, rows, tiny):
        found.append(np.zeros((len(y), rows.y.max() + 1)))
        found[-1][:, classifier.classes_] = classifier.predict_proba(x)
        known.append(np.isin(y, classifier.classes_))
    probs, counted = np.concatenate(found), np.concatenate(known)
    y = rows.y[-len(probs) :]
    return {
        "accuracy": np.mean(probs.argmax(axis=1) == y),
        "ece": float(expected_calibration_error(probs[counted], y[counted])),
    }


def raw_and_cleaned(head: str, size: int, tiny: bool) -> dict[str, Any]:
    errors = {}
    for name in ("raw", "cleaned"):
        rows, missed = streams.air(name == "cleaned", tiny), []
        model = bayesfly.FlyRegressor(head, kenyon_cells=200 if tiny else None, random_state=0)
        if size > 1:
            for x, y in _before_learning(model, rows, tiny):
                missed.extend(model.predict(x) - y)
        else:
            for at, (row, target) in enumerate(zip(rows.x.to_dict("records"), rows.y, strict=True)):
                if at >= SETTLING:
                    missed.append(model.predict_one(row) - target)
                model.learn_one(row, target)
        errors[name] = np.abs(missed).mean()
    return errors


def table(results: Results) -> str:
    def mean(stream: str, key: str) -> float:
        return float(np.mean([run[key] for run in sweep.select(results, stream=stream)]))

    rows = [
        [s, f"{100 * mean(s, 'accuracy'):.1f}", f"{mean(s, 'ece'):.3f}", "", ""] for s in CLASSES
    ]
    rows += [
        [s, "", "", f"{mean(s, 'error'):.4g}", f"{100 * mean(s, 'coverage'):.1f}"]
        for s in REGRESSION
    ]
    figures = "accuracy %", "ECE", "mean absolute error", "90% intervals cover, %"
    return report.table([f"labels {BATCH:,} at a time, no option", *figures], rows)


def air_table(results: Results) -> str:
    rows = [
        [
            f"{r['head']}, labels {r['size']:,} at a time",
            *(f"{figure:.3f}" for figure in (r["raw"], r["cleaned"], r["raw"] / r["cleaned"])),
        ]
        for r in results
    ]
    return report.table(["air, mean absolute error", "as read", "cleaned", "ratio"], rows)
