"""The fly paper's Figure 6: does a network with trainable layers go on learning a long stream?"""

from typing import Any

import numpy as np

import bayesfly
from bayesfly import data, evaluation
from evaluation.common import report, sweep
from models import fly_paper

WIDTHS = {"input": [784, 784, 784], "label": [784, 100]}  # up to the expansion
FULL = {"tasks": 100, "samples": 10_000, "cells": 30_000}
REDUCED = {"tasks": 30, "samples": 10_000, "cells": 6000}
TINY = {"tasks": 2, "samples": 100, "cells": 100}
METHODS = [*(rule + kind for rule in ("sgd", "ewc", "si") for kind in ("", "-fly")), "mean-field"]
MEASURES = ("online accuracy", "dormant units", "stable rank", "weight magnitude")


def learn(
    stream: str, method: str, tasks: int, samples: int, cells: int, seed: int, tiny: bool
) -> dict[str, Any]:
    x, y = data.load("mnist", sample=tiny).train
    rows = np.random.default_rng(seed).permutation(len(y))[:samples]
    x, y = x[rows].reshape(samples, -1), y[rows]
    dataset = data.Dataset((x, y), (x[:1000], y[:1000]))  # the second only probes the units
    scenario = (data.permuted if stream == "input" else data.label_permuted)(dataset, tasks, seed)
    setting, rule, head = (
        fly_paper.STREAMS[stream],
        method.removesuffix("-fly"),
        method == "mean-field",
    )
    widths = [784, 40, 40] if tiny else WIDTHS[stream]
    model = fly_paper.multilayer(
        widths, 10, seed, head, **(setting.circuit(cells) if head or rule != method else {})
    )
    options = {"samples": 1, "lr_plain": setting.lr} if head else setting.options(rule)
    signs = []

    def measure(learner: bayesfly.Learner) -> None:
        last_layer = model[2 if len(widths) > 2 else 0]
        dormant = evaluation.dormant_units(model[:2], scenario[learner.tasks - 1].test[0])
        signs.append(
            [dormant, evaluation.stable_rank(last_layer), evaluation.weight_magnitude(model)]
        )

    result = bayesfly.fit_stream(
        model,
        scenario,
        "mesu" if head else rule,
        batch_size=fly_paper.STREAM_BATCH,
        seed=seed,
        evaluate=0,
        callback=measure,
        progress=False,
        **options,
    )
    return {
        "curves": [
            evaluation.average_online_accuracy(result).tolist(),
            *np.transpose(signs).tolist(),
        ]
    }


def main(argv: list[str] | None = None) -> None:
    args = sweep.sweep_parser(__doc__, seeds=1, full=True).parse_args(argv)
    scale = TINY if args.tiny else FULL if args.full else REDUCED
    settings = [
        {"stream": stream, "method": method, "seed": seed, "tiny": args.tiny, **scale}
        for stream in WIDTHS
        for method in METHODS
        for seed in range(args.seeds)
    ]
    results = sweep.run(learn, settings, "plasticity", args)

    plot, axes = report.figure(2, 4, width=3.4)
    rows = []
    for row, stream in zip(axes, WIDTHS, strict=True):
        for index, method in enumerate(METHODS):
            runs = sweep.select(results, stream=stream, method=method)
            curves = np.mean([run["curves"] for run in runs], axis=0)
            style = ":" if f"{method}-fly" in METHODS else "-"
            for ax, title, values in zip(row, MEASURES, curves, strict=True):
                ax.plot(
                    range(1, len(values) + 1), values, style, color=f"C{index // 2}", label=method
                )
                ax.set(title=f"{stream.capitalize()}: {title}", xlabel="task")
            early, late = curves[0, :5].mean(), curves[0, -5:].mean()
            dormant, rank, magnitude = curves[1:, -1]
            shares = (f"{100 * share:.1f}" for share in (early, late, dormant))
            rows.append([stream, method, *shares, f"{rank:.0f}", f"{magnitude:.4f}"])
    plot.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    header = [
        "permuted",
        "method",
        "online accuracy, first five tasks, %",
        "last five, %",
        "dormant, %",
        *MEASURES[2:],
    ]
    text = f"{report.table(header, rows)}\n\n" + ("" if args.full else "Reduced: ")
    text += "{tasks} tasks of {samples:,} samples, and {cells:,} cells".format(**scale)
    command = "evaluation.fly_paper.plasticity" + report.flags(args, "full")
    report.finish(args, "plasticity", f"{text}; {report.seeds(args.seeds)}.", command, plot)


if __name__ == "__main__":
    main()
