"""Predict-then-learn accuracy and time a row on three drifting tables, beside River's learners."""

import gc
import time
from typing import Any

import numpy as np

import bayesfly
from evaluation import files, report, sweep

STREAMS = ("outdoor", "weather", "electricity")
# One setting for all streams, chosen on the first third of each.
SETTING: dict[str, Any] = {
    "head": "mean-field",
    "compartments": 3,
    "kenyon_cells": 500,
    "coding_level": 0.16,
    "warm_up": 256,
}
OURS = "bayesfly, 3 compartments"
TURNS = 9
RIVER = ("adaptive random forest", "Hoeffding adaptive tree", "kNN", "softmax regression")
ROW_BY_ROW: dict[str, dict[str, Any]] = {
    OURS: SETTING,
    "mean-field": {"head": "mean-field"},
    "dirichlet": {"head": "dirichlet"},
    "full": {"head": "full"},
}
TIMED_FROM, TIMED_ROWS = 1000, 300


def river_model(name: str, seed: int) -> Any:
    """With River's defaults. Those that are sensitive to scale get a running standardiser."""
    from river import forest, linear_model, neighbors, preprocessing, tree

    return {
        RIVER[0]: lambda: forest.ARFClassifier(seed=seed),
        RIVER[1]: lambda: tree.HoeffdingAdaptiveTreeClassifier(seed=seed),
        RIVER[2]: lambda: (
            preprocessing.StandardScaler() | neighbors.KNNClassifier(engine=neighbors.LazySearch())
        ),
        RIVER[3]: lambda: preprocessing.StandardScaler() | linear_model.SoftmaxRegression(),
    }[name]()


def _clean_start() -> float:
    """The CPU clock, after collecting garbage, so that no method pays for an earlier job's."""
    gc.collect()
    return time.process_time()


def learn(method: str, stream: str, seed: int, tiny: bool) -> dict[str, Any]:
    x, y = files.drifting_stream(stream, tiny)
    if method == OURS:
        classifier = bayesfly.FlyClassifier(**SETTING, random_state=seed)
        classifier.fit(x[:20], y[:20])  # compiles the kernels
        began = _clean_start()
        accuracy = classifier.fit(x, y).online_accuracy_
    else:
        model, hits = river_model(method, seed), 0
        rows = [dict(enumerate(row)) for row in x.tolist()]
        began = _clean_start()
        for row, label in zip(rows, y.tolist(), strict=True):
            hits += model.predict_one(row) == label
            model.learn_one(row, label)
        accuracy = hits / len(y)
    return {"accuracy": accuracy, "microseconds": 1e6 * (time.process_time() - began) / len(y)}


def lead(stream: str, tiny: bool) -> dict[str, Any]:
    """The forest's time over ours. They take turns, so that a slow spell falls on both."""
    ratios = []
    for seed in range(1 if tiny else TURNS):
        ours, forest = (learn(m, stream, seed, tiny)["microseconds"] for m in (OURS, RIVER[0]))
        ratios.append(forest / ours)
    return {"ratios": ratios}


def call_by_row(method: str, stream: str, tiny: bool) -> dict[str, Any]:
    """The time of one ``predict`` and one ``partial_fit``, after the warm-up."""
    x, y = files.drifting_stream(stream, tiny)
    start, count = (130, 5) if tiny else (TIMED_FROM, TIMED_ROWS)
    sizes: dict[str, Any] = {"kenyon_cells": 200} if tiny else {}
    classifier = bayesfly.FlyClassifier(**ROW_BY_ROW[method] | sizes, random_state=0)
    classifier.fit(x[:start], y[:start])
    for row in range(start, start + count + 3):
        if row == start + 3:
            began = time.process_time()
        classifier.predict(x[row : row + 1])
        classifier.partial_fit(x[row : row + 1], y[row : row + 1])
    return {"microseconds": 1e6 * (time.process_time() - began) / count}


def main(argv: list[str] | None = None) -> None:
    args = sweep.sweep_parser(__doc__).parse_args(argv)
    settings = [
        {"method": method, "stream": stream, "seed": seed, "tiny": args.tiny}
        for method in (OURS, *RIVER)
        for stream in STREAMS
        for seed in range(args.seeds)
    ]
    results = sweep.run(learn, settings, "drift", args)
    calls = [{"method": m, "stream": s, "tiny": args.tiny} for m in ROW_BY_ROW for s in STREAMS]
    timed = sweep.run(call_by_row, calls, "drift", args)
    leads = sweep.run(lead, [{"stream": s, "tiny": args.tiny} for s in STREAMS], "drift", args)

    def cells(runs: list[dict[str, Any]], method: str, key: str) -> list[str]:
        found = ([r[key] for r in sweep.select(runs, method=method, stream=s)] for s in STREAMS)
        return [report.spread(v) if key == "accuracy" else f"{np.median(v):,.0f}" for v in found]

    labels = [files.drifting_stream(stream, args.tiny)[1] for stream in STREAMS]
    rows = [
        [
            "repeat the last label",
            *(report.spread([np.mean(y[1:] == y[:-1])]) for y in labels),
            "",
            "",
            "",
        ]
    ]
    for method in (*RIVER, OURS):
        rows.append(
            [method, *cells(results, method, "accuracy"), *cells(results, method, "microseconds")]
        )
    ratios = [run["ratios"] for run in leads]
    spans = [f"{np.median(r):.1f} times ({min(r):.1f} to {max(r):.1f})" for r in ratios]
    rows.append(["its lead over the forest", "", "", "", *spans])
    rows += [
        [f"{m}, a row a call", "", "", "", *cells(timed, m, "microseconds")] for m in ROW_BY_ROW
    ]
    header = ["method", *(f"{s}, %" for s in STREAMS), *(f"{s}, µs a row" for s in STREAMS)]
    text = f"{report.table(header, rows)}\n\nOver {report.seeds(args.seeds)}."
    text += " Times are median CPU time on one thread. The lead is the median and range of the"
    text += f" forest's time over ours, in {TURNS} turns each."
    report.finish(args, "drift", text, "evaluation.drift")


if __name__ == "__main__":
    main()
