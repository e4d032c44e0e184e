"""What 90% intervals cover after many passes over 300 rows of a real table, raw as it comes.

The far rows are the top 5% of the column that best predicts the target. The model that meets them
has learned from that column's lower half alone.
"""

from typing import Any

import numpy as np
from torch import nn

import bayesfly
from bayesfly import models
from evaluation.common import files, report, sweep

TABLES = ("diamonds", "turbine", "bikes", "beijing")
MODELS = ("MLP", "mean-field", "full")
EPOCHS, ROWS, TEST_ROWS = (1, 20, 200), 300, 2000


def _table(name: str, seed: int, tiny: bool) -> tuple[np.ndarray, np.ndarray]:
    x, y = files.numeric_table(name, tiny)
    rows = np.random.default_rng(seed).permutation(len(y))
    return x[rows], y[rows]


def learn(table: str, model: str, epochs: int, far: bool, seed: int, tiny: bool) -> dict[str, Any]:
    x, y = _table(table, seed, tiny)
    train, test = np.split(np.arange(len(y)), [ROWS])
    if far:
        column = x[:, np.abs(np.corrcoef(x.T, y)[-1, :-1]).argmax()]
        middle, top = np.quantile(column, [0.5, 0.95])
        train, test = np.flatnonzero(column <= middle)[:ROWS], np.flatnonzero(column >= top)
    network: nn.Module = (
        models.BayesianMLP([x.shape[1], 50, 1], bias=True, seed=seed)
        if model == "MLP"
        else models.FlyModel(
            x.shape[1], 1, head=model, kenyon_cells=200 if tiny else None, seed=seed
        )
    )
    options: dict[str, Any] = {"epochs": epochs, "seed": seed, "progress": False}
    bayesfly.fit_stream(network, (x[train], y[train]), likelihood="gaussian", **options)
    x, y = x[test[:TEST_ROWS]], y[test[:TEST_ROWS]]
    found = bayesfly.predict(network, x, seed=seed)
    low, high = found.interval(0.9)
    return {
        "covered": float(np.mean((low <= y) & (y <= high))),
        "width": float(np.median(high - low) / y.std()),
        "error": float(np.sqrt(np.mean((found.mean - y) ** 2)) / y.std()),
    }


def main(argv: list[str] | None = None) -> None:
    args, rows = sweep.sweep_parser(__doc__, seeds=5).parse_args(argv), []
    for table in TABLES[: 1 if args.tiny else None]:
        for model in MODELS:
            row = [table, model]
            for epochs, far in [*((epochs, False) for epochs in EPOCHS), (20, True)]:
                epochs = min(epochs, 20 if args.tiny else epochs)
                case = {"table": table, "model": model, "epochs": epochs, "far": far}
                settings = [case | {"seed": s, "tiny": args.tiny} for s in range(args.seeds)]
                runs = sweep.run(learn, settings, "intervals", args)
                width = "" if far else f" ({np.mean([run['width'] for run in runs]):.1f})"
                row.append(report.spread(run["covered"] for run in runs) + width)
            rows.append(row)
    header = ["table", "model", "1 epoch", "20 epochs", "200 epochs", "far rows, 20 epochs"]
    text = f"{report.table(header, rows)}\n\n{report.seeds(args.seeds).capitalize()}. Coverage in %"
    text += ", and in brackets the median width over the targets' standard deviation."
    report.finish(args, "intervals", text, "evaluation.uncertainty.intervals")


if __name__ == "__main__":
    main()
