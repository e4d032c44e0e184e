"""The heads' probabilities for a rare class and among many classes, at their default settings."""

from pathlib import Path
from typing import Any

import numpy as np

import bayesfly
from bayesfly import data, evaluation, models
from evaluation.common import files, report, sweep, text

HEADS = ("full", "dirichlet", "mean-field")
RARE = ("logistic, 1% positive", "bank, 1% positive")
MANY = ("CIFAR-100 features", "CLINC150", "Banking77")
RATE = 0.01


def logistic(rng: np.random.Generator, rows: int) -> data.Dataset:
    """Five normal features, of which the first sets the odds."""
    x = rng.standard_normal((3 * rows, 5), dtype=np.float32)
    y = (rng.random(len(x)) < 1 / (1 + np.exp(5.7 - 1.5 * x[:, 0]))).astype(int)
    return data.Dataset((x[:rows], y[:rows]), (x[rows:], y[rows:]))


def thinned_bank(rng: np.random.Generator) -> data.Dataset:
    """All the refusals and a few of the sales, shuffled. The last quarter is the test set."""
    import pandas as pd

    table = pd.read_csv(files.data_file("tables/bank.csv.gz"))
    y = (table.pop("target") == "yes").to_numpy(int)
    refusals, sales = np.flatnonzero(y == 0), np.flatnonzero(y)
    kept = rng.choice(sales, round(len(refusals) * RATE / (1 - RATE)), replace=False)
    train, test = np.split(rng.permutation(np.r_[refusals, kept]), [len(refusals) * 3 // 4])
    numbers = table.select_dtypes("number")
    table[numbers.columns] = (numbers - numbers.iloc[train].mean()) / numbers.iloc[train].std()
    x = pd.get_dummies(table).to_numpy(np.float32)
    return data.Dataset((x[train], y[train]), (x[test], y[test]))


def load(problem: str, rng: np.random.Generator, cache: Path, tiny: bool) -> data.Dataset:
    if problem in RARE:
        return logistic(rng, 4000) if tiny or problem == RARE[0] else thinned_bank(rng)
    if problem == MANY[0]:
        return files.vit_features("cifar100", tiny)
    return text.intents(problem.lower(), cache, tiny).dataset


def learn(problem: str, head: str, seed: int, cache: str, tiny: bool) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    (x, y), (x_test, y_test) = load(problem, rng, Path(cache), tiny)
    order, frequencies = rng.permutation(len(y)), np.bincount(y) / len(y)
    cells = 300 if tiny else None
    model = models.FlyModel(x.shape[1], len(frequencies), head=head, kenyon_cells=cells, seed=seed)
    bayesfly.fit_stream(model, (x[order], y[order]), seed=seed, progress=False)
    probs = bayesfly.predict(model, x_test, seed=seed).probs
    return {
        "loss": float(-np.log(probs[np.arange(len(y_test)), y_test]).mean()),
        "constant": float(-np.log(frequencies[y_test]).mean()),
        "rate": float(probs[:, -1].mean() / frequencies[-1]),
        "accuracy": evaluation.accuracy(probs, y_test),
        "ece": evaluation.expected_calibration_error(probs, y_test),
    }


def main(argv: list[str] | None = None) -> None:
    parser = sweep.sweep_parser(__doc__)
    parser.add_argument("--many-seeds", type=int, default=1, help="runs with many classes")
    args = parser.parse_args(argv)
    common = {"cache": str(args.out / "cache"), "tiny": args.tiny}
    settings = [
        {"problem": problem, "head": head, "seed": seed, **common}
        for problem in RARE + MANY
        for head in HEADS
        for seed in range(args.seeds if problem in RARE else args.many_seeds)
    ]
    results = sweep.run(learn, settings, "heads_calibration", args)

    def rows(problems: tuple[str, ...], *columns: tuple[str, int, int]) -> list[list[str]]:
        found = []
        for problem in problems:
            for head in HEADS:
                runs = sweep.select(results, problem=problem, head=head)
                figures = (report.spread((r[key] for r in runs), *form) for key, *form in columns)
                found.append([problem, head, *figures])
        return found

    rare = report.table(
        ["a rare class", "head", "log loss", "the constant's", "mean probability over the rate"],
        rows(RARE, ("loss", 4, 1), ("constant", 4, 1), ("rate", 2, 1)),
    )
    many = report.table(
        ["many classes", "head", "accuracy, %", "log loss", "ECE"],
        rows(MANY, ("accuracy", 1, 100), ("loss", 3, 1), ("ece", 3, 1)),
    )
    note = (
        f"One shuffled pass; {report.seeds(args.seeds)} for the rare classes and "
        f"{report.seeds(args.many_seeds)} for the many. The CIFAR features are a subset."
    )
    block = f"{rare}\n\n{many}\n\n{note}"
    report.finish(args, "heads_calibration", block, "evaluation.heads.calibration")


if __name__ == "__main__":
    main()
