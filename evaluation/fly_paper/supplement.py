"""The fly paper's supplement: plasticity settings, multilayer networks, and imbalanced classes."""

import argparse
from typing import Any

import numpy as np

from evaluation.common import report, sweep
from evaluation.fly_paper.image_classes import circuit_of, learn, paper_options
from models import fly_paper

PLASTICITY = {
    "alpha": ("l2-init", [1e-5, 1e-3, 0.01, 0.1, 1]),
    "shrink": ("shrink-perturb", [1e-4, 0.01, 0.1, 0.3, 0.6]),
    "perturb": ("shrink-perturb", [1e-4, 1e-3, 0.01, 0.1, 0.3]),
}
MULTILAYER_RULES = ("sgd", "ewc", "si", "cbp", "l2-init", "shrink-perturb")
KINDS = {False: "plain", True: "fly"}


def _accuracies(args: argparse.Namespace, method: str, **setting: Any) -> list[float]:
    common = {"name": args.name, "method": method, "tiny": args.tiny, **setting}
    settings = [common | {"seed": seed} for seed in range(args.seeds)]
    return [run["accuracy"] for run in sweep.run(learn, settings, "supplement", args)]


def _under_rule(
    args: argparse.Namespace,
    rule: str,
    row: fly_paper.Setting,
    expanded: bool,
    changed: Any = (),
    **setting: Any,
) -> list[float]:
    options = paper_options(args.name, row, rule, args.tiny) | dict(changed)
    circuit = circuit_of(row, expanded, args.tiny)
    return _accuracies(args, rule, circuit=circuit, options=options, **setting)


def _finish(args: argparse.Namespace, part: str, table: str, plot: Any) -> None:
    text = f"{table}\n\nFinal accuracy in %; {report.seeds(args.seeds)}."
    command = f"evaluation.fly_paper.supplement {args.name} --parts {part}"
    report.finish(args, f"supplement_{part}_{args.name}", text, command, plot)


def plasticity(args: argparse.Namespace) -> None:
    row, rows = fly_paper.IMAGE_SETS[args.name].readout, []
    plot, axes = report.figure(1, 3)
    for ax, (option, (rule, values)) in zip(axes, PLASTICITY.items(), strict=True):
        values = values[:: 4 if args.tiny else 1]
        for expanded, kind in KINDS.items():
            found = [_under_rule(args, rule, row, expanded, {option: v}) for v in values]
            ax.plot(values, np.mean(found, axis=1), "o-", label=kind)
            ends = (f"{report.spread(found[end])} at {values[end]:g}" for end in (0, -1))
            rows.append([option, kind, *ends])
        ax.set(title=f"Final accuracy, {rule}", xlabel=option, xscale="log", ylim=(0, None))
    axes[0].legend()
    _finish(args, "plasticity", report.table(["option", "network", "least", "most"], rows), plot)


def multilayer(args: argparse.Namespace) -> None:
    row = fly_paper.IMAGE_SETS[args.name].multilayer
    found = {
        rule: [_under_rule(args, rule, row, expanded, layers=2) for expanded in KINDS]
        for rule in MULTILAYER_RULES
    }
    options = {"samples": 1, "lr_plain": paper_options(args.name, row, "sgd", args.tiny)["lr"]}
    circuit = circuit_of(row, True, args.tiny)
    head = _accuracies(args, "mean-field", circuit=circuit, options=options, layers=2)
    plot, ax = report.figure(1, 1, width=9)
    places = np.arange(len(found))
    for expanded, kind in KINDS.items():
        means = [np.mean(pair[expanded]) for pair in found.values()]
        ax.bar(places + 0.4 * expanded - 0.2, means, 0.4, label=kind)
    ax.bar(len(found), np.mean(head), 0.4, color="C1")
    ax.set_xticks(range(len(found) + 1), [*found, "mean-field"])
    ax.set(title="Final accuracy behind two trainable layers")
    ax.legend()
    rows = [[rule, *map(report.spread, pair)] for rule, pair in found.items()]
    rows.append(["mean-field head", "", report.spread(head)])
    _finish(args, "multilayer", report.table(["method", *KINDS.values()], rows), plot)


def imbalance(args: argparse.Namespace) -> None:
    found: dict[str, dict[str, list[float]]] = {}
    for (profile, ratio), row in list(fly_paper.IMBALANCED.items())[:: 8 if args.tiny else 1]:
        shape = {"profile": profile, "ratio": ratio}
        line = found[f"{profile}-{ratio}"] = {}
        for rule in ("sgd", "ewc", "si"):
            for expanded in KINDS:
                line[rule + "-fly" * expanded] = _under_rule(
                    args, rule, row, expanded, imbalance=shape
                )
        for head in fly_paper.HEADS:
            options = {"balanced": head != "mean-field"}
            line[head] = _accuracies(args, head, circuit={}, options=options, imbalance=shape)
    plot, ax = report.figure(1, 1, width=10)
    for method in line:
        style = "o:" if f"{method}-fly" in line else "o-"
        ax.plot(
            list(found), [np.mean(other[method]) for other in found.values()], style, label=method
        )
    ax.set(title="Final accuracy under imbalance")
    plot.legend(loc="outside right center")
    rows = [[name, *map(report.spread, other.values())] for name, other in found.items()]
    _finish(args, "imbalance", report.table(["setting", *line], rows), plot)


PARTS = {part.__name__: part for part in (plasticity, multilayer, imbalance)}


def main(argv: list[str] | None = None) -> None:
    parser = sweep.sweep_parser(__doc__, seeds=1)
    parser.add_argument("name", nargs="?", choices=fly_paper.IMAGE_SETS, default="cifar100")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args(argv)
    for part in args.parts:
        PARTS[part](args)


if __name__ == "__main__":
    main()
