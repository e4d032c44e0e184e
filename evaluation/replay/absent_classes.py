"""`fit_stream` with no rule named against `rule="mesu"`, which rehearses nothing.

A stream's accuracy is that of the prediction before each row is learned.
"""

from typing import Any

import numpy as np

import bayesfly
from bayesfly import data, models
from evaluation.common import files, report, sweep

IMAGES = ("MNIST, a class at a time", "MNIST, shuffled")
DRIFTING = ("electricity", "weather", "outdoor")


def learn(stream: str, model: str, rule: str | None, seed: int, tiny: bool) -> dict[str, Any]:
    if stream in IMAGES:
        (x, y), test = data.load("mnist", sample=tiny)
        rows = np.random.default_rng(seed).permutation(len(y))[: 1500 if tiny else None]
        rows = rows if "shuffled" in stream else rows[np.argsort(y[rows], kind="stable")]
        x, y = x[rows], y[rows]
    else:
        x, y = files.drifting_stream(stream, tiny)
    width, classes = x[0].size, int(y.max()) + 1
    network = (
        models.FlyModel(width, classes, kenyon_cells=500 if tiny else None, seed=seed)
        if model == "fly"
        else models.BayesianMLP([width, 100, classes], bias=stream in DRIFTING, seed=seed)
    )
    result = bayesfly.fit_stream(network, (x, y), rule, seed=seed, progress=False)
    if stream in DRIFTING:
        return {"accuracy": float(result.accuracy), "repeating": float(np.mean(y[1:] == y[:-1]))}
    labels = bayesfly.predict(network, test[0], 10, seed).labels
    return {"accuracy": float(np.mean(labels == test[1]))}


def main(argv: list[str] | None = None) -> None:
    args, rows = sweep.sweep_parser(__doc__).parse_args(argv), []
    for stream in (*IMAGES, *DRIFTING):
        for model in ("MLP", "fly"):
            row = [stream, model]
            for rule in (None, "mesu"):
                case = {"stream": stream, "model": model, "rule": rule, "tiny": args.tiny}
                settings = [case | {"seed": seed} for seed in range(args.seeds)]
                runs = sweep.run(learn, settings, "absent_classes", args)
                row.append(report.spread((run["accuracy"] for run in runs), 2))
            rows.append([*row, report.spread([runs[0]["repeating"]]) if stream in DRIFTING else ""])
    header = ["stream", "model", "no rule named, %", '`rule="mesu"`, %', "the last label, %"]
    text = f"{report.table(header, rows)}\n\n{report.seeds(args.seeds).capitalize()}."
    command = f"evaluation.replay.absent_classes --seeds {args.seeds}"
    report.finish(args, "absent_classes", text, command)


if __name__ == "__main__":
    main()
