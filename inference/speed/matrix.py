"""The part of ``inference.speed`` that times the matrix posterior."""

import copy
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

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
    rows += [_beside_products(stopwatch, size) for size in BATCHES]
    rows.append(_cnn(stopwatch))
    cells = [
        [a, f"{ours:,.0f}", b, f"{peer:,.1f}", f"{ours / peer:.1f}"] for a, ours, b, peer in rows
    ]
    return report.table(["matrix posterior", "µs", "against", "its µs", "times as long"], cells)


class _Products(TorchDispatchMode):
    """Keeps every matrix product that torch is asked for, to run them again alone."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **(kwargs or {}))
        if func.overloadpacket.__name__.rstrip("_") in ("mm", "bmm", "addmm", "baddbmm"):
            self.calls.append(call)
        return call()


def _beside_products(stopwatch: Stopwatch, size: int) -> list[Any]:
    """Both sides take the same steps, from copies of one model that has learned for a while."""
    steps, model = 2 if stopwatch.tiny else 15, mnist_network("mesu", 0)
    rows = stopwatch.x[: steps * size], stopwatch.y[: steps * size]
    earlier = stopwatch.x[::-1][: 50 * steps], stopwatch.y[::-1][: 50 * steps]
    bayesfly.fit_stream(model, earlier, RULE, progress=False)
    with _Products() as products:
        bayesfly.fit_stream(copy.deepcopy(model), rows, batch_size=size, progress=False)

    def ours() -> float:
        learner = bayesfly.Learner(copy.deepcopy(model), batch_size=size)
        return a_step(lambda: learner.fit(rows, progress=False))

    def a_step(work: Callable[[], object]) -> float:
        return 1e6 * timeit.timeit(work, number=1) / steps

    @torch.no_grad()
    def alone() -> None:
        for call in products.calls:
            call()

    step, limit = stopwatch.interleaved(ours, partial(a_step, alone))
    return [f"784-50-10, a step at batch {size}", step, "its matrix products alone", limit]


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
