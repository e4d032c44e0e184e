"""One pass over MNIST with default options, at several batch sizes, depths and architectures."""

import logging
from typing import Any

import torch
from torch import nn

import bayesfly
from bayesfly import data, evaluation, models
from evaluation.common import report, sweep

MLPS = {"784-50-10": [784, 50, 10], "five hidden layers of 50": [784, *[50] * 5, 10]}
CASES = [
    *(("784-50-10", batch) for batch in (1, 32, 256)),
    ("five hidden layers of 50", 32),
    ("untrained CNN with BatchNorm, converted", 64),
    ("CNN trained by Adam", 64),
]


def small_cnn(seed: int, batch_norm: bool) -> nn.Sequential:
    torch.manual_seed(seed)
    layers: list[nn.Module] = []
    for inputs, filters in ((1, 8), (8, 16)):
        norm = nn.BatchNorm2d(filters) if batch_norm else nn.Identity()
        layers += [nn.Conv2d(inputs, filters, 3), norm, nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(400, 10))


def learn(network: str, batch: int, seed: int, tiny: bool) -> dict[str, Any]:
    logging.getLogger("bayesfly").setLevel(logging.ERROR)
    train, (x, y) = data.load("mnist", sample=tiny)
    if tiny:
        train, x, y = (train[0][:256], train[1][:256]), x[:50], y[:50]

    def accuracy(model: nn.Module) -> float:
        return evaluation.accuracy(bayesfly.predict(model, x, seed=seed).probs, y)

    if "Adam" in network:
        plain = small_cnn(seed, batch_norm=False)
        bayesfly.fit_stream(plain, train, "adam", batch_size=batch, seed=seed)
        return {"accuracy": accuracy(plain), "converted": accuracy(models.bayesianize(plain))}
    model: nn.Module
    if network in MLPS:
        model = models.BayesianMLP(MLPS[network], seed=seed)
    else:
        model = models.bayesianize(small_cnn(seed, batch_norm=True))
    bayesfly.fit_stream(model, train, batch_size=batch, seed=seed)
    return {"accuracy": accuracy(model)}


def main(argv: list[str] | None = None) -> None:
    args = sweep.sweep_parser(__doc__).parse_args(argv)
    settings = [
        {"network": network, "batch": batch, "seed": seed, "tiny": args.tiny}
        for network, batch in CASES
        for seed in range(args.seeds if network in MLPS else 1)
    ]
    results = sweep.run(learn, settings, "defaults", args)
    rows = []
    for network, batch in CASES:
        runs = sweep.select(results, network=network, batch=batch)
        rows.append([network, batch, len(runs), report.spread((r["accuracy"] for r in runs), 2)])
    rows.append(
        ["that CNN, just after conversion", "", 1, report.spread([results[-1]["converted"]], 2)]
    )
    text = report.table(["network", "batch", "seeds", "test accuracy, %"], rows)
    report.finish(args, "defaults", text, "evaluation.networks.defaults")


if __name__ == "__main__":
    main()
