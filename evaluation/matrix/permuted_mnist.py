"""Permuted MNIST under the matrix posterior: what each window remembers, then many tasks.

The windows are compared on held-out training images, and the paper's network takes the best. The
wider one has the default.
"""

import argparse
from typing import Any

import numpy as np

import bayesfly
from bayesfly import data, evaluation
from evaluation.common import files, report, sweep
from models.mesu_paper import DRAWS, mnist_network

BATCH = {"matrix-mesu": 256, "mesu": 1}
WINDOWS = (60_000, 120_000, 300_000, 600_000)  # in rows
TASKS = {50: 200, 256: 50}  # by width
TUNING_TASKS, REMEMBERED = 16, 0.8


def learn(
    rule: str, width: int, window: int, tasks: int, seed: int, tuning: bool, tiny: bool
) -> dict[str, Any]:
    """The accuracies at the end, from the newest task back, and the last task's AUROC."""
    mnist, fashion = (data.load(name, sample=tiny) for name in ("mnist", "fashion-mnist"))
    mnist = files.held_out(mnist, 1 / 6) if tuning else mnist
    scenario = data.permuted(mnist, tasks, seed, samples_per_task=300 if tiny else None)
    model, size = mnist_network("mesu", seed, width), BATCH[rule]
    learner = bayesfly.Learner(model, rule, N=window / size, batch_size=size, seed=seed)
    learner.fit(scenario, evaluate=0, progress=False)
    tests = [task.test for task in scenario[-(tasks if tuning else 5) :]][::-1]
    known = [learner.predict(x, DRAWS) for x, _ in tests]
    unknown = learner.predict(scenario[-1].transform(fashion.test[0]), DRAWS)
    return {
        "accuracies": [
            evaluation.accuracy(p.probs, y) for p, (_, y) in zip(known, tests, strict=True)
        ],
        "auroc": evaluation.ood_auroc(known[0].epistemic, unknown.epistemic),
        "ece": evaluation.expected_calibration_error(known[0].probs, tests[0][1]),
    }


def _last_five(run: dict[str, Any]) -> float:
    return float(np.mean(run["accuracies"][:5]))


def compare_windows(args: argparse.Namespace) -> int:
    """Returns the matrix posterior's best window."""
    windows, tasks = (WINDOWS[:1], 2) if args.tiny else (WINDOWS, TUNING_TASKS)
    common = {"tasks": tasks, "seed": 0, "tuning": True, "tiny": args.tiny}
    cases = [("mesu", 50), ("matrix-mesu", 50)]
    settings = [{"rule": r, "width": w, "window": n, **common} for r, w in cases for n in windows]
    results = sweep.run(learn, settings, "matrix_permuted", args)
    plot, axes = report.figure(1, len(cases))
    rows = []
    for ax, (rule, width) in zip(axes, cases, strict=True):
        runs = sweep.select(results, rule=rule, width=width)
        rows.append([rule, width])
        for run in runs:
            ax.plot(run["accuracies"], "o-", markersize=3, label=f"{run['window']:,} rows")
            kept = np.cumprod(np.array(run["accuracies"]) >= REMEMBERED).sum()
            rows[-1].append(f"{kept} ({100 * _last_five(run):.1f})")
        ax.set(title=f"{rule}, width {width}", xlabel="tasks ago", ylim=(0, 1))
    axes[0].set_ylabel("accuracy")
    axes[-1].legend(title="window")
    text = report.table(["rule", "width", *(f"{n:,} rows" for n in windows)], rows)
    text += f"\n\nHow many of {tasks} tasks, counted from the newest, are still {REMEMBERED:.0%}"
    text += " right, by window. In brackets, the accuracy on the last five in %."
    text += " One seed, on training images that were held out: a task has the other five sixths."
    report.finish(args, "matrix_windows", text, "evaluation.matrix.permuted_mnist", plot)
    return max(sweep.select(results, rule="matrix-mesu"), key=_last_five)["window"]


def main(argv: list[str] | None = None) -> None:
    args, rows = sweep.sweep_parser(__doc__).parse_args(argv), []
    windows = {50: compare_windows(args), 256: 300_000}
    cases = [
        {"width": width, "tasks": 2 if args.tiny else tasks, "window": windows[width]}
        for width, tasks in TASKS.items()
    ]
    common = {"rule": "matrix-mesu", "tuning": False, "tiny": args.tiny}
    settings = [case | common | {"seed": seed} for seed in range(args.seeds) for case in cases]
    results = sweep.run(learn, settings, "matrix_permuted", args)
    for case in cases:
        runs = sweep.select(results, **case)
        accuracies = map(_last_five, runs), (run["accuracies"][0] for run in runs)
        rows.append([case["width"], case["tasks"], f"{case['window']:,}"])
        rows[-1] += [report.spread(values, 2) for values in accuracies]
        rows[-1] += [report.spread((run[key] for run in runs), 3, 1) for key in ("ece", "auroc")]
    header = ["width", "tasks", "window, rows", "last five, %", "last task, %", "ECE", "AUROC"]
    text = f"{report.table(header, rows)}\n\nAt batch {BATCH['matrix-mesu']}, over"
    text += f" {report.seeds(args.seeds)}. The AUROC is that of the epistemic part alone, against"
    text += " Fashion-MNIST under the last task's permutation."
    report.finish(
        args, "matrix_permuted", text, f"evaluation.matrix.permuted_mnist --seeds {args.seeds}"
    )


if __name__ == "__main__":
    main()
