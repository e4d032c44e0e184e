"""How well `ood_score` tells unfamiliar rows from familiar ones, beside other scores."""

from pathlib import Path
from typing import Any

import numpy as np

import bayesfly
from bayesfly import evaluation, models
from evaluation.common import report, sweep, unfamiliar

MODELS = ("MLP", "mean-field", "dirichlet", "full")
BASELINES = ("largest softmax", "ensemble of five", "MC dropout", "nearest neighbour")


def detect(model: str, pair: str, seed: int, tiny: bool, full: bool, cache: str) -> dict[str, Any]:
    found = unfamiliar.load(pair, seed, tiny, full, Path(cache))
    if model == "baselines":
        scores, split = unfamiliar.baseline_scores(found, seed, tiny), [len(found.familiar)]
        return {
            name: max(evaluation.ood_auroc(*np.split(score, split)) for score in candidates)
            for name, candidates in scores.items()
        }
    width, classes = found.x.shape[1], int(found.y.max()) + 1
    sizes: dict[str, Any] = {"kenyon_cells": 300} if tiny else {}
    network = (
        models.BayesianMLP([width, 50 if classes <= 10 else 100, classes], seed=seed)
        if model == "MLP"
        else models.FlyModel(width, classes, head=model, seed=seed, **sizes)
    )
    bayesfly.fit_stream(network, (found.x, found.y), seed=seed, progress=False)
    known, unknown = (bayesfly.predict(network, rows, seed=seed) for rows in found[2:])
    others = [_auroc(known, unknown, name) for name in ("epistemic", "total", "novelty")]
    others.append(evaluation.ood_auroc(-known.probs.max(1), -unknown.probs.max(1)))
    return unfamiliar.figures(known, unknown) | {"best other": max(others)}


def _auroc(known: bayesfly.Prediction, unknown: bayesfly.Prediction, score: str) -> float:
    return evaluation.ood_auroc(getattr(known, score), getattr(unknown, score))


def _pairs_table(results: list[dict[str, Any]]) -> str:
    def line(label: str, model: str, key: str, digits: int = 3, scale: float = 1) -> list[str]:
        runs = [sweep.select(results, model=model, pair=pair) for pair in unfamiliar.PAIRS]
        return [label, *(report.spread((r[key] for r in of), digits, scale) for of in runs)]

    rows = []
    for model in (model for model in MODELS if sweep.select(results, model=model)):
        rows.append(line(f"{model}: `ood_score`", model, "ood_score"))
        rows.append(line(f"{model}: its best other score", model, "best other"))
        rows.append(line(f"{model}: flagged at 0.95, %", model, "flagged", 1, 100))
        rows.append(line(f"{model}: false alarms, %", model, "alarms", 1, 100))
    if sweep.select(results, model="baselines"):
        rows += [line(name, "baselines", name) for name in BASELINES]
    return report.table(["AUROC; familiar, unfamiliar", *unfamiliar.PAIRS], rows)


def main(argv: list[str] | None = None) -> None:
    parser, parts = sweep.sweep_parser(__doc__, full=True), [*MODELS, "baselines"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    args = parser.parse_args(argv)
    command, seeds = f"evaluation.uncertainty.ood{report.flags(args, 'full')}", range(args.seeds)
    command += "" if args.seeds == 3 else f" --seeds {args.seeds}"
    common = {"tiny": args.tiny, "full": args.full, "cache": str(args.out / "cache")}
    settings = [
        {"model": model, "pair": pair, "seed": seed, **common}
        for seed in seeds
        for model in args.parts
        for pair in unfamiliar.PAIRS
    ]
    text = _pairs_table(sweep.run(detect, settings, "uncertainty", args))
    text += f"\n\n{report.seeds(args.seeds).capitalize()}. " + (
        "All rows are used."
        if args.full
        else f"Reduced: at most {unfamiliar.TRAINING_ROWS:,} training rows, and "
        f"{unfamiliar.TEST_ROWS:,} test rows of each kind."
    )
    report.finish(args, "uncertainty", text, command)


if __name__ == "__main__":
    main()
