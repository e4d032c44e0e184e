"""The part of ``inference.speed`` that times the matrix posterior."""

from typing import Any

import torch
from torch import nn

import bayesfly
from bayesfly import models
from evaluation.common import report
from evaluation.networks.converted import small_cnn
from inference.speed.timing import Stopwatch
from models.mesu_paper import mnist_network

RULE, BATCHES, IMAGES = "matrix-mesu", (1, 64, 256), 64


def matrix(stopwatch: Stopwatch) -> str:
    fits = [
        stopwatch.fit(mnist_network("mesu", 0), min(100 * size, 3840), size, rule=RULE)
        for size in BATCHES
    ]
    compiled, *times = stopwatch.interleaved(
        stopwatch.fit(mnist_network("mesu", 0), rule="mesu"), *fits
    )
    rows: list[list[Any]] = [
        [f"784-50-10, a row at batch {size}", ours, "compiled MESU, batch 1", compiled]
        for size, ours in zip(BATCHES, times, strict=True)
    ]
    rows.append(_cnn(stopwatch))
    cells = [
        [a, f"{ours:,.0f}", b, f"{peer:,.1f}", f"{ours / peer:.1f}"] for a, ours, b, peer in rows
    ]
    return report.table(["matrix posterior", "µs", "against", "its µs", "times as long"], cells)


def _cnn(stopwatch: Stopwatch) -> list[Any]:
    x = torch.tensor(stopwatch.x).view(-1, 1, 28, 28)
    y, plain = torch.tensor(stopwatch.y), small_cnn()
    learner, adam = (
        bayesfly.Learner(models.bayesianize(plain), RULE),
        torch.optim.Adam(plain.parameters()),
    )

    def adam_steps(count: int) -> None:
        for rows in torch.arange(count * IMAGES).split(IMAGES):
            adam.zero_grad()
            nn.functional.cross_entropy(plain(x[rows]), y[rows]).backward()
            adam.step()

    ours, peer = stopwatch.interleaved(
        stopwatch.timer(
            lambda n: learner.fit((x[: n * IMAGES], y[: n * IMAGES]), progress=False), 12
        ),
        stopwatch.timer(adam_steps, 12),
    )
    return [f"a small CNN, a step at batch {IMAGES}", ours, "plain Adam", peer]
