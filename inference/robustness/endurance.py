"""A billion steps of a small model on a stream whose task keeps changing."""

import time

import numpy as np
import psutil
import torch

import bayesfly
from bayesfly import models
from evaluation.common import report, sweep

FEATURES, WINDOW, PROBE, PROBES = 8, 10_000, 1000, 100


class Drift:
    """Tasks of one window each. A task's classes are the two sides of a random plane."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.x = self.rng.standard_normal((4 * WINDOW, FEATURES), dtype=np.float32)

    def task(self) -> tuple[np.ndarray, np.ndarray]:
        x = self.x[self.rng.integers(3 * WINDOW) :][:WINDOW]
        return x, x @ self.rng.standard_normal(FEATURES, dtype=np.float32) > 0


def main(argv: list[str] | None = None) -> None:
    args = sweep.parser(__doc__).parse_args(argv)
    torch.set_num_threads(1)
    total, probes = (30 * WINDOW, 2) if args.tiny else (10**9, PROBES)
    model, drift, rows = models.BayesianMLP([FEATURES, 8, 2], bias=True, seed=0), Drift(), []
    learner = bayesfly.Learner(model, N=WINDOW, samples=2, seed=0, batch_size=1)
    for goal in (10 * WINDOW, *(total * part // 4 for part in range(1, 5))):
        before, began = learner.steps, time.process_time()
        learner.fit(drift.task() for _ in range(max(1, (goal - before) // WINDOW)))
        pace, reached = (
            1e6 * (time.process_time() - began) / (learner.steps - before),
            learner.steps,
        )
        early = []
        for _ in range(probes):
            x, y = drift.task()
            early.append(learner.fit((x[:PROBE], y[:PROBE])).accuracy)
            learner.fit((x[PROBE:], y[PROBE:]))
        found = models.gaussians(model).values()
        mu, sigma = (
            torch.cat([getattr(g, name).detach().flatten() for g in found])
            for name in ("mu", "sigma")
        )
        weights = f"{mu.abs().max():.2f}", f"{sigma.min():.4f} to {sigma.max():.2f}"
        memory = psutil.Process().memory_info().rss / 2**20
        plasticity = f"{100 * np.mean(early):.1f} ± {100 * np.std(early) / probes**0.5:.1f}"
        rows.append([f"{reached:,}", *weights, f"{memory:.0f}", f"{pace:.2f}", plasticity])
        print(*rows[-1], flush=True)
    header = [
        "steps",
        "largest weight",
        "sigma",
        "MB",
        "CPU µs a step",
        "accuracy early in a new task, %",
    ]
    text = report.table(header, rows)
    text += (
        f"\n\nMESU on {FEATURES}-8-2, with N = {WINDOW:,}, two draws a step and a new task every "
        f"window. The last column is the mean and standard error over the first {PROBE:,} steps of "
        f"the next {probes} tasks. The first row's time includes loading the kernels."
    )
    report.finish(args, "endurance", text, "inference.robustness.endurance")


if __name__ == "__main__":
    main()
