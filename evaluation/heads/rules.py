"""One ``FlyModel(784, 10)`` under five rules, with only the rule's name changed."""

from typing import Any

import numpy as np

import bayesfly
from bayesfly import data, evaluation, models
from evaluation.common import report, sweep

RULES = ("mesu", "foo-vb", "ewc", "si", "sgd")


def learn(rule: str, tasks: int, samples: int, seed: int, tiny: bool) -> dict[str, Any]:
    scenario = data.permuted(data.load("mnist", sample=tiny), tasks, seed, samples_per_task=samples)
    model = models.FlyModel(784, 10, seed=seed, kenyon_cells=500 if tiny else None)
    result = bayesfly.fit_stream(model, scenario, rule, seed=seed, evaluate=1)
    tests = (task.test for task in scenario)
    final = [evaluation.accuracy(result.learner.predict(x, 10).probs, y) for x, y in tests]
    return {"own": evaluation.average_accuracy(result, last=1).tolist(), "final": final}


def main(argv: list[str] | None = None) -> None:
    parser = sweep.sweep_parser(__doc__, seeds=1)
    parser.add_argument("--tasks", type=int, default=20)
    parser.add_argument("--samples", type=int, default=10_000, help="of each task, up to 60000")
    args = parser.parse_args(argv)
    tasks, samples = (2, 300) if args.tiny else (args.tasks, args.samples)
    common = {"tasks": tasks, "samples": samples, "tiny": args.tiny}
    settings = [
        {"rule": rule, "seed": seed, **common} for rule in RULES for seed in range(args.seeds)
    ]
    results = sweep.run(learn, settings, "fly_rules", args)

    plot, axes = report.figure(1, 2)
    rows = []
    for rule in RULES:
        own, final = (
            np.array([r[key] for r in sweep.select(results, rule=rule)]) for key in ("own", "final")
        )
        for ax, curves in zip(axes, (own, final), strict=True):
            ax.plot(range(1, tasks + 1), curves.mean(axis=0), label=rule)
        columns = own[:, -1], own.min(axis=1), final[:, 0], final.mean(axis=1)
        rows.append([rule, *map(report.spread, columns)])
    for ax, title in zip(
        axes, ("Accuracy just after learning", "Accuracy at the end"), strict=True
    ):
        ax.set(title=title, xlabel="task", xticks=range(0, tasks + 1, 5))
    axes[1].legend()
    header = [
        "rule",
        "latest task, %",
        "worst latest task, %",
        "first task at the end, %",
        "all tasks, %",
    ]
    text = f"{report.table(header, rows)}\n\n{tasks} permuted tasks"
    text += f", reduced to {samples:,} of the 60,000 images each"
    report.finish(
        args, "fly_rules", f"{text}; {report.seeds(args.seeds)}.", "evaluation.heads.rules", plot
    )


if __name__ == "__main__":
    main()
