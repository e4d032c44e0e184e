"""Classes that come in turn, in one pass at batch 1 with no boundaries: replay beside its rivals.

The baselines are tuned on held-out training rows. Gaussian replay keeps its defaults.
"""

import itertools
import time
from typing import Any

import numpy as np
from torch import nn

import bayesfly
from bayesfly import data, inference, models
from evaluation.common import files, report, sweep
from evaluation.replay import frozen_encoder
from models.mesu_paper import plain_mlp

# Each stream's classes a task, and the models that learn it.
STREAMS = {
    "MNIST, a class at a time": (1, ("MLP", "mean-field")),
    "Split MNIST": (2, ("MLP",)),
    "CIFAR features": (10, ("MLP",)),
}
METHODS = ("naive", "gaussian", "reservoir", "der++", "joint")
RATES = (None, 0.003, 0.01, 0.03, 0.1)  # of SGD on plain layers. None is MESU.
GRIDS: dict[str, list[dict[str, Any]]] = {
    "reservoir": [{"rows": rows} for rows in (1, 3)],
    "der++": [{"alpha": alpha, "rows": rows} for alpha in (0.03, 0.3) for rows in (1, 2)],
    "joint": [{}],
}
LEAST_BUFFER, BUFFER_A_CLASS = 500, 33
TUNING_ROWS, TIMED_ROWS = 10_000, 2000


def _stream(name: str, seed: int, tiny: bool, tuning: bool, in_turn: bool = True) -> data.Dataset:
    cifar = name.startswith("CIFAR")
    dataset = files.vit_features("cifar100", tiny) if cifar else data.load("mnist", sample=tiny)
    (x, y), (test, labels) = files.held_out(dataset) if tuning else dataset
    most = 500 if tiny else TUNING_ROWS if tuning else None
    rows = np.random.default_rng(seed).permutation(len(y))[:most]
    if in_turn:
        rows = rows[np.argsort(y[rows] // STREAMS[name][0], kind="stable")]
    most = 2000 if tuning or tiny else None
    return data.Dataset((x[rows], y[rows]), (test[:most], labels[:most]))


def _network(model: str, x: np.ndarray, classes: int, seed: int, tiny: bool) -> nn.Module:
    sizes: dict[str, Any] = {"kenyon_cells": 500} if tiny else {}
    if model == "MLP":
        return models.BayesianMLP([x[0].size, 100, classes], seed=seed)
    if model == "plain":
        return plain_mlp([x[0].size, 100, classes], seed, bias=True)
    return models.FlyModel(x[0].size, classes, head=model, seed=seed, **sizes)


def learn(
    stream: str,
    model: str,
    method: str,
    seed: int,
    tiny: bool,
    tuning: bool = False,
    lr: float | None = None,
    options: dict[str, Any] | None = None,
) -> dict[str, Any]:
    (x, y), (test, labels) = _stream(stream, seed, tiny, tuning, in_turn=method != "joint")
    classes = int(labels.max()) + 1
    network = _network("plain" if lr else model, x, classes, seed, tiny)
    replay = inference.GaussianReplay() if method == "gaussian" else None
    if method in ("reservoir", "der++"):
        kind = inference.Reservoir if method == "reservoir" else inference.DarkExperience
        size = max(LEAST_BUFFER, BUFFER_A_CLASS * classes)
        replay = kind(size, **options or {})  # type: ignore[assignment]
    rule: dict[str, Any] = {"rule": "sgd", "lr": lr} if lr else {}
    bayesfly.fit_stream(network, (x, y), replay=replay or False, seed=seed, on_bad="skip", **rule)
    try:
        accuracy = float(np.mean(bayesfly.predict(network, test, 10, seed).labels == labels))
    except ValueError:  # SGD has diverged
        accuracy = 0.0
    weights = sum(t.nbytes for name, t in network.state_dict().items() if "sketch" not in name)
    return {"accuracy": accuracy, "weights": weights, "memory": replay.nbytes if replay else 0}


def _tuned(stream: str, args: Any) -> dict[tuple[str, str], dict[str, Any]]:
    """For each model and baseline, its best setting. The head takes the MLP's best under MESU."""
    common = {"stream": stream, "model": "MLP", "seed": 0, "tiny": args.tiny, "tuning": True}
    grid = [
        {"method": method, "lr": lr, "options": options, **common}
        for method, choices in GRIDS.items()
        for lr, options in itertools.product(RATES[: 2 if args.tiny else None], choices)
    ]
    tried, best = sweep.run(learn, grid, "replay", args), {}
    for method, (model, only) in itertools.product(
        GRIDS, [("MLP", {}), ("mean-field", {"lr": None})]
    ):
        top = max(sweep.select(tried, method=method, **only), key=lambda run: run["accuracy"])
        best[model, method] = {"lr": top["lr"], "options": top["options"]}
    return best


def _classes_in_turn(args: Any) -> str:
    rows = []
    for stream, (_, kinds) in STREAMS.items():
        if stream.split()[0].strip(",").lower() not in args.streams:
            continue
        best, cases = _tuned(stream, args), list(itertools.product(kinds, METHODS))
        if stream != "Split MNIST":  # the full head does not depend on the order
            cases.append(("full", "naive"))
        for model, method in cases:
            case = {"stream": stream, "model": model, "method": method, "tiny": args.tiny}
            tuned = best.get((model, method), {})
            settings = [case | tuned | {"seed": seed} for seed in range(args.seeds)]
            runs = sweep.run(learn, settings, "replay", args)
            rule = f"SGD at {tuned['lr']}" if tuned.get("lr") else "MESU"
            chosen = [rule, *(f"{k}={v}" for k, v in tuned.get("options", {}).items())]
            sizes = (f"{runs[0][part] / 1e6:.1f}" for part in ("weights", "memory"))
            accuracy = report.spread(run["accuracy"] for run in runs)
            setting = "exact" if model == "full" else ", ".join(chosen)
            rows.append([stream, model, method, setting, accuracy, *sizes])
    header = ["stream", "model", "method", "setting", "accuracy, %", "model, MB", "replay, MB"]
    return f"{report.table(header, rows)}\n\n{report.seeds(args.seeds).capitalize()}."


def _cost(tiny: bool) -> str:
    """CPU time a step. The two sides take turns on the same rows of the stream."""
    (x, y), _ = _stream(next(iter(STREAMS)), 0, tiny, tuning=False)
    rows = []
    for model in ("MLP", "mean-field"):
        learners = [
            bayesfly.Learner(_network(model, x, 10, 0, tiny), replay=replay, seed=0)
            for replay in (False, "gaussian")
        ]
        seconds = np.zeros(2)
        for turn, part in enumerate(
            np.array_split(np.arange(len(y)), max(2, len(y) // TIMED_ROWS))
        ):
            for side, learner in enumerate(learners):
                chunk, began = (x[part], y[part]), time.process_time()
                learner.fit(chunk, progress=False)
                seconds[side] += (time.process_time() - began) / len(part) * (turn > 0)
        plain, rehearsing = 1e6 * seconds / turn
        rows.append([model, f"{plain:.0f}", f"{rehearsing:.0f}", f"{rehearsing / plain:.1f}"])
    return report.table(["MNIST", "µs a step", "with Gaussian replay", "ratio"], rows)


def main(argv: list[str] | None = None) -> None:
    parser, parts = sweep.sweep_parser(__doc__), ["classes", "encoder", "cost"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    streams = ["mnist", "split", "cifar"]
    parser.add_argument("--streams", nargs="+", choices=streams, default=streams)
    parser.add_argument("--raw", action="store_true", help="run the text encoder inside the model")
    args = parser.parse_args(argv)
    command = (
        f"evaluation.replay.comparison{'' if args.seeds == 3 else f' --seeds {args.seeds}'} --parts"
    )
    if "classes" in args.parts:
        chosen = "" if args.streams == streams else f" --streams {' '.join(args.streams)}"
        report.finish(args, "replay", _classes_in_turn(args), f"{command} classes{chosen}")
    if "encoder" in args.parts:
        flags = report.flags(args, "raw")
        report.finish(
            args, "replay_encoder", frozen_encoder.table(args), f"{command} encoder{flags}"
        )
    if "cost" in args.parts:
        report.finish(args, "replay_cost", _cost(args.tiny), f"{command} cost")


if __name__ == "__main__":
    main()
