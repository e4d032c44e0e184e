"""Learn from 5% of the labels, chosen as the rows pass, beside as many chosen at random."""

from typing import Any

import numpy as np

import bayesfly
from bayesfly import data, models
from evaluation.common import report, sweep

SHARE = 0.05
STREAMS = {"MNIST": 1, "Permuted MNIST, 5 tasks of 20,000 images": 5}


def learn(stream: str, chosen: bool, seed: int, tiny: bool) -> dict[str, Any]:
    mnist, rng = data.load("mnist", sample=tiny), np.random.default_rng(seed)
    scenario = data.Scenario([mnist])
    if STREAMS[stream] > 1:
        scenario = data.permuted(
            mnist, STREAMS[stream], seed, samples_per_task=1500 if tiny else 20_000
        )

    def thinned(task: data.Task) -> data.Task:
        x, y = task.train
        kept = np.sort(rng.choice(len(y), round(SHARE * len(y)), replace=False))
        return data.Task((x[kept], y[kept]), task.test)

    model = models.FlyModel(784, 10, kenyon_cells=2000 if tiny else None, seed=seed)
    tasks = scenario if chosen else data.Scenario(map(thinned, scenario))
    result = bayesfly.fit_stream(
        model, tasks, budget=SHARE if chosen else None, seed=seed, evaluate=0, progress=False
    )
    tests = (task.test for task in scenario)
    accuracies = [np.mean(result.learner.predict(x).labels == y) for x, y in tests]
    return {"accuracy": float(np.mean(accuracies)), "labels": result.samples}


def main(argv: list[str] | None = None) -> None:
    args = sweep.sweep_parser(__doc__).parse_args(argv)
    settings = [
        {"stream": stream, "chosen": chosen, "seed": seed, "tiny": args.tiny}
        for seed in range(args.seeds)
        for stream in STREAMS
        for chosen in (True, False)
    ]
    results, rows = sweep.run(learn, settings, "few_labels", args), []
    for stream in STREAMS:
        chosen, random = (sweep.select(results, stream=stream, chosen=c) for c in (True, False))
        labels = (f"{np.mean([run['labels'] for run in runs]):,.0f}" for runs in (chosen, random))
        scores = (report.spread(run["accuracy"] for run in runs) for runs in (chosen, random))
        rows.append([stream, *scores, " and ".join(labels)])
    text = report.table(["stream", "`budget=0.05`, %", "a random 5%, %", "labels used"], rows)
    text += f"\n\nFinal test accuracy of the default `FlyModel`, over {report.seeds(args.seeds)}."
    report.finish(args, "few_labels", text, "evaluation.uncertainty.few_labels")


if __name__ == "__main__":
    main()
