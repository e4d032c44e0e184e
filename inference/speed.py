"""Time the engines against plain PyTorch. Every ratio comes from one run, at equal threads.

Run it on an idle machine. What is compared is timed in turns, and each time is a median.
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile

import numpy as np
import torch
from torch import nn

import bayesfly
from bayesfly import models
from evaluation import report, sweep
from inference import peers
from inference.timing import Bench, Timer
from models.mesu_paper import cifar_body, mnist_network

FIRST_CALL = """
import time, numpy, bayesfly
began = time.perf_counter()
bayesfly.fit_stream(bayesfly.models.BayesianMLP([784, 50, 10]), (numpy.ones((1, 784)), [0]))
print(time.perf_counter() - began)
"""


def mesu(bench: Bench) -> str:
    model, (x, y) = mnist_network("mesu", 0), (bench.x, bench.y)
    learner = bayesfly.Learner(model, N=300000)
    five_passes = bench.timer(
        lambda n: bayesfly.fit_stream(model, (x[:n], y[:n]), N=300000, epochs=5, progress=False),
        4000,
    )
    timers = {
        "plain PyTorch, weight sampling": bench.loop(peers.mesu(local=False), 200),
        "plain PyTorch, local reparameterisation": bench.loop(peers.mesu(local=True), 500),
        "autograd engine": bench.fit(mnist_network("mesu", 0), 400, engine="autograd"),
        "`fit_stream`, arrays": lambda: five_passes() / 5,
        "`fit_stream`, a generator": bench.timer(
            lambda n: bayesfly.fit_stream(model, ((x[i], y[i]) for i in range(n)), progress=False),
            4000,
        ),
        "`Learner.step`": bench.loop(learner.step, 4000, tensors=False),
    }
    times = dict(zip(timers, bench.in_turns(*timers.values()), strict=True))
    slowest = next(iter(times.values()))
    rows = [[name, f"{value:,.1f}", f"{slowest / value:,.0f}"] for name, value in times.items()]
    text = report.table(["MESU, 784-50-10, batch 1, 10 samples", "µs a step", "times faster"], rows)
    if bench.tiny:
        return text
    with tempfile.TemporaryDirectory() as folder:
        command, fresh = (
            [sys.executable, "-c", FIRST_CALL],
            os.environ | {"NUMBA_CACHE_DIR": folder},
        )
        cold, warm = (float(subprocess.check_output(command, env=fresh)) for _ in range(2))
    first = f"The first call takes {cold:.1f} s to compile, and {warm:.1f} s in later processes."
    return f"{text}\n\n{first}"


def limit(bench: Bench) -> str:
    """Set the MESU step beside what its arithmetic and its cache traffic alone would cost."""
    model = mnist_network("mesu", 0)
    square, weights = torch.randn(768, 768), np.ones(2 * (784 * 50 + 50 * 10), np.float32)
    step, product, traffic = bench.in_turns(
        bench.fit(model),
        bench.timer(lambda n: [square @ square for _ in range(n)], 10),
        bench.timer(lambda n: [np.negative(weights, out=weights) for _ in range(n)], 2000),
    )
    with torch.no_grad(), models.sampling():
        hidden = next(model.children())(torch.tensor(bench.x[:500]).expand(10, -1, -1))
    busy, first, second = float((hidden > 0).any(0).float().mean()), 784 * 50, 50 * 10
    # Operations a weight: 5 forward; 18 for the gradients, the rule, its caps and its bounds. In
    # the second layer each of the 10 draws has 4 forward and 8 backward.
    operations = first * (5 + 18 * busy) + second * (10 * 12 + 18)
    peak = 2 * 768**3 / product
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


def baselines(bench: Bench) -> str:
    rows = []
    for rule in ("sgd", "ewc", "ewc-stream", "si", "l2-init", "shrink-perturb"):
        # These weights nearly fill the second-level cache, so where they land in memory shows.
        rounds = [
            bench.in_turns(
                bench.loop(peers.baseline(rule), 500), bench.fit(mnist_network(rule, 0), rule=rule)
            )
            for _ in range(1 if bench.tiny else 5)
        ]
        plain, ours = np.median(rounds, axis=0)
        rows.append([rule, f"{plain:.0f}", f"{ours:.1f}", f"{plain / ours:.0f}"])
    header = ["784-50-10, batch 1", "plain PyTorch, µs", "fused, µs", "times faster"]
    return f"{report.table(header, rows)}\n\nEach time is the median over five new models."


def fly(bench: Bench) -> str:
    def model(cells: int, active: int) -> models.FlyModel:
        return models.FlyModel(
            784, 10, kenyon_cells=cells, synaptic_degree=40, coding_level=active / cells
        )

    cells = 3000 if bench.tiny else 30_000
    matrix, x = torch.randn(784, cells), torch.tensor(bench.x)

    def dense(batch: int) -> Timer:
        return bench.timer(
            lambda n: [(part @ matrix).topk(30) for part in x[:n].split(batch)],
            max(batch * 2, 20),
            batch,
        )

    *blocks, ours = bench.in_turns(dense(32), dense(256), bench.fit(model(cells, 30)))
    peer = min(blocks)
    alone, single = bench.in_turns(
        dense(1),
        bench.loop(bayesfly.Learner(model(cells, 30)).step, 300, tensors=False),
    )
    rows = [
        ["in blocks", f"{peer:,.0f}", f"{ours:.1f}", f"{peer / ours:.1f}"],
        ["one sample alone", f"{alone:,.0f}", f"{single:.0f}", f"{alone / single:.1f}"],
    ]
    header = [
        f"{cells:,} cells, 30 active",
        "dense projection and top-k, µs",
        "whole MESU step, µs",
    ]
    sizes = [cells // 10, cells // 3, cells, 10 * cells // 3, 10 * cells]
    times = bench.in_turns(
        *(bench.fit(model(size, 30), min(4000, 50_000_000 // size)) for size in sizes)
    )
    growth = [
        ["µs a step", *(f"{value:.1f}" for value in times)],
        [
            "ns a step and cell",
            *(f"{1e3 * t / size:.2f}" for t, size in zip(times, sizes, strict=True)),
        ],
    ]
    held = sum(tensor.nbytes for tensor in model(cells, 30).state_dict().values()) / 1e6
    return (
        f"{report.table([*header, 'times faster'], rows)}\n\n"
        f"{report.table(['cells', *(f'{size:,}' for size in sizes)], growth)}\n\n"
        f"The model of {cells:,} cells holds {held:.1f} MB."
    )


def engines(bench: Bench) -> str:
    rows = []
    for width in (50,) if bench.tiny else (50, 512, 2000):
        for batch in (1, 32, 256):
            count = batch * max(
                3, min(60_000 // (width * 4 + batch * width // 25), 4000 // batch, 150)
            )
            timers = {
                engine: bench.fit(mnist_network("mesu", 0, width), count, batch, engine=engine)
                for engine in ("fused", "autograd")
            }
            times = dict(zip(timers, bench.in_turns(*timers.values()), strict=True))
            stream = bench.x[:batch], bench.y[:batch]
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


def cnn(bench: Bench) -> str:
    logging.getLogger("bayesfly").setLevel(logging.ERROR)
    batch, plain = 4 if bench.tiny else 200, nn.Sequential(cifar_body(), nn.Linear(512, 10))
    x, y = torch.rand(batch, 3, 32, 32), torch.from_numpy(np.arange(batch) % 10)
    learner, adam = (
        bayesfly.Learner(models.bayesianize(plain), samples=1),
        torch.optim.Adam(plain.parameters()),
    )

    def adam_step() -> object:
        adam.zero_grad()
        nn.functional.cross_entropy(plain(x), y).backward()
        return adam.step()

    times = bench.in_turns(
        bench.timer(lambda n: [adam_step() for _ in range(n)], 2),
        bench.timer(lambda n: [learner.step(x, y) for _ in range(n)], 2),
    )
    peer, ours = np.array(times) / 1e3
    header = [
        f"the MESU paper's CNN, batch {batch}",
        "plain Adam, ms",
        "MESU, one sample, ms",
        "ratio",
    ]
    return report.table(header, [["one step", f"{peer:.0f}", f"{ours:.0f}", f"{ours / peer:.2f}"]])


PARTS = {part.__name__: part for part in (mesu, limit, baselines, fly, engines, cnn)}


def main(argv: list[str] | None = None) -> None:
    parser: argparse.ArgumentParser = sweep.parser(__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args(argv)
    torch.set_num_threads(args.threads)
    bench = Bench(args.tiny)
    for name in args.parts:
        text = f"{PARTS[name](bench)}\n\n{args.threads} thread(s), torch {torch.__version__}."
        report.finish(args, f"speed_{name}", text, "inference.speed")


if __name__ == "__main__":
    main()
