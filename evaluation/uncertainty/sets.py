"""What `Prediction.sets` covers, and how many classes it takes for that.

On a drifting stream, each few rows are predicted and then learned. Elsewhere the model makes one
shuffled pass, and meets the test rows.
"""

from typing import Any

import numpy as np

import bayesfly
from bayesfly import data, models
from evaluation.common import files, report, sweep

DATA = ("MNIST", "CIFAR-100 features", "electricity", "weather")
MODELS = ("MLP", "mean-field", "full")
LEVELS, AT_ONCE, SETTLING = (0.9, 0.95), 10, 100


def learn(name: str, model: str, seed: int, tiny: bool) -> dict[str, Any]:
    if drifts := name in DATA[2:]:
        x, y = files.drifting_stream(name, tiny)
    else:
        (x, y), test = (
            data.load("mnist", sample=tiny)
            if name == "MNIST"
            else files.vit_features("cifar100", tiny)
        )
        rows = np.random.default_rng(seed).permutation(len(y))
        x, y = x[rows], y[rows]
    width, classes = x[0].size, int(y.max()) + 1
    cells = 300 if tiny or (drifts and model == "full") else None
    network = (
        models.BayesianMLP([width, 100, classes], bias=drifts, seed=seed)
        if model == "MLP"
        else models.FlyModel(width, classes, head=model, kenyon_cells=cells, seed=seed)
    )
    learner, start, found = bayesfly.Learner(network, seed=seed), SETTLING if drifts else len(y), []
    learner.fit((x[:start], y[:start]), progress=False)
    for at in range(start, len(y), AT_ONCE):
        part = x[at : at + AT_ONCE], y[at : at + AT_ONCE]
        found.append(_sets(learner.predict(part[0])))
        learner.fit(part, progress=False)
    sets, truth = (
        (np.concatenate(found, 1), y[start:])
        if drifts
        else (_sets(learner.predict(test[0])), test[1])
    )
    covered = sets[:, np.arange(len(truth)), truth].mean(1)
    return {"covered": covered.tolist(), "size": sets.sum(2).mean(1).tolist()}


def _sets(prediction: bayesfly.Prediction) -> np.ndarray:
    return np.stack([prediction.sets(level) for level in LEVELS])


def main(argv: list[str] | None = None) -> None:
    args, rows = sweep.sweep_parser(__doc__, seeds=1).parse_args(argv), []
    for name in DATA[: 3 if args.tiny else None]:
        for model in MODELS:
            case = {"name": name, "model": model, "tiny": args.tiny}
            runs = sweep.run(learn, [case | {"seed": s} for s in range(args.seeds)], "sets", args)
            rows.append([name, model])
            for index in range(len(LEVELS)):
                rows[-1].append(report.spread(run["covered"][index] for run in runs))
                rows[-1].append(report.spread((run["size"][index] for run in runs), 2, 1))
    header = ["data", "model", "90% sets cover", "classes a set", "95% sets cover", "classes a set"]
    text = f"{report.table(header, rows)}\n\n{report.seeds(args.seeds).capitalize()}."
    text += f" The streams come {AT_ONCE} rows at a time, and their full head has 300 cells."
    report.finish(args, "sets", text, f"evaluation.uncertainty.sets --seeds {args.seeds}")


if __name__ == "__main__":
    main()
