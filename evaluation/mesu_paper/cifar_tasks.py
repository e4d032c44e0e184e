"""CIFAR-10, then CIFAR-100 in blocks of ten classes: one convolutional network with 11 heads.

With S splits, each task's data is cut in S parts, and round s visits part s of every task. A run
is saved after each visit: stop it at any time, and the same command goes on from there.
"""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from matplotlib.figure import Figure

import bayesfly
from bayesfly import data, evaluation
from evaluation.common import files, images, report, sweep
from models import mesu_paper

PUBLISHED = {
    1: {"mesu": 73.5, "ewc": 71.9, "si": 71.2, "adam": 56.0},
    4: {"mesu": 71.8, "ewc": 63.5, "si": 61.5, "adam": 68.4},
    16: {"mesu": 70.0, "ewc": 53.4, "si": 53.8, "adam": 67.7},
}
_RATES = [3e-4, 1e-3, 3e-3]
# Every method gets the same search: three values of one option, then three of another.
GRIDS: dict[str, dict[str, list[float]]] = {
    "mesu": {"lr_mu": [5, 10, 20], "max_step": [0.03, 0.1, 0.3]},
    "adaptive": {"lr_mu": [0.3, 1, 2], "lr_sigma": [0.1, 1, 10]},
    "matrix-mesu": {"lr_mu": [0.5, 1, 2], "N": [300, 3000, 30_000]},
    "hinted": {"lr_sigma": [132, 1500, 15_000], "lr_mu": [5, 20, 60]},
    "fast-sigma": {"lr_sigma": [120, 360, 1000], "lr_mu": [5, 10, 20]},
    "ewc": {"lam": [0.5, 5, 50], "lr": _RATES},
    "si": {"c": [0.006, 0.06, 0.6], "lr": _RATES},
    "adam": {"lr": _RATES, "beta1": [0.5, 0.9, 0.97]},
}
# "adaptive" is MESU with the step that converted networks take by default. It is not in the paper.
# "hinted" is MESU with the paper's initial sigmas, prior and cap, in the reduced run too.
# "fast-sigma" is the reduced run's MESU with only its sigmas learning faster.
OPTIONS = mesu_paper.CIFAR_RULES | {
    "adaptive": {"adaptive": True, "N": 5e5},
    "matrix-mesu": {},
    # A twelfth of the paper's steps, so its sigmas learn that much faster.
    "hinted": mesu_paper.CIFAR_RULES["mesu"] | {"lr_sigma": 1500},
    "fast-sigma": mesu_paper.CIFAR_SHORT_MESU | {"lr_mu": 10, "lr_sigma": 360},
}
TUNING_TASKS = 5
Split = tuple[np.ndarray, np.ndarray]


def _pixels(folder: Path) -> list[Split]:
    found = []
    for part in images.splits(folder):
        pictures, labels = zip(*((np.asarray(image), label) for image, label in part), strict=True)
        if {picture.shape for picture in pictures} != {(32, 32, 3)}:
            raise SystemExit(f"the images in {folder} are not all 32 x 32")
        found.append((np.stack(pictures).transpose(0, 3, 1, 2), np.array(labels)))
    return found


def tasks_of(folders: list[str], cache: str) -> list[data.Dataset]:
    """Each block of ten classes in each folder, labelled from 0 to 9."""
    found = []
    for folder in folders:
        parts = joblib.Memory(cache, verbose=0).cache(_pixels)(Path(folder))
        for block in np.unique(parts[0][1] // 10):
            found.append(
                data.Dataset(*((x[y // 10 == block], y[y // 10 == block] % 10) for x, y in parts))
            )
    return found


def _inputs(pixels: np.ndarray, full: bool) -> np.ndarray:
    scaled = pixels / np.float32(255)
    return scaled if full else (scaled - np.float32(0.48)) * 4


def _batches(split: Split, rows: np.ndarray, full: bool, longer: int, seed: int) -> Iterator[Split]:
    rng = np.random.default_rng(seed)
    size, epochs = (200, 60) if full else (100, 2 if len(split[1]) > 10_000 else 3)
    for _ in range(epochs * longer):
        for batch in np.array_split(rng.permutation(rows), max(1, round(len(rows) / size))):
            yield _inputs(split[0][batch], full), split[1][batch]


def _held_out(task: data.Dataset) -> data.Dataset:
    rows = np.random.default_rng(0).permutation(len(task.train[1]))
    return files.held_out(data.Dataset((task.train[0][rows], task.train[1][rows]), task.test))


def learn(
    rule: str,
    options: dict[str, Any],
    splits: int,
    seed: int,
    full: bool,
    bfloat16: bool,
    tuning: bool = False,
    longer: int = 1,
    **source: Any,
) -> dict[str, Any]:
    tasks, rng = tasks_of(**source), np.random.default_rng(seed)
    tasks = [_held_out(task) for task in tasks[-TUNING_TASKS:]] if tuning else tasks
    parts = [np.array_split(rng.permutation(len(task.train[1])), splits) for task in tasks]
    visits = [
        data.Task(partial(_batches, task.train, parts[head][visit], full, longer, seed), head=head)
        for visit in range(splits)
        for head, task in enumerate(tasks)
    ]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    name = "mesu" if rule in ("adaptive", "hinted", "fast-sigma") else rule
    kind, short = rule if rule == "adaptive" else name, not full and rule != "hinted"
    network = mesu_paper.cifar_network(kind, len(tasks), seed, short).to(device)
    draws, test_draws = (8, 8) if full else (1, 2)
    key = joblib.hash([rule, options, splits, seed, full, bfloat16, tuning, longer, source])
    stored = Path(source["cache"], f"{key}.safetensors")
    if stored.exists():
        learner = bayesfly.load(stored, model=network)
    else:
        learner = bayesfly.Learner(network, name, samples=draws, seed=seed, **options)

    def accuracy(head: int) -> float:
        x, y = tasks[head].test
        found = learner.predict(_inputs(x, full), test_draws, task=head)
        return evaluation.accuracy(found.probs, y)

    fresh = learner.extra or []  # each task's accuracy right after its last visit
    with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
        for visit in visits[learner.tasks :]:
            learner.fit(data.Scenario([visit]), progress=False)
            if learner.tasks > len(visits) - len(tasks):
                fresh.append(accuracy(len(fresh)))
            learner.save(stored, extra=fresh)
        accuracies = [accuracy(head) for head in range(len(tasks))]
    stored.unlink()
    return {"accuracies": accuracies, "fresh": fresh}


def tuned_options(args: argparse.Namespace, common: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """One option after another, on held-out training images."""
    best = OPTIONS | {"mesu": mesu_paper.CIFAR_SHORT_MESU}
    for rule in args.rules:
        run = {"rule": rule, "splits": 1, "seed": 0, "tuning": True, **common}
        run["folders"] = common["folders"][-1:]
        for option, values in list(GRIDS[rule].items())[: args.tune]:
            settings = [run | {"options": best[rule] | {option: value}} for value in values]
            runs = sweep.run(learn, settings[: 1 if args.tiny else None], "cifar_tasks", args)
            best[rule] = max(runs, key=lambda found: np.mean(found["accuracies"]))["options"]
    return best


def beside_the_paper(results: list[dict[str, Any]], args: argparse.Namespace) -> tuple[str, Figure]:
    plot, axes = report.figure(1, len(args.splits))
    rows = []
    for ax, splits in zip(np.ravel(axes), args.splits, strict=True):
        rows.append([splits])
        for rule in args.rules:
            runs = sweep.select(results, rule=rule, splits=splits)
            final = np.array([run["accuracies"] for run in runs])
            ax.plot(range(1, final.shape[1] + 1), final.mean(axis=0), "o-", label=rule)
            published = f" ({PUBLISHED[splits][rule]})" if rule in PUBLISHED.get(splits, ()) else ""
            rows[-1].append(report.spread(final.mean(axis=1)) + published)
        ax.set(title=f"Final accuracy, {splits} split(s)", xlabel="task", ylim=(0, 1))
    ax.legend()
    note = "Mean accuracy over the tasks at the end, in %, with the published figure in brackets."
    return f"{report.table(['splits', *args.rules], rows)}\n\n{note}", plot


def forgetting(results: list[dict[str, Any]], args: argparse.Namespace) -> str:
    rows = []
    for splits, rule in itertools.product(args.splits, args.rules):
        runs = sweep.select(results, rule=rule, splits=splits)
        fresh, final = (np.mean([run[key] for run in runs], 1) for key in ("fresh", "accuracies"))
        rows.append([splits, rule, *map(report.spread, (fresh, final, fresh - final))])
    header = ["splits", "rule", "right after each task", "at the end", "forgotten"]
    return f"{report.table(header, rows)}\n\nMean accuracy over the tasks, in %."


def main(argv: list[str] | None = None) -> None:
    parser = sweep.sweep_parser(__doc__, seeds=1, full=True)
    add = parser.add_argument
    add("folders", nargs="*", type=Path, help="CIFAR-10's folder, if any, then CIFAR-100's")
    add("--splits", nargs="+", type=int, default=list(PUBLISHED))
    add("--rules", nargs="+", choices=GRIDS, default=["mesu", "adaptive", "ewc", "si", "adam"])
    add("--tune", type=int, choices=(0, 1, 2), default=2, help="options tuned a rule (default: 2)")
    add("--longer", type=int, default=1, help="multiplies the epochs, after tuning (default: 1)")
    add("--bfloat16", action="store_true", help=sweep.BFLOAT16)
    args = parser.parse_args(argv)
    if args.tiny:
        args.folders, args.splits, args.tune = [args.out / "painted_cifar_tasks"], [2], 1
        for part in ("train", "test"):
            images.paint(args.folders[0] / part, list("abcdefghijklmnopqrst"), 1)
    elif not args.folders:
        parser.error("name the folders of CIFAR-10 and CIFAR-100")
    common = {
        "full": args.full,
        "bfloat16": args.bfloat16,
        "folders": [str(folder.resolve()) for folder in args.folders],
        "cache": str(args.out / "cache"),
    }
    options = OPTIONS if args.full else tuned_options(args, common)
    common["longer"] = args.longer
    settings = [
        {"rule": rule, "options": options[rule], "splits": splits, "seed": seed, **common}
        for splits in args.splits
        for rule in args.rules
        for seed in range(args.seeds)
    ]
    results = sweep.run(learn, settings, "cifar_tasks", args)

    if args.longer > 1 or "mesu" not in args.rules:
        name = "cifar_tasks_" + ("longer" if args.longer > 1 else "_".join(args.rules))
        text, plot = forgetting(results, args), None
    else:
        name, (text, plot) = "cifar_tasks", beside_the_paper(results, args)
    if not args.full:
        tuned = [(rule, key) for rule in args.rules for key in list(GRIDS[rule])[: args.tune]]
        chosen = (f"{rule} `{key}={options[rule][key]:g}`" for rule, key in tuned)
        text += f" Reduced protocol, with tuned options: {', '.join(chosen) or 'none'}."
    folders = "CIFAR100" if len(args.folders) == 1 else "CIFAR10 CIFAR100"
    command = f"evaluation.mesu_paper.cifar_tasks {folders}{report.flags(args, 'full', 'bfloat16')}"
    command += f" --tune {args.tune} --rules {' '.join(args.rules)}"
    if args.longer > 1:
        command += f" --longer {args.longer}"
    if args.splits != list(PUBLISHED):
        command += f" --splits {' '.join(map(str, args.splits))}"
    report.finish(args, name, f"{text} Over {report.seeds(args.seeds)}.", command, plot)


if __name__ == "__main__":
    main()
