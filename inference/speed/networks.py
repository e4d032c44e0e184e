"""The parts of ``inference.speed`` that time the training of networks."""

import logging

import numpy as np
import torch
from torch import nn

import bayesfly
from bayesfly import models
from evaluation.common import report
from inference.speed import peers
from inference.speed.timing import Stopwatch
from models.mesu_paper import cifar_body, mnist_network

FASTEST_PEER = "plain PyTorch, local reparameterisation"


def mesu(stopwatch: Stopwatch) -> str:
    model, (x, y) = mnist_network("mesu", 0), (stopwatch.x, stopwatch.y)
    learner = bayesfly.Learner(model, N=300000)

    def step_and_drop(row: np.ndarray, label: int) -> None:
        learner.step(row, label)

    five_passes = stopwatch.timer(
        lambda n: bayesfly.fit_stream(model, (x[:n], y[:n]), N=300000, epochs=5, progress=False),
        4000,
    )
    timers = {
        "plain PyTorch, weight sampling": stopwatch.loop(peers.mesu(local=False), 200),
        FASTEST_PEER: stopwatch.loop(peers.mesu(local=True), 500),
        "autograd engine": stopwatch.fit(mnist_network("mesu", 0), 400, engine="autograd"),
        "`fit_stream`, arrays": lambda: five_passes() / 5,
        "`fit_stream`, a generator": stopwatch.timer(
            lambda n: bayesfly.fit_stream(model, ((x[i], y[i]) for i in range(n)), progress=False),
            4000,
        ),
        "`Learner.step`": stopwatch.loop(step_and_drop, 4000, tensors=False),
        "`Learner.step`, keeping every prediction": stopwatch.loop(
            learner.step, 4000, tensors=False
        ),
    }
    times = dict(zip(timers, stopwatch.interleaved(*timers.values()), strict=True))
    peer = times[FASTEST_PEER]
    rows = [[name, f"{value:,.1f}", f"{peer / value:,.1f}"] for name, value in times.items()]
    header = ["MESU, 784-50-10, batch 1, 10 samples", "µs a step", "times the faster plain loop"]
    return report.table(header, rows)


def limit(stopwatch: Stopwatch) -> str:
    """Set the MESU step beside what its arithmetic and its cache traffic alone would cost."""
    model = mnist_network("mesu", 0)
    weights = np.ones(2 * (784 * 50 + 50 * 10), np.float32)
    step, operation, traffic = stopwatch.interleaved(
        stopwatch.fit(model),
        stopwatch.operation(),
        stopwatch.timer(lambda n: [np.negative(weights, out=weights) for _ in range(n)], 2000),
    )
    with torch.no_grad(), models.sampling():
        hidden = next(model.children())(torch.tensor(stopwatch.x[:500]).expand(10, -1, -1))
    busy, first, second = float((hidden > 0).any(0).float().mean()), 784 * 50, 50 * 10
    # Operations a weight: 5 forward; 18 for the gradients, the rule, its caps and its bounds. In
    # the second layer each of the 10 draws has 4 forward and 8 backward.
    operations = first * (5 + 18 * busy) + second * (10 * 12 + 18)
    peak = 1 / operation
    rows = [
        [
            f"{operations / 1e3:,.0f} thousand operations, at torch's {peak / 1e3:.0f} GFLOP/s",
            operations / peak,
        ],
        [
            f"reading and writing the {weights.nbytes / 1e3:.0f} kB of weights once, with NumPy",
            traffic,
        ],
        [f"the step, with {busy:.0%} of the hidden units updated", step],
    ]
    return report.table(["", "µs"], [[name, f"{value:.1f}"] for name, value in rows])


def baselines(stopwatch: Stopwatch) -> str:
    rows = []
    for rule in ("sgd", "ewc", "ewc-stream", "si", "l2-init", "shrink-perturb"):
        # These weights nearly fill the second-level cache, so where they land in memory shows.
        rounds = [
            stopwatch.interleaved(
                stopwatch.loop(peers.baseline(rule), 500),
                stopwatch.fit(mnist_network(rule, 0), rule=rule),
            )
            for _ in range(1 if stopwatch.tiny else 5)
        ]
        plain, ours = np.median(rounds, axis=0)
        rows.append([rule, f"{plain:.0f}", f"{ours:.1f}", f"{plain / ours:.0f}"])
    header = ["784-50-10, batch 1", "plain PyTorch, µs", "fused, µs", "times faster"]
    return f"{report.table(header, rows)}\n\nEach time is the median over five new models."


def engines(stopwatch: Stopwatch) -> str:
    rows = []
    for width in (50,) if stopwatch.tiny else (50, 512, 2000):
        for batch in (1, 32, 256):
            count = batch * max(
                3, min(60_000 // (width * 4 + batch * width // 25), 4000 // batch, 150)
            )
            timers = {
                engine: stopwatch.fit(mnist_network("mesu", 0, width), count, batch, engine=engine)
                for engine in ("fused", "autograd")
            }
            times = dict(zip(timers, stopwatch.interleaved(*timers.values()), strict=True))
            stream = stopwatch.x[:batch], stopwatch.y[:batch]
            chosen = bayesfly.fit_stream(
                mnist_network("mesu", 0, width), stream, batch_size=batch
            ).engine
            ratio = times[chosen] / min(times.values())
            rows.append(
                [
                    width,
                    batch,
                    *(f"{t * batch:,.0f}" for t in times.values()),
                    chosen,
                    f"{ratio:.2f}",
                ]
            )
    header = [
        "width",
        "batch",
        "fused, µs a step",
        "autograd, µs a step",
        "auto picks",
        "over the faster",
    ]
    return report.table(header, rows)


def cnn(stopwatch: Stopwatch) -> str:
    logging.getLogger("bayesfly").setLevel(logging.ERROR)
    batch, plain = 4 if stopwatch.tiny else 200, nn.Sequential(cifar_body(), nn.Linear(512, 10))
    x, y = torch.rand(batch, 3, 32, 32), torch.from_numpy(np.arange(batch) % 10)
    learner, adam = (
        bayesfly.Learner(models.bayesianize(plain), samples=1),
        torch.optim.Adam(plain.parameters()),
    )

    def adam_step() -> object:
        adam.zero_grad()
        nn.functional.cross_entropy(plain(x), y).backward()
        return adam.step()

    times = stopwatch.interleaved(
        stopwatch.timer(lambda n: [adam_step() for _ in range(n)], 2),
        stopwatch.timer(lambda n: [learner.step(x, y) for _ in range(n)], 2),
    )
    peer, ours = np.array(times) / 1e3
    header = [
        f"the MESU paper's CNN, batch {batch}",
        "plain Adam, ms",
        "MESU, one sample, ms",
        "ratio",
    ]
    return report.table(header, [["one step", f"{peer:.0f}", f"{ours:.0f}", f"{ours / peer:.2f}"]])
