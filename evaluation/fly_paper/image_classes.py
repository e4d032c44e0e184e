"""The fly paper's Figures 4 and 5: new classes on frozen ViT-B/16 features, with one head.

Each rule runs with the paper's settings, and again tuned on the last fifth of the training data.
"""

import argparse
from typing import Any

import numpy as np
from torch import nn

import bayesfly
from bayesfly import data, evaluation, models
from evaluation.common import files, report, sweep
from models import fly_paper

# Each rule, and the option that sets its strength.
RULES = {"sgd": None, "ewc": "lam", "si": "c", "l2-init": "alpha", "shrink-perturb": "shrink"}
RATES, STRENGTHS = (1, 3, 10, 30, 100), (0.001, 0.01, 0.1, 1, 10)  # times the paper's
CURVES = ("average accuracy", "backward transfer", "forward transfer")


def paper_options(name: str, setting: fly_paper.Setting, rule: str, tiny: bool) -> dict[str, Any]:
    """On a subset there are fewer steps, so the rate grows by as much."""
    fewer = max(1, fly_paper.IMAGE_SETS[name].images / len(files.vit_features(name, tiny).train[1]))
    return setting._replace(lr=setting.lr * fewer).options(rule)


def circuit_of(setting: fly_paper.Setting, expanded: bool, tiny: bool) -> dict[str, Any]:
    return setting.circuit(300 if tiny else 30_000) if expanded else {}


def learn(
    name: str,
    method: str,
    circuit: dict[str, Any],
    options: dict[str, Any],
    seed: int,
    tiny: bool,
    tuning: bool = False,
    transfer: bool = False,
    layers: int = 0,
    imbalance: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """``method`` is a rule or a head. A head without ``layers`` sees each sample once, alone."""
    dataset = files.vit_features(name, tiny)
    dataset = files.held_out(dataset) if tuning else dataset
    width, classes = dataset.train[0].shape[1], int(dataset.train[1].max()) + 1
    split: Any = data.imbalanced if imbalance else data.class_incremental
    tasks = 2 if tiny else fly_paper.IMAGE_SETS[name].tasks
    scenario = split(dataset, tasks, seed, order="random", **imbalance or {})

    def train(tasks: data.Scenario) -> bayesfly.FitResult:
        model: nn.Module
        common: dict[str, Any] = {"seed": seed, "progress": False}
        head = method in fly_paper.HEADS
        if head and not layers:
            sizes: dict[str, Any] = {"kenyon_cells": 300} if tiny else {}
            model = models.FlyModel(width, classes, head=method, seed=seed, **sizes, **options)
            return bayesfly.fit_stream(model, tasks, replay=False, **common)
        if layers:
            model = fly_paper.multilayer([width] * (layers + 1), classes, seed, head, **circuit)
        else:
            model = fly_paper.readout(width, classes, seed, **circuit)
        common |= {
            "batch_size": fly_paper.FEATURE_BATCH,
            "epochs": 1 if tiny else fly_paper.FEATURE_EPOCHS,
        }
        return bayesfly.fit_stream(model, tasks, "mesu" if head else method, **common, **options)

    result = train(scenario)
    curves = [evaluation.average_accuracy(result), evaluation.backward_transfer(result)]
    if transfer:
        alone = [evaluation.average_accuracy(train(scenario[i : i + 1]))[0] for i in range(tasks)]
        curves.append(evaluation.forward_transfer(result, alone))
    found = {name: curve.tolist() for name, curve in zip(CURVES, curves, strict=False)}
    return found | {"accuracy": float(curves[0][-1])}


def tuned_options(args: argparse.Namespace, expanded: bool) -> dict[str, dict[str, Any]]:
    """SGD's rate first. Then each other rule's strength, at 1, 3 and 10 times that rate."""
    setting = fly_paper.IMAGE_SETS[args.name].readout
    circuit = circuit_of(setting, expanded, args.tiny)
    common = {"name": args.name, "circuit": circuit, "seed": 0, "tiny": args.tiny, "tuning": True}
    best: dict[str, dict[str, Any]] = {}
    for rule, strength in RULES.items():
        paper = paper_options(args.name, setting, rule, args.tiny)
        if strength is None:
            grid = [paper | {"lr": paper["lr"] * factor} for factor in RATES]
        else:
            rates = [factor * best["sgd"]["lr"] for factor in (1, 3, 10)]
            grid = [
                paper | {"lr": lr, strength: paper[strength] * s} for lr in rates for s in STRENGTHS
            ]
        settings = [
            {"method": rule, "options": options, **common}
            for options in grid[: 1 if args.tiny else None]
        ]
        runs = sweep.run(learn, settings, "image_classes", args)
        best[rule] = max(runs, key=lambda run: run["accuracy"])["options"]
    return best


def main(argv: list[str] | None = None) -> None:
    parser = sweep.sweep_parser(__doc__)
    parser.add_argument("name", nargs="?", choices=fly_paper.IMAGE_SETS, default="cifar100")
    args = parser.parse_args(argv)
    known = fly_paper.IMAGE_SETS[args.name]
    tuned = {expanded: tuned_options(args, expanded) for expanded in (False, True)}

    def runs(method: str, circuit: dict[str, Any], options: dict[str, Any]) -> list[dict[str, Any]]:
        common = {
            "name": args.name,
            "method": method,
            "circuit": circuit,
            "options": options,
            "tiny": args.tiny,
        }
        settings = [common | {"seed": seed, "transfer": seed == 0} for seed in range(args.seeds)]
        return sweep.run(learn, settings, "image_classes", args)

    plot, axes = report.figure(2, 3)

    def draw(row: Any, found: list[dict[str, Any]], **style: Any) -> list[float]:
        for ax, curve in zip(row, CURVES, strict=True):
            values = np.mean([run[curve] for run in found if curve in run], axis=0)
            ax.plot(range(1, len(values) + 1), values, **style)
        return [run["accuracy"] for run in found]

    rows = []
    for colour, rule in enumerate(RULES):
        rows.append([rule])
        paper = paper_options(args.name, known.readout, rule, args.tiny)
        for row, searched in zip(axes, (False, True), strict=True):
            plain, fly = (
                draw(
                    row,
                    runs(
                        rule,
                        circuit_of(known.readout, expanded, args.tiny),
                        tuned[expanded][rule] if searched else paper,
                    ),
                    color=f"C{colour}",
                    linestyle="-" if expanded else ":",
                    label=f"{rule}-fly" if expanded else rule,
                )
                for expanded in (False, True)
            )
            gain = f"{100 * (np.mean(fly) - np.mean(plain)):+.1f}"
            rows[-1] += [report.spread(plain), report.spread(fly), gain]
        rows[-1].append(f"+{known.gains[rule]}" if rule in known.gains else "")
    for colour, head in enumerate(fly_paper.HEADS, len(RULES)):
        found = draw(axes[1], runs(head, {}, {}), color=f"C{colour}", linewidth=2.5, label=head)
        rows.append([f"{head} head, defaults", "", "", "", "", report.spread(found), "", ""])
    for row, kind in zip(axes, ("Paper's settings", "Tuned"), strict=True):
        for ax, curve in zip(row, CURVES, strict=True):
            ax.set(title=f"{kind}: {curve}", xlabel="task")
    plot.legend(*axes[1, 0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    header = [
        "method",
        "paper's: plain",
        "fly",
        "gain",
        "tuned: plain",
        "fly",
        "gain",
        "published gain",
    ]
    images = len(files.vit_features(args.name, args.tiny).train[1])
    text = f"{report.table(header, rows)}\n\nFinal accuracy in %; {report.seeds(args.seeds)}, "
    text += f"and one for forward transfer. Training images: {images:,}"
    text += f", a subset of the paper's {known.images:,}." if images < known.images else "."
    report.finish(
        args,
        f"image_classes_{args.name}",
        text,
        f"evaluation.fly_paper.image_classes {args.name}",
        plot,
    )


if __name__ == "__main__":
    main()
