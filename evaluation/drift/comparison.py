"""Predict, then learn, on twelve real streams, beside River's and CapyMOA's learners."""

import json
from typing import Any

import numpy as np
import pandas as pd

import bayesfly
from evaluation.common import report, sweep
from evaluation.drift import batches, peers, streams
from evaluation.drift.streams import CLASSES, LATE, REGRESSION, SETTLING

OURS, REPEAT, FREQUENCIES = "bayesfly", "repeat the last", "running frequencies"
Results = list[dict[str, Any]]


def classify(stream: str, delay: int, seed: int, tiny: bool) -> dict[str, Any]:
    x, y = streams.read(stream, tiny)
    model = bayesfly.FlyClassifier("adaptive", delay=delay, random_state=seed)
    rows, labels, probs = x.to_dict("records"), y.tolist(), np.zeros((len(y), y.max() + 1))
    for at, row in enumerate(rows):
        found = model.predict_proba_one(row)
        probs[at, list(found)] = list(found.values())
        if at >= delay:
            model.learn_one(rows[at - delay], labels[at - delay])
    return streams.class_scores(probs, y)


def regress(stream: str, seed: int, tiny: bool) -> dict[str, Any]:
    x, y = streams.read(stream, tiny)
    model, answers = bayesfly.FlyRegressor(random_state=seed), np.zeros((len(y), 3))
    for at, row in enumerate(x.to_dict("records")):
        if at:
            answers[at] = model.predict_one(row), *np.ravel(model.predict_interval([row], 0.9))
        model.learn_one(row, y[at])
    predicted, low, high = answers.T
    covered = ((low <= y) & (y <= high))[SETTLING:]
    highest = predicted[SETTLING:] >= np.quantile(predicted[SETTLING:], 0.9)
    coverage = {"coverage": covered.mean(), "top": covered[highest].mean()}
    return streams.regression_scores(predicted, y) | coverage


def walks(seed: int, tiny: bool) -> dict[str, Any]:
    """Fifty random walks at different levels, interleaved at random and named by a text column."""
    rng, model = np.random.default_rng(seed), bayesfly.FlyRegressor(random_state=seed)
    levels, errors = rng.uniform(0, 1000, 50), []
    last: dict[int, float] = {}
    for walk in rng.integers(50, size=1500 if tiny else streams.ROWS).tolist():
        row = {"walk": f"walk {walk}"}
        levels[walk] += rng.standard_normal()
        if walk in last:
            errors.append(np.abs(np.array([model.predict_one(row), last[walk]]) - levels[walk]))
        model.learn_one(row, levels[walk])
        last[walk] = levels[walk]
    ours, own_last = np.mean(errors[SETTLING:], axis=0)
    return {"ratio": ours / own_last}


def alarm(stream: str, tiny: bool) -> dict[str, Any]:
    """Rows from a flip of all labels to the alarm, at five places; and alarms once shuffled."""
    x, y = streams.read(stream, tiny)
    rows, waits = x.to_dict("records"), []
    flipped = (y + 1) % (y.max() + 1) if stream in CLASSES else 2 * y.mean() - y
    for flip in np.linspace(0.4, 0.8, 5) * len(y):
        model = _estimator(stream).fit(x[: int(flip)], y[: int(flip)])
        for at in range(int(flip), len(y)):
            model.learn_one(rows[at], flipped[at])
            if model.drift_detected:
                break
        waits.append(at + 1 - int(flip))
    model, order, alarms = _estimator(stream), np.random.default_rng(0).permutation(len(y)), 0
    for start in range(0, len(y), 50):  # alarms are at least 50 rows apart
        chosen = order[start : start + 50]
        alarms += model.partial_fit(x.iloc[chosen], y[chosen]).drift_detected
    return {"waits": waits, "alarms": alarms, "rows": len(y)}


def _estimator(stream: str) -> Any:
    kind = bayesfly.FlyClassifier if stream in CLASSES else bayesfly.FlyRegressor
    return kind("adaptive", random_state=0)


def plain_guess(method: str, stream: str, delay: int, tiny: bool) -> dict[str, Any]:
    y = streams.read(stream, tiny).y
    if stream in REGRESSION:
        return streams.regression_scores(np.r_[0, y[:-1]], y)
    known = pd.get_dummies(y, dtype=float).shift(1 + delay, fill_value=0).to_numpy()
    if method == FREQUENCIES:
        counts = known.cumsum(axis=0) + 0.5 * known.any(axis=1, keepdims=True)
        known = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return streams.class_scores(known, y)


def _mean(results: Results, key: str, **wanted: Any) -> float | None:
    found = [run[key] for run in sweep.select(results, **wanted)]
    return float(np.mean(found)) if found else None


def _class_table(results: Results, columns: list[tuple[str, int]], ece: bool) -> str:
    def cell(method: str, stream: str, delay: int) -> str:
        accuracy, loss, error = (
            _mean(results, key, method=method, stream=stream, delay=delay)
            for key in ("accuracy", "log_loss", "ece")
        )
        if accuracy is None:
            return ""
        return f"{100 * accuracy:.1f}, {loss:.3f}" + (f", {error:.3f}" if ece else "")

    methods = [m for m in _methods(results) if any(cell(m, *column) for column in columns)]
    rows = [
        [f"{stream}, {delay} late" if delay else stream, *(cell(m, stream, delay) for m in methods)]
        for stream, delay in columns
    ]
    return report.table(["accuracy %, log loss" + ", ECE" * ece, *methods], rows)


def _regression_table(results: Results) -> str:
    methods = _methods([run for run in results if run["stream"] in REGRESSION])
    rows = []
    for stream in REGRESSION:
        errors = (_mean(results, "error", method=m, stream=stream) for m in methods)
        ours = sweep.select(results, method=OURS, stream=stream)
        coverage = (f"{100 * np.mean([run[k] for run in ours]):.1f}" for k in ("coverage", "top"))
        rows.append([stream, *("" if e is None else f"{e:.4g}" for e in errors), *coverage])
    intervals = "our 90% intervals cover, %", "in the highest tenth, %"
    return report.table(["mean absolute error", *methods, *intervals], rows)


def _methods(results: Results) -> list[str]:
    return list(dict.fromkeys(run["method"] for run in results))


def main(argv: list[str] | None = None) -> None:
    args = sweep.sweep_parser(__doc__, seeds=1).parse_args(argv)
    tiny, seeds = {"tiny": args.tiny}, range(args.seeds)
    late = [(stream, delay) for delay in (50, 25 if args.tiny else 250) for stream in LATE]
    prompt = [(stream, 0) for stream in CLASSES]

    def run(job: Any, settings: list[dict[str, Any]]) -> Results:
        return sweep.run(job, [setting | tiny for setting in settings], "drift", args)

    ours = run(
        classify, [{"stream": s, "delay": d, "seed": n} for s, d in prompt + late for n in seeds]
    )
    ours += run(regress, [{"stream": s, "seed": n} for s in REGRESSION for n in seeds])
    results = [{"method": OURS, "delay": 0} | result for result in ours]
    if args.tiny:
        results += run(peers.measure, peers.settings(tiny=True))
    else:
        results += json.loads(peers.STORED.read_text(encoding="utf-8"))
    guesses = [(REPEAT, s, 0) for s in CLASSES + REGRESSION] + [(FREQUENCIES, *c) for c in late]
    results += run(plain_guess, [{"method": m, "stream": s, "delay": d} for m, s, d in guesses])
    ratios = [result["ratio"] for result in run(walks, [{"seed": n} for n in seeds])]
    batched = run(
        batches.measure, [{"stream": s, "seed": n} for s in CLASSES + REGRESSION for n in seeds]
    )
    raw = run(batches.raw_and_cleaned, [{"head": h, "size": n} for h, n in batches.FEEDS])
    alarms = run(alarm, [{"stream": stream} for stream in CLASSES + REGRESSION])

    waits = [
        [
            r["stream"],
            f"{np.median(r['waits']):.0f}",
            max(r["waits"]),
            f"{r['alarms']} in {r['rows']:,}",
        ]
        for r in alarms
    ]
    parts = (
        _class_table(results, prompt, ece=False),
        _class_table(results, late, ece=True),
        _regression_table(results),
        batches.table(batched),
        batches.air_table(raw),
        "On 50 interleaved random walks, the error is "
        f"{np.mean(ratios):.3f} times that of repeating each walk's own last value.",
        report.table(["stream", "rows to the alarm, median", "longest", "alarms, shuffled"], waits),
        f"bayesfly's figures are over {report.seeds(args.seeds)}, and the peers' over one.",
    )
    report.finish(args, "drift", "\n\n".join(parts), "evaluation.drift")
