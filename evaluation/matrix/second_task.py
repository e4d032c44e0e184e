"""A CNN that Adam has trained on MNIST takes a matrix posterior, and then learns turned digits.

``--tuning`` tries several values of ``fit_posterior``'s ``strength``, on held-out training rows.
"""

import logging
from typing import Any

import torch

import bayesfly
from bayesfly import data, evaluation, models
from evaluation.common import files, report, sweep
from evaluation.networks import converted, posterior

STRENGTHS = (0.1, 1, 10)


def learn(seed: int, tuning: bool, tiny: bool) -> dict[str, Any]:
    logging.getLogger("bayesfly").setLevel(logging.ERROR)
    mnist = data.load("mnist", sample=tiny)
    if tiny:
        mnist = data.Dataset(
            *((x[:n], y[:n]) for (x, y), n in zip(mnist, (1000, 100), strict=True))
        )
    mnist = files.held_out(mnist, 0.1) if tuning else mnist
    turned = data.rotated(mnist, [posterior.ANGLE], seed)[0]
    second, tests = turned.train, (mnist.test, turned.test)
    torch.manual_seed(seed)
    plain = posterior.adam(converted.small_cnn(), mnist.train, 1e-3, posterior.EPOCHS)

    def both(model: torch.nn.Module) -> list[float]:
        return [evaluation.accuracy(bayesfly.predict(model, x, 4, seed).probs, y) for x, y in tests]

    found = {"nothing yet": both(plain)}
    for strength in STRENGTHS if tuning else (1,):
        model = models.bayesianize(plain)
        bayesfly.fit_posterior(model, mnist.train, "matrix-mesu", strength=strength, seed=seed)
        bayesfly.fit_stream(model, second, "matrix-mesu", progress=False)
        found["matrix-mesu" + f", strength {strength}" * tuning] = both(model)
    return {"found": found}


def main(argv: list[str] | None = None) -> None:
    parser = sweep.sweep_parser(__doc__)
    parser.add_argument("--tuning", action="store_true")
    args = parser.parse_args(argv)
    settings = [{"seed": s, "tuning": args.tuning, "tiny": args.tiny} for s in range(args.seeds)]
    runs = [run["found"] for run in sweep.run(learn, settings, "matrix_second_task", args)]
    rows = [
        [method, *map(report.spread, zip(*(run[method] for run in runs), strict=True))]
        for method in runs[0]
    ]
    text = report.table(["learns the turned digits with", "upright, %", "turned, %"], rows)
    command = "evaluation.matrix.second_task" + report.flags(args, "tuning")
    report.finish(
        args, "matrix_second_task", f"{text}\n\nOver {report.seeds(args.seeds)}.", command
    )


if __name__ == "__main__":
    main()
