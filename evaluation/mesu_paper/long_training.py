"""MNIST for 1,000 epochs: does the model still know that permuted digits are unfamiliar?"""

from typing import Any

import numpy as np

import bayesfly
from bayesfly import data, evaluation
from evaluation.common import report, sweep
from models import mesu_paper

PUBLISHED = {"mesu": "0.997", "foo-vb": "", "mesu, N=1e15": "0.727"}
COLUMNS = ("accuracy", "epistemic AUROC", "epistemic, digits", "epistemic, permuted", "mean sigma")


def learn(method: str, epochs: int, seed: int, tiny: bool) -> dict[str, Any]:
    mnist = data.load("mnist", sample=tiny)
    (x, y), scrambled = mnist.test, data.permuted(mnist, 1, seed)[0].test[0]
    rule, options = mesu_paper.LONG_TRAINING[method]
    model = mesu_paper.mnist_network(rule, seed)
    learner = bayesfly.Learner(model, rule, seed=seed, **options)
    tested, rng = set(np.geomspace(1, epochs, 30).round()), np.random.default_rng(seed)
    curve = []
    for epoch in range(1, epochs + 1):
        for rows in np.array_split(rng.permutation(len(mnist.train[1])), 10):
            learner.fit((mnist.train[0][rows], mnist.train[1][rows]), progress=False)
        if epoch in tested:
            known, unknown = (learner.predict(part, mesu_paper.DRAWS) for part in (x, scrambled))
            scores = (
                evaluation.accuracy(known.probs, y),
                evaluation.ood_auroc(known.epistemic, unknown.epistemic),
                float(known.epistemic.mean()),
                float(unknown.epistemic.mean()),
                float(mesu_paper.sigmas(model).mean()),
            )
            curve.append([epoch, *scores])
    return {"curve": curve}


def main(argv: list[str] | None = None) -> None:
    parser = sweep.sweep_parser(__doc__, seeds=1)
    parser.add_argument("--epochs", type=int, default=1000)
    parser.add_argument("--methods", nargs="+", choices=PUBLISHED, default=["mesu", "foo-vb"])
    args = parser.parse_args(argv)
    epochs = 2 if args.tiny else args.epochs
    settings = [
        {"method": method, "epochs": epochs, "seed": seed, "tiny": args.tiny}
        for method in args.methods
        for seed in range(args.seeds)
    ]
    results = sweep.run(learn, settings, "long_training", args)

    plot, axes = report.figure(1, 3)
    rows = []
    for method in args.methods:
        curves = np.array([run["curve"] for run in sweep.select(results, method=method)])
        epoch, accuracy, auroc, _, unknown, _ = curves.mean(axis=0).T
        for ax, values in zip(axes, (accuracy, auroc, unknown), strict=True):
            ax.plot(epoch, values, label=method)
        end = curves[:, -1].T
        others = (report.spread(values, 4, 1) for values in end[2:])
        rows.append([method, report.spread(end[1], 2), *others, PUBLISHED[method]])
    titles = "Test accuracy", "Epistemic AUROC", "Epistemic on permuted digits, nats"
    for ax, title in zip(axes, titles, strict=True):
        ax.set(title=title, xlabel="epoch", xscale="log")
    axes[0].legend()
    text = report.table(["method", "accuracy, %", *COLUMNS[1:], "published AUROC"], rows)
    text += f"\n\nAfter {epochs:,} epochs; {report.seeds(args.seeds)}."
    report.finish(args, "long_training", text, "evaluation.mesu_paper.long_training", plot)


if __name__ == "__main__":
    main()
