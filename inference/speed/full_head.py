"""Time the full head's first answers and its pauses, and each head's cost in the classes.

Run it on an idle machine. The cost of learning is in ``inference.speed``.
"""

import copy
import time
from collections.abc import Callable

import numpy as np
import scipy.linalg  # noqa: F401 (loaded now, so that the limit on threads reaches its library)
import torch
from threadpoolctl import threadpool_limits

import bayesfly
from bayesfly import data, models
from evaluation.common import report, sweep

Clock = Callable[[], float]


def seconds(work: Callable[[], object], clock: Clock) -> float:
    began = clock()
    work()
    return clock() - began


def first_answers(tiny: bool, clock: Clock) -> str:
    (x, y), (asked, _) = data.load("mnist", sample=tiny)

    def timed(cells: int | None, rows: int) -> list[float]:
        model = models.FlyModel(784, 10, head="full", kenyon_cells=cells, seed=0)
        bayesfly.fit_stream(model, (x[:rows], y[:rows]), progress=False)
        twin = copy.deepcopy(model)
        labels = seconds(lambda: bayesfly.predict(model, asked[:500]).labels, clock)
        return [labels, seconds(lambda: bayesfly.predict(twin, asked[:500]).probs, clock)]

    timed(100 if tiny else 1500, 10)  # which compiles the kernels
    labels, everything = timed(200 if tiny else None, len(y))
    header = ["the first 500 answers, 7,000 cells", "labels alone, s", "all fields, s"]
    return report.table(
        header, [[f"after {len(y):,} digits", f"{labels:.2f}", f"{everything:.2f}"]]
    )


def pauses(tiny: bool, clock: Clock) -> str:
    rng, steps, rows = np.random.default_rng(0), 30 if tiny else 2000, []
    x = rng.standard_normal((2 * steps, 8), dtype=np.float32)
    cases = [
        ("classes", x[:, :4].argmax(1), np.inf),
        ("regression", np.sin(x[:, :1]), np.inf),
        ("classes, N = 5,000", x[:, :4].argmax(1), 5000),
    ]
    for name, y, window in cases:
        outputs, likelihood = (4, "categorical") if y.ndim == 1 else (1, "gaussian")
        model = models.FlyModel(8, outputs, head="full", kenyon_cells=100 if tiny else None, seed=0)
        learner = bayesfly.Learner(model, likelihood=likelihood, N=window)
        learner.fit((x[steps:], y[steps:]), progress=False)
        times = []
        for row in range(steps):
            began = clock()
            len(learner.step(x[row], y[row]).total)
            times.append(1e3 * (clock() - began))
        median, rare, longest = np.percentile(times[3:], [50, 99, 100])  # after the first solve
        figures = median, rare, longest, longest / median
        rows.append([name, *(f"{value:.2f}" for value in figures)])
    header = ["alternating steps, 2,000 cells", "median, ms", "99th percentile", "longest"]
    return report.table([*header, "longest over median"], rows)


def classes(tiny: bool, clock: Clock) -> str:
    counts, length, rows = ((4, 8, 16), 32, []) if tiny else ((20, 200, 2000), 4000, [])
    x = np.random.default_rng(0).standard_normal((length, 8), dtype=np.float32)

    def grow(head: str, count: int, rows: int) -> None:
        """Each class is added just before its rows, and a few rows are predicted at the end."""
        model = models.FlyModel(8, 1, head=head, kenyon_cells=100 if tiny else None, seed=0)
        learner = bayesfly.Learner(model, seed=0)
        for label, part in enumerate(np.array_split(x[:rows], count)):
            model.add_classes(label + 1 - model.n_classes)
            learner.fit((part, np.full(len(part), label)), progress=False)
        len(learner.predict(x[:10]).probs)

    for head in ("full", "dirichlet", "mean-field"):
        grow(head, 8, 16)
        times = [seconds(lambda: grow(head, count, length), clock) for count in counts]  # noqa: B023
        rows.append([head, *(f"{1e6 * value / length:,.0f}" for value in times)])
    header = [f"µs a row, over {length:,} rows that bring", *(f"{n:,} classes" for n in counts)]
    return report.table(header, rows)


PARTS = {part.__name__: part for part in (first_answers, pauses, classes)}


def main(argv: list[str] | None = None) -> None:
    parser = sweep.parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    clock = time.process_time if args.cpu_time else time.perf_counter
    with threadpool_limits(1):
        tables = [PARTS[name](args.tiny, clock) for name in args.parts]
    text = "\n\n".join([*tables, f"One thread{', CPU time' if args.cpu_time else ''}."])
    report.finish(args, "full_head_speed", text, "inference.speed.full_head")


if __name__ == "__main__":
    main()
