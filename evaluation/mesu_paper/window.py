"""The memory window's ablation on Permuted MNIST: accuracy, OOD AUROC and variance against N."""

import argparse
import math
from typing import Any

import numpy as np

from evaluation.common import report, sweep
from evaluation.mesu_paper.permuted_mnist import learn

# Windows are in tasks, so that a reduced run keeps the paper's proportions. None is N = 1e15.
FULL: dict[str, Any] = {
    "tasks": 200,
    "samples": 60_000,
    "widths": [50, 256, 512, 1024],
    "windows": [3, 5, 10, 20, 40, None],
}
REDUCED: dict[str, Any] = {
    "tasks": 40,
    "samples": 20_000,
    "widths": [50, 128, 256],
    "windows": [1, 3, 10, 30, None],
}
TINY: dict[str, Any] = {"tasks": 2, "samples": 200, "widths": [8], "windows": [1, None]}


def best_setting(args: argparse.Namespace) -> None:
    """The one point of the full grid that did best in the paper."""
    scale = {"tasks": 2, "width": 8} if args.tiny else {"tasks": 200, "width": 512}
    common = {"method": "mesu", "window": 1_200_000, "tiny": args.tiny, **scale}
    runs = sweep.run(learn, [common | {"seed": seed} for seed in range(args.seeds)], "window", args)
    late = np.array([run["curve"][-5:] for run in runs])
    accuracies = late[:, :, 1].mean(axis=1), late[:, -1, 1], late[:, -1, 2]
    aurocs = (report.spread(late[:, :, column].mean(axis=1), 3, 1) for column in (3, 4))
    header = ["last five, late mean", "last five, at the end", "last task"]
    header += ["AUROC", "AUROC, permuted", "published, last five"]
    text = report.table(header, [[*(report.spread(a, 2) for a in accuracies), *aurocs, "93.83"]])
    text += "\n\nWidth {width}, N = {window:,}, {tasks} whole tasks; ".format(**common)
    text += f"{report.seeds(args.seeds)}. Accuracies are in %."
    report.finish(args, "window_best", text, "evaluation.mesu_paper.window --best")


def main(argv: list[str] | None = None) -> None:
    parser = sweep.sweep_parser(__doc__, seeds=1, full=True)
    parser.add_argument(
        "--best", action="store_true", help="only the paper's best setting, in full"
    )
    args = parser.parse_args(argv)
    if args.best:
        return best_setting(args)
    scale = TINY if args.tiny else FULL if args.full else REDUCED
    windows = [1e15 if tasks is None else tasks * scale["samples"] for tasks in scale["windows"]]
    common = {
        "method": "mesu",
        "tasks": scale["tasks"],
        "samples": scale["samples"],
        "tiny": args.tiny,
    }
    settings = [
        {"width": width, "window": window, "seed": seed, **common}
        for width in scale["widths"]
        for window in windows
        for seed in range(args.seeds)
    ]
    results = sweep.run(learn, settings, "window", args)

    names = [f"{n:,}" if math.log10(n) < 15 else "1e15" for n in windows]
    titles = (
        "Accuracy on the last five tasks",
        "Accuracy on the last task",
        "OOD AUROC",
        "Mean variance",
    )
    plot, axes = report.figure(2, 2)
    rows = []
    for width in scale["widths"]:
        points = []
        for window in windows:
            runs = sweep.select(results, width=width, window=window)
            late = np.mean([run["curve"][-5:] for run in runs], axis=(0, 1))
            points.append([*late[1:4], np.mean([run["variance"] for run in runs])])
        for ax, values in zip(axes.flat, np.transpose(points), strict=True):
            ax.plot(names, values, "o-", label=f"width {width}")
        rows.append([width, *(f"{100 * five:.1f}, {auroc:.2f}" for five, _, auroc, _ in points)])
    for ax, title in zip(axes.flat, titles, strict=True):
        ax.set(title=title, xlabel="N")
    axes[1, 1].set_yscale("log")
    axes[1, 1].legend()
    text = report.table(["width", *(f"N = {name}" for name in names)], rows)
    text += (
        "\n\nAccuracy on the last five tasks in %, and AUROC, averaged over the last five tests. "
    )
    text += "" if args.full else "Reduced: "
    text += f"{scale['tasks']} tasks of {scale['samples']:,} samples; {report.seeds(args.seeds)}."
    report.finish(
        args, "window", text, "evaluation.mesu_paper.window" + report.flags(args, "full"), plot
    )


if __name__ == "__main__":
    main()
