"""Timers for ``inference.speed``."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

import bayesfly
from bayesfly import data

REPEATS = 9
Timer = Callable[[], float]
"""Each call does the work once more, and returns microseconds a sample."""


class Stopwatch:
    """Real digits, and timers of work on them."""

    def __init__(self, tiny: bool) -> None:
        x, self.y = data.load("mnist", sample=True).train
        self.x, self.tiny = x.reshape(-1, 784), tiny

    def timer(self, work: Callable[[int], object], rows: int, least: int = 1) -> Timer:
        """``work(n)`` handles n samples, ``least`` at a time. It is warmed up here."""
        work(least)
        rows = least if self.tiny else rows

        def once() -> float:
            began = time.perf_counter()
            work(rows)
            return 1e6 * (time.perf_counter() - began) / rows

        return once

    def fit(self, model: nn.Module, rows: int = 4000, batch: int = 1, **options: Any) -> Timer:
        learner = bayesfly.Learner(model, batch_size=batch, **options)
        return self.timer(
            lambda n: learner.fit((self.x[:n], self.y[:n]), progress=False), rows, batch
        )

    def loop(self, step: Callable[[Any, Any], object], rows: int, tensors: bool = True) -> Timer:
        x, y = (torch.tensor(a).split(1) if tensors else list(a) for a in (self.x, self.y))
        return self.timer(lambda n: [step(x[i], y[i]) for i in range(n)], rows)

    def operation(self) -> Timer:
        """Microseconds for one floating-point operation, in a large matrix product of torch's."""
        square = torch.randn(768, 768)
        product = self.timer(lambda n: [square @ square for _ in range(n)], 10)
        return lambda: product() / (2 * 768**3)

    def reading(self, size: int) -> Timer:
        """Microseconds to read ``size`` bytes once, from whichever cache holds that many."""
        buffer = np.ones(size // 4, np.int32)
        return self.timer(lambda n: [buffer.max() for _ in range(n)], max(10**8 // size, 1))

    def interleaved(self, *timers: Timer) -> list[float]:
        """Each timer's median. They alternate, so that a slow spell falls on them all."""
        times = [[timer() for timer in timers] for _ in range(1 if self.tiny else REPEATS)]
        return list(np.median(times, axis=0))
