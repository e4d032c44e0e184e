"""What a threshold of 0.95 on `ood_score` flags on Permuted MNIST, as the tasks go by."""

from typing import Any

import numpy as np

import bayesfly
from bayesfly import data, evaluation, models
from evaluation.common import report, sweep, unfamiliar
from models.mesu_paper import DRAWS, mnist_network

MODELS = ("784-50-10", "fly")
AFTER = (1, 5, 15, 200)


def learn(model: str, seed: int, tasks: int, samples: int | None, tiny: bool) -> dict[str, Any]:
    """Garments come under the latest task's permutation, in two standardisations."""
    mnist, garments = (data.load(name, sample=tiny) for name in ("mnist", "fashion-mnist"))
    scenario, found = data.permuted(mnist, tasks, seed, samples_per_task=samples), []
    own = garments.test[0][: 500 if tiny else None]
    alike = unfamiliar.like(own, mnist.test[0])

    def test(learner: bayesfly.Learner) -> None:
        if (done := learner.tasks) not in (*AFTER, tasks):
            return
        task, earlier = scenario[done - 1], scenario[max(done - 3, 0)]
        asked = task.test[0], task.transform(own), task.transform(alike), earlier.test[0]
        predictions = [learner.predict(x, DRAWS) for x in asked]
        flagged = [unfamiliar.flagged(one) for one in predictions]
        aurocs = (
            evaluation.ood_auroc(*(getattr(one, score) for one in predictions[:2]))
            for score in ("ood_score", "epistemic")
        )
        accuracy = evaluation.accuracy(predictions[0].probs, task.test[1])
        found.append([done, accuracy, *flagged, *aurocs])
        print(f"  {model}: {np.round(found[-1], 3).tolist()}", flush=True)

    network = models.FlyModel(784, 10, seed=seed) if model == "fly" else mnist_network("mesu", seed)
    learner = bayesfly.Learner(network, "mesu", N=300_000, seed=seed)
    learner.fit(scenario, evaluate=0, callback=test, progress=False)
    return {"found": found}


def main(argv: list[str] | None = None) -> None:
    parser = sweep.sweep_parser(__doc__, seeds=1)
    parser.add_argument("--tasks", type=int, default=AFTER[-1])
    parser.add_argument("--samples", type=int, help="of each task (default: all 60,000)")
    args = parser.parse_args(argv)
    common = {"tasks": 2 if args.tiny else args.tasks, "samples": args.samples, "tiny": args.tiny}
    rows = []
    for model in MODELS:
        settings = [{"model": model, "seed": seed, **common} for seed in range(args.seeds)]
        runs = np.array([run["found"] for run in sweep.run(learn, settings, "alarms", args)])
        for done, *columns in runs.transpose(1, 2, 0):
            shares, aurocs = map(report.spread, columns[:5]), columns[5:]
            rows.append([model, int(done[0]), *shares, *(report.spread(a, 3, 1) for a in aurocs)])
    header = ["model", "tasks", "accuracy, %", "false alarms, %", "garments flagged, %"]
    header += ["under MNIST's statistics, %", "digits of two tasks before, flagged, %"]
    text = report.table([*header, "AUROC", "AUROC of `epistemic`"], rows)
    text += f"\n\n{report.seeds(args.seeds).capitalize()}."
    command = f"evaluation.uncertainty.alarms --tasks {args.tasks}"
    if args.samples:
        text += f" Reduced: {args.samples:,} samples a task."
        command += f" --samples {args.samples}"
    report.finish(args, "alarms", text, command)


if __name__ == "__main__":
    main()
