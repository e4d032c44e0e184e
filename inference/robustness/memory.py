"""Memory and time stay flat, however long the stream; and Ctrl-C is answered promptly."""

import itertools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch

import bayesfly
from bayesfly import data, models
from evaluation.common import report, sweep
from inference.speed.scaling import forget_peak, peak_megabytes


def peak_of_tasks(tasks: int, samples: int, tiny: bool) -> float:
    """The process's peak resident memory in MB. Linux only."""
    forget_peak()  # a tiny run shares its process
    scenario = data.permuted(data.load("mnist", sample=tiny), tasks, 0, samples_per_task=samples)
    bayesfly.fit_stream(
        models.BayesianMLP([784, 50, 10]), scenario, N=300000, evaluate=1, progress=False
    )
    return peak_megabytes()


def generator(steps: int, parts: int = 5) -> list[tuple[float, float]]:
    """Resident MB and CPU microseconds a step, over each part of one call."""
    x = np.random.default_rng(0).standard_normal((1000, 8), dtype=np.float32)
    rows, marks = list(zip(x, (x[:, 0] > 0).astype(int), strict=True)), []

    def mark(learner: object = None) -> None:
        marks.append((psutil.Process().memory_info().rss / 2**20, time.process_time()))

    learner = bayesfly.Learner(models.BayesianMLP([8, 16, 2]))
    learner.fit(rows[:300])
    stream = itertools.islice(itertools.cycle(rows), steps)
    mark()
    learner.fit(stream, callback=mark, every=steps // parts, progress=False)
    return [
        (now[0], 1e6 * parts * (now[1] - then[1]) / steps)
        for then, now in itertools.pairwise(marks)
    ]


def interruptions(trials: int) -> float:
    """The longest wait in seconds from SIGINT to KeyboardInterrupt, over several kinds of model."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    (x, y), waits, sent = data.load("mnist", sample=True).train, [], []

    def interrupt() -> None:
        sent.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    networks = [models.BayesianMLP([784, width, 10]) for width in (50, 2000)]
    heads = [models.FlyModel(784, 10, head=head) for head in ("mean-field", "full")]
    learners = [
        *map(bayesfly.Learner, [*networks, *heads]),
        bayesfly.Learner(networks[0], engine="autograd"),
    ]
    for learner in learners:
        learner.fit((x[:40], y[:40]))
        for delay in np.random.default_rng(0).uniform(0.2, 0.6, trials):
            threading.Timer(delay, interrupt).start()
            try:
                learner.fit((x, y), epochs=10**6, progress=False)
            except KeyboardInterrupt:
                waits.append(time.perf_counter() - sent[-1])
    return max(waits)


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1, torch.set_num_threads, (1,)) as pool:
        return pool.apply(function, arguments)


def main(argv: list[str] | None = None) -> None:
    parser = sweep.parser(__doc__)
    parser.add_argument("--samples", type=int, default=60_000, help="of each permuted task")
    args = parser.parse_args(argv)
    samples, steps = (20, 5000) if args.tiny else (args.samples, 10**7)
    run: Callable[..., Any] = (lambda f, *given: f(*given)) if args.tiny else _apart
    run(peak_of_tasks, 1, 20, True)  # so that no measured process has to compile
    few, many = (run(peak_of_tasks, tasks, samples, args.tiny) for tasks in (20, 200))
    sizes, times = zip(*run(generator, steps), strict=True)
    rows = [
        [f"peak memory, 20 and 200 tasks of {samples:,} samples", f"{few:.0f} and {many:.0f} MB"],
        [
            f"memory after each fifth of {steps:,} steps from a generator",
            ", ".join(f"{s:.1f}" for s in sizes) + " MB",
        ],
        ["CPU time a step in each fifth", ", ".join(f"{t:.0f}" for t in times) + " µs"],
        [
            "longest wait for Ctrl-C, over five kinds of run",
            f"{run(interruptions, 1 if args.tiny else 4):.2f} s",
        ],
    ]
    report.finish(
        args, "memory", report.table(["what", "measured"], rows), "inference.robustness.memory"
    )


if __name__ == "__main__":
    main()
