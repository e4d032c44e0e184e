"""The memory window's ablation on Permuted MNIST: accuracy, OOD AUROC and variance against N."""

import math
from typing import Any

import numpy as np

from evaluation import report, sweep
from evaluation.permuted_mnist import learn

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


def main(argv: list[str] | None = None) -> None:
    args = sweep.sweep_parser(__doc__, seeds=1, full=True).parse_args(argv)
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
    report.finish(args, "window", text, "evaluation.window" + report.flags(args, "full"), plot)


if __name__ == "__main__":
    main()
