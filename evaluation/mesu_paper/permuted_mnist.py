"""The MESU paper's Permuted MNIST: 200 tasks of 60,000 samples, at batch 1, for every rule."""

from typing import Any

import numpy as np

import bayesfly
from bayesfly import data, evaluation, models
from evaluation.common import report, sweep
from models.mesu_paper import DRAWS, mnist_network, sigmas

# Last five tasks, last task and OOD AUROC, from the authors' saved results (5 seeds).
PUBLISHED = {
    "mesu": "91.34, 94.68, 0.94",
    "foo-vb": "68.66, 68.80, 0.61",
    "ewc": "88.54, 92.75, 0.87",
    "ewc-stream": "65.73, 93.30, 0.90",
    "si": "86.96, 91.09, 0.87",
    "sgd": "55.36, 93.10, 0.86",
    "fly": "",
}


def learn(
    method: str,
    seed: int,
    tasks: int,
    tiny: bool,
    width: int = 50,
    window: float = 300_000,
    samples: int | None = None,
) -> dict[str, Any]:
    """Test after the first task, every fifth, and each of the last five."""
    scenario = data.permuted(data.load("mnist", sample=tiny), tasks, seed, samples_per_task=samples)
    fashion = data.load("fashion-mnist", sample=tiny).test[0]
    curve = []

    def test(learner: bayesfly.Learner) -> None:
        done = learner.tasks
        if done > 1 and done % 5 and done <= tasks - 5:
            return
        accuracies = []
        for task in scenario[max(0, done - 5) : done]:
            x, y = task.test
            known = learner.predict(x, DRAWS)
            accuracies.append(evaluation.accuracy(known.probs, y))
        unknown = (learner.predict(x, DRAWS) for x in (fashion, task.transform(fashion)))
        aurocs = [evaluation.ood_auroc(known.novelty, other.novelty) for other in unknown]
        curve.append([done, np.mean(accuracies), accuracies[-1], *aurocs])

    model = (
        models.FlyModel(784, 10, seed=seed)
        if method == "fly"
        else mnist_network(method, seed, width)
    )
    rule = "mesu" if method == "fly" else method
    options: dict[str, Any] = {"N": window} if rule == "mesu" else {}
    learner = bayesfly.Learner(model, rule, seed=seed, **options)
    try:
        learner.fit(scenario, evaluate=0, callback=test, progress=False)
    except ValueError as error:
        if rule != "ewc-stream" or "diverged" not in str(error):
            raise
        return {"diverged": learner.tasks + 1}  # the published rule is unstable, which is a result
    variance = float(sigmas(model).square().mean()) if rule == "mesu" else None
    return {"curve": curve, "variance": variance}


def main(argv: list[str] | None = None) -> None:
    parser = sweep.sweep_parser(__doc__)
    parser.add_argument("--tasks", type=int, default=200)
    parser.add_argument("--methods", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    args = parser.parse_args(argv)
    tasks = 3 if args.tiny else args.tasks
    settings = [
        {"method": method, "seed": seed, "tasks": tasks, "tiny": args.tiny}
        for method in args.methods
        for seed in range(1 if method == "fly" else args.seeds)
    ]
    results = sweep.run(learn, settings, "permuted_mnist", args)

    plot, axes = report.figure(2, 2)
    titles = ["Accuracy on the last five tasks", "Rigidity resilience, 1 / |A_0 - A_t|"]
    titles += ["OOD AUROC, Fashion-MNIST as it is", "OOD AUROC, under the task's permutation"]
    rows = []
    for method in args.methods:
        curves = np.array(
            [r["curve"] for r in sweep.select(results, method=method) if "curve" in r]
        )
        if not len(curves):
            continue
        done, five, own, plain, permuted = curves.mean(axis=0).T
        resilience = 1 / np.maximum(np.abs(own[0] - own), 1e-4)
        resilience[0] = np.nan
        for ax, values in zip(axes.flat, (five, resilience, plain, permuted), strict=True):
            ax.plot(done, values, label="fly (mesu)" if method == "fly" else method)
        end, late = curves[:, -1], curves[:, -5:].mean(axis=1)
        accuracies = (report.spread(values, 2) for values in (late[:, 1], end[:, 1], end[:, 2]))
        aurocs = (report.spread(late[:, column], 3, 1) for column in (3, 4))
        rows.append([method, len(curves), *accuracies, *aurocs, PUBLISHED[method]])
    for ax, title in zip(axes.flat, titles, strict=True):
        ax.set(title=title, xlabel="task")
    axes[0, 1].set_yscale("log")
    plot.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=7)

    header = ["method", "seeds", "last five, late mean", "last five, at the end", "last task"]
    header += ["AUROC", "AUROC, permuted", "published: last five, last, AUROC"]
    text = report.table(header, rows)
    text += "\n\nAccuracies are in %."
    text += f" The late mean and the AUROCs average tasks {max(1, tasks - 4)} to {tasks}."
    for run in results:
        if "diverged" in run:
            text += " Left out: {method} with seed {seed} diverged in task {diverged}.".format(
                **run
            )
    report.finish(args, "permuted_mnist", text, "evaluation.mesu_paper.permuted_mnist", plot)


if __name__ == "__main__":
    main()
