"""The three fly heads on MNIST, shuffled and one class at a time, in one pass at batch 1."""

from typing import Any, Literal

import numpy as np

import bayesfly
from bayesfly import data, evaluation, models
from evaluation.common import report, sweep, unfamiliar

ORDERS = ("one class at a time", "shuffled")
NO_REPLAY = "`replay=False`"
CASES = [
    *((ORDERS[0], head, "") for head in ("full", "dirichlet", "mean-field")),
    (ORDERS[0], "dirichlet", "adapt"),
    (ORDERS[0], "mean-field", NO_REPLAY),
    *((ORDERS[1], head, "") for head in ("full", "dirichlet", "mean-field")),
]
ADAPT_ROWS = 1000  # unlabelled training images of all classes


def learn(order: str, head: str, variant: str, seed: int, tiny: bool) -> dict[str, Any]:
    mnist = data.load("mnist", sample=tiny)
    (x, y), (x_test, y_test) = mnist
    rows = np.random.default_rng(seed).permutation(len(y))
    sizes: dict[str, Any] = {"kenyon_cells": 300} if tiny else {}
    model = models.FlyModel(784, 10, head=head, seed=seed, **sizes)
    if "adapt" in variant:
        model.adapt(x[rows[:ADAPT_ROWS]])
    if order != "shuffled":
        rows = rows[np.argsort(y[rows], kind="stable")]
    replay: Literal[False] | None = False if variant == NO_REPLAY else None
    bayesfly.fit_stream(model, (x[rows], y[rows]), replay=replay, seed=seed)
    known = bayesfly.predict(model, x_test, seed=seed)
    unknown = bayesfly.predict(model, data.load("fashion-mnist", sample=tiny).test[0], seed=seed)
    return unfamiliar.figures(known, unknown) | {
        "accuracy": evaluation.accuracy(known.probs, y_test),
        "ece": evaluation.expected_calibration_error(known.probs, y_test),
    }


def main(argv: list[str] | None = None) -> None:
    args = sweep.sweep_parser(__doc__).parse_args(argv)
    cases = [dict(zip(("order", "head", "variant"), case, strict=True)) for case in CASES]
    settings = [case | {"seed": s, "tiny": args.tiny} for case in cases for s in range(args.seeds)]
    results = sweep.run(learn, settings, "heads_mnist", args)
    rows = []
    for case in cases:
        runs = sweep.select(results, **case)
        scores = [report.spread((run["ece"] for run in runs), 3, 1), *unfamiliar.cells(runs)]
        rows.append([*case.values(), report.spread(run["accuracy"] for run in runs), *scores])
    header = ["order", "head", "with", "accuracy, %", "ECE", *unfamiliar.HEADER]
    text = (
        f"{report.table(header, rows)}\n\n{args.seeds} seeds. The unknown inputs are Fashion-MNIST."
    )
    report.finish(args, "heads_mnist", text, "evaluation.heads.mnist")


if __name__ == "__main__":
    main()
