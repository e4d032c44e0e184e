"""The fly heads on CIFAR-100 features in ten tasks, beside linear classifiers without expansion.

Every method tunes one setting on the last fifth of the training data, then learns from all of it.
"""

from typing import Any

import numpy as np

import bayesfly
from bayesfly import data, evaluation, models
from evaluation.common import files, report, sweep

# The coding level for a head; for the others the metric, the shrinkage and the penalty.
GRIDS: dict[str, list[Any]] = {
    "nearest class mean": ["euclidean", "cosine"],
    "streaming LDA": [1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 0.6],
    "ridge regression": [0.1, 1, 3, 10, 30, 100, 1000],
    "full": [0.1, 0.2, 0.4],
    "dirichlet": [0.003, 0.01, 0.03],
    "mean-field": [0.003, 0.01, 0.03],
}


def linear_scores(method: str, setting: Any, dataset: data.Dataset) -> np.ndarray:
    """These depend only on sums over the samples, so the order of the tasks does not matter."""
    (x, y), test = dataset.train, dataset.test[0].astype(float)
    x, one_hot, identity = x.astype(float), np.eye(y.max() + 1)[y], np.eye(x.shape[1])
    if method == "ridge regression":
        return test @ np.linalg.solve(x.T @ x + setting * identity, x.T @ one_hot)
    means = x.T @ one_hot / one_hot.sum(axis=0)
    if setting == "cosine":
        return test @ (means / np.linalg.norm(means, axis=0))
    weights = means
    if method == "streaming LDA":
        within = np.cov((x - means.T[y]).T)
        shrunk = (1 - setting) * within + setting * within.diagonal().mean() * identity
        weights = np.linalg.solve(shrunk, means)
    return test @ weights - (means * weights).sum(axis=0) / 2


def learn(method: str, setting: Any, tuning: bool, seed: int, tiny: bool) -> dict[str, Any]:
    dataset = files.vit_features("cifar100", tiny)
    dataset = files.held_out(dataset) if tuning else dataset
    x, y = dataset.test
    if " " in method:
        return {"accuracy": float(np.mean(linear_scores(method, setting, dataset).argmax(1) == y))}
    sizes: dict[str, Any] = {"kenyon_cells": 700} if tiny else {}
    classes = int(dataset.train[1].max()) + 1
    model = models.FlyModel(
        x.shape[1], classes, head=method, coding_level=setting, seed=seed, **sizes
    )
    scenario = data.class_incremental(dataset, 10, seed, order="random")
    bayesfly.fit_stream(model, scenario, replay=False, seed=seed, evaluate=0)
    probs = bayesfly.predict(model, x, seed=seed).probs
    return {
        "accuracy": evaluation.accuracy(probs, y),
        "ece": evaluation.expected_calibration_error(probs, y),
    }


def main(argv: list[str] | None = None) -> None:
    args = sweep.sweep_parser(__doc__).parse_args(argv)
    common = {"tuning": True, "seed": 0, "tiny": args.tiny}
    grid = [{"method": m, "setting": s, **common} for m, values in GRIDS.items() for s in values]
    tuned = sweep.run(learn, grid, "heads_cifar", args)
    best = {
        m: max(sweep.select(tuned, method=m), key=lambda r: r["accuracy"])["setting"] for m in GRIDS
    }
    settings = [
        {"method": method, "setting": setting, **common, "tuning": False, "seed": seed}
        for method, setting in best.items()
        for seed in range(1 if " " in method else args.seeds)
    ]
    results = sweep.run(learn, settings, "heads_cifar", args)
    rows = []
    for method, setting in best.items():
        runs = sweep.select(results, method=method)
        error = report.spread((r["ece"] for r in runs), 3, 1) if "ece" in runs[0] else ""
        rows.append([method, setting, report.spread(r["accuracy"] for r in runs), error])
    text = report.table(["method", "tuned setting", "final accuracy, %", "ECE"], rows)
    text += (
        f"\n\n{args.seeds} seeds for the heads, whose setting is the coding level. The data is a "
        "subset, 80 training and 20 test images a class, so sampling error is about one point."
    )
    report.finish(args, "heads_cifar", text, "evaluation.heads.cifar")


if __name__ == "__main__":
    main()
