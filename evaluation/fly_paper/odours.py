"""The fly paper's Figures 2 and 3: ten synthetic odours, learned two at a time."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

import bayesfly
from bayesfly import data, evaluation, models
from evaluation.common import report, sweep
from models import fly_paper

TASKS, FEATURES, CLASSES = 5, 50, 10
PLAIN = ("sgd", "si")
EXPANDED = ("sgd-fly", "si-fly", *fly_paper.HEADS)
SWEEPS: dict[str, list[float]] = {
    "kenyon_cells": [200, 500, 1000, 2000, 4000],
    "synaptic_degree": [1, 2, 6, 25, 48, 50],
    "coding_level": [0.001, 0.003, 0.01, 0.05, 0.2],
}
METRICS = ("average accuracy", "accumulated accuracy", "backward transfer", "forward transfer")


def _train(
    method: str, circuit: dict[str, Any], scenario: data.Scenario, seed: int, **options: Any
) -> bayesfly.FitResult:
    if method in fly_paper.HEADS:
        wiring: dict[str, Any] = circuit | {"weights": "binary", "offset": False}  # the paper's
        model = models.FlyModel(FEATURES, CLASSES, head=method, seed=seed, **wiring)
        return bayesfly.fit_stream(model, scenario, replay=False, seed=seed, **options)
    rule = method.removesuffix("-fly")
    plain = fly_paper.readout(FEATURES, CLASSES, seed, **(circuit if rule != method else {}))
    options |= fly_paper.ODOUR_RULES[method]
    return bayesfly.fit_stream(
        plain, scenario, rule, batch_size=fly_paper.ODOUR_BATCH, seed=seed, **options
    )


def _gradient(model: nn.Module, task: data.Task) -> np.ndarray:
    x, y = (torch.from_numpy(part[:2000]) for part in task.train)
    loss = nn.functional.cross_entropy(model(x), y)
    return torch.autograd.grad(loss, list(model.parameters()))[0].numpy().ravel()


def learn(method: str, circuit: dict[str, Any], seed: int, tiny: bool) -> dict[str, Any]:
    sizes = {"train": 500, "test": 100} if tiny else {}
    scenario = data.class_incremental(data.odours(seed, **sizes), TASKS, seed)
    gradients = []

    def at_optimum(learner: bayesfly.Learner) -> None:
        if method == "sgd-fly" and learner.tasks in (1, TASKS):
            gradients.append(_gradient(learner.model, scenario[learner.tasks - 1]))

    result = _train(method, circuit, scenario, seed, callback=at_optimum)
    alone = [_train(method, circuit, scenario[i : i + 1], seed) for i in range(TASKS)]
    from_scratch = [evaluation.average_accuracy(run)[0] for run in alone]
    curves = (
        evaluation.average_accuracy(result),
        evaluation.accumulated_accuracy(result),
        evaluation.backward_transfer(result),
        evaluation.forward_transfer(result, from_scratch),
    )
    found: dict[str, Any] = {
        name: curve.tolist() for name, curve in zip(METRICS, curves, strict=True)
    }
    found["microseconds"] = 1e6 * min(run.seconds / run.samples for run in alone)
    if gradients:
        first, last = (gradient / np.linalg.norm(gradient) for gradient in gradients)
        found["gradient angle, degrees"] = math.degrees(math.acos(np.clip(first @ last, -1, 1)))
        found["mean weight magnitude"] = evaluation.weight_magnitude(result.learner.model)
        expansion = next(result.learner.model.children())
        used = [
            (expansion(torch.from_numpy(task.test[0])) != 0).float().mean(0) for task in scenario
        ]
        directions = nn.functional.normalize(torch.stack(used))
        overlap = directions @ directions.T
        found["overlap of the tasks' codes"] = float(overlap.triu(1).sum() / math.comb(TASKS, 2))
    return found


def distinct_inputs(inputs: int, cells: int, degree: int) -> float:
    """The chance that no two cells read the same inputs: a birthday problem."""
    return float(np.prod((1 - np.arange(cells) / float(math.comb(inputs, degree))).clip(0)))


def flops(method: str) -> int:
    """For one sample: the projection, then the readout's forward pass and update."""
    cells, degree = (
        int(fly_paper.ODOUR_CIRCUIT[name]) for name in ("kenyon_cells", "synaptic_degree")
    )
    active = round(cells * fly_paper.ODOUR_CIRCUIT["coding_level"])
    if method in PLAIN:
        return 6 * FEATURES * CLASSES
    readout = {
        "dirichlet": 2 * active,
        "full": active * (active + 3),
        "mean-field": 18 * active * CLASSES,
    }
    return cells * degree * (2 if method in readout else 1) + readout.get(
        method, 6 * active * CLASSES
    )


def _swept_axis(ax: Any, name: str) -> None:
    ax.set(xlabel=name.replace("_", " "), xscale="log")
    ticks = [value for value in SWEEPS[name] if value != 48]  # its label would cover 50's
    ax.set_xticks(ticks, map(str, ticks))
    ax.minorticks_off()


def _performance(base: list[dict[str, Any]], swept: dict[str, list[dict[str, Any]]]) -> Any:
    plot, axes = report.figure(4, 4, height=2.9)
    for colour, method in enumerate((*EXPANDED, *PLAIN)):
        style: dict[str, Any] = {"color": f"C{colour}", "marker": ".", "label": method}
        for column, metric in enumerate(METRICS):
            curve = np.mean([r[metric] for r in sweep.select(base, method=method)], axis=0)
            axes[0, column].plot(range(2, CLASSES + 1, 2), curve, **style)
            axes[0, column].set(title=metric, xlabel="classes learned")
            for row, (name, runs) in enumerate(swept.items(), start=1):
                own = sweep.select(runs, method=method)
                axes[row, column].plot(
                    [r["circuit"][name] for r in own], [r[metric][-1] for r in own], **style
                )
                _swept_axis(axes[row, column], name)
    plot.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    return plot


def _mechanisms(base: list[dict[str, Any]], swept: dict[str, list[dict[str, Any]]]) -> Any:
    plot, grid = report.figure(2, 4, height=3.1)
    axes, angles = iter(grid.flat), np.linspace(0, math.pi, 721)
    ax = next(axes)
    for n in (5, 50, 2000):
        norm = math.exp(math.lgamma(n / 2) - math.lgamma((n - 1) / 2)) / math.sqrt(math.pi)
        ax.plot(np.degrees(angles), norm * np.sin(angles) ** (n - 2), label=f"n = {n}")
    ax.set(title="angle between random vectors", xlabel="degrees")
    ax.legend(loc="upper left", fontsize="small")
    for name, measure in (
        ("kenyon_cells", "gradient angle, degrees"),
        ("kenyon_cells", "mean weight magnitude"),
        ("synaptic_degree", "gradient angle, degrees"),
        ("coding_level", "overlap of the tasks' codes"),
    ):
        runs, ax = sweep.select(swept[name], method="sgd-fly"), next(axes)
        ax.plot([r["circuit"][name] for r in runs], [r[measure] for r in runs], marker=".")
        ax.set_title(measure)
        _swept_axis(ax, name)
    ax, degrees = next(axes), range(1, FEATURES + 1)
    ax.plot(degrees, [distinct_inputs(FEATURES, 2000, degree) for degree in degrees])
    ax.set(title="chance that all cells' inputs differ", xlabel="synaptic degree")
    methods = (*PLAIN, *EXPANDED)
    times = [min(r["microseconds"] for r in sweep.select(base, method=m)) for m in methods]
    for title, values in (
        ("FLOPs a sample, counted", list(map(flops, methods))),
        ("microseconds a sample, with tests", times),
    ):
        ax = next(axes)
        ax.barh(methods, values)
        ax.set_title(title)
    return plot


def main(argv: list[str] | None = None) -> None:
    args = sweep.sweep_parser(__doc__).parse_args(argv)
    circuit = fly_paper.ODOUR_CIRCUIT | (
        {"kenyon_cells": 200, "coding_level": 0.05} if args.tiny else {}
    )

    def run(methods: tuple[str, ...], circuits: list[Any], seeds: int) -> list[dict[str, Any]]:
        settings = [
            {"method": method, "circuit": own, "seed": seed, "tiny": args.tiny}
            for method in methods
            for own in circuits
            for seed in range(seeds)
        ]
        return sweep.run(learn, settings, "odours", args)

    base = run((*PLAIN, *EXPANDED), [circuit], args.seeds)
    swept = {
        name: run(
            EXPANDED, [circuit | {name: v} for v in ([circuit[name]] if args.tiny else values)], 1
        )
        for name, values in SWEEPS.items()
    }
    rows = [
        [
            method,
            *(report.spread(r[m][-1] for r in sweep.select(base, method=method)) for m in METRICS),
        ]
        for method in (*PLAIN, *EXPANDED)
    ]
    text = report.table(["method", *(f"{metric}, %" for metric in METRICS)], rows)
    text += f"\n\nAfter the last task; {args.seeds} seeds. The sweeps have one seed."
    report.finish(args, "odours", text, "evaluation.fly_paper.odours", _performance(base, swept))
    note = "Angles, magnitudes and overlaps are those of SGD behind the expansion; one seed."
    report.finish(
        args, "odour_mechanisms", note, "evaluation.fly_paper.odours", _mechanisms(base, swept)
    )


if __name__ == "__main__":
    main()
