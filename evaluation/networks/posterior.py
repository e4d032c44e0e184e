"""Networks that Adam has trained on MNIST: what `fit_posterior` gives them, and what they keep.

The second task is MNIST turned by 60 degrees, for one pass at batch 32. Adam's rate for it is the
best for the sum of both accuracies on held-out training rows.
"""

import copy
import logging
from typing import Any

import torch
from torch import nn

import bayesfly
from bayesfly import data, evaluation, models
from evaluation.common import files, report, sweep, unfamiliar
from evaluation.networks import converted
from models.mesu_paper import plain_mlp

ANGLE, EPOCHS, RATES = 60.0, 2, (1e-4, 3e-4, 1e-3)


def adam(network: nn.Module, train: Any, lr: float, epochs: int = 1) -> nn.Module:
    network = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), lr, fused=True)
    for _ in range(epochs):
        converted.one_pass(network, optimizer, *map(torch.tensor, train))
    return network


def learn(network: str, seed: int, tiny: bool) -> dict[str, Any]:
    logging.getLogger("bayesfly").setLevel(logging.ERROR)
    mnist, garments = (data.load(name, sample=tiny) for name in ("mnist", "fashion-mnist"))
    if tiny:
        mnist = data.Dataset(
            *((x[:n], y[:n]) for (x, y), n in zip(mnist, (1500, 200), strict=True))
        )
    turned, (x, y) = data.rotated(mnist, [ANGLE], seed)[0], mnist.test
    train, old = files.held_out(mnist, 0.1)
    # Turned apart, so that the rows which tune Adam are learned in neither task.
    tuning = data.rotated(data.Dataset(train, old), [ANGLE], seed)[0]
    second, new = tuning.train, tuning.test
    torch.manual_seed(seed)
    plain: nn.Module = converted.small_cnn()
    if network == "MLP":
        plain = nn.Sequential(nn.Flatten(), *plain_mlp([784, 256, 128, 10], seed, bias=True))
    plain = adam(plain, train, 1e-3, EPOCHS)

    def predict(model: nn.Module, rows: Any) -> bayesfly.Prediction:
        return bayesfly.predict(model, rows, converted.DRAWS, seed)

    def both(model: nn.Module, tests: Any = (mnist.test, turned.test)) -> list[float]:
        return [evaluation.accuracy(predict(model, rows).probs, labels) for rows, labels in tests]

    model = models.bayesianize(plain)
    bayesfly.fit_posterior(model, train, batch_size=converted.BATCH, seed=seed)
    before, known = predict(plain, x), predict(model, x)
    unknown = predict(model, unfamiliar.like(garments.test[0][: len(x)], x))
    first = [evaluation.accuracy(one.probs, y) for one in (before, known)]
    first += [evaluation.expected_calibration_error(one.probs, y) for one in (before, known)]
    first += [unfamiliar.flagged(unknown), unfamiliar.flagged(known)]

    by_rate = {lr: adam(plain, second, lr) for lr in RATES[2 * tiny :]}
    best = max(by_rate, key=lambda lr: sum(both(by_rate[lr], (old, new))))
    later = {"Adam, 0.001 as before": both(by_rate[1e-3]), "Adam, tuned": both(by_rate[best])}
    for label, rule in {"no rule named": None, '`rule="mesu"`': "mesu"}.items():
        own = copy.deepcopy(model)
        bayesfly.fit_stream(own, second, rule, progress=False)
        later[label] = both(own)
    return {"first": first, "later": later, "rate": best}


def main(argv: list[str] | None = None) -> None:
    args, first, later = sweep.sweep_parser(__doc__, seeds=1).parse_args(argv), [], []
    for network in ("MLP", "CNN"):
        settings = [{"network": network, "seed": s, "tiny": args.tiny} for s in range(args.seeds)]
        runs = sweep.run(learn, settings, "posterior", args)
        columns = zip(*(run["first"] for run in runs), strict=True)
        forms = [(2, 100)] * 2 + [(3, 1)] * 2 + [(1, 100)] * 2
        first.append(
            [network, *(report.spread(c, *f) for c, f in zip(columns, forms, strict=True))]
        )
        for method in runs[0]["later"]:
            rates = f": {', '.join(str(run['rate']) for run in runs)}" * ("tuned" in method)
            pairs = zip(*(run["later"][method] for run in runs), strict=True)
            later.append([network, method + rates, *map(report.spread, pairs)])
    header = ["network", "accuracy before, %", "after, %", "ECE before", "after"]
    text = report.table([*header, "garments flagged, %", "false alarms, %"], first)
    header = ["network", "learns the turned digits with", "upright digits, %", "turned digits, %"]
    text += f"\n\n{report.table(header, later)}\n\n{report.seeds(args.seeds).capitalize()}."
    report.finish(args, "posterior", text, f"evaluation.networks.posterior --seeds {args.seeds}")


if __name__ == "__main__":
    main()
