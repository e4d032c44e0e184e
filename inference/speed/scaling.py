"""The part of ``inference.speed`` that makes each size ten times larger. It needs Linux."""

import multiprocessing
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import bayesfly
from bayesfly import models
from evaluation.common import report
from inference.speed.timing import Stopwatch


class Sizes(NamedTuple):
    rows: int
    features: int
    classes: int
    cells: int  # or hidden units


# The full head starts at a tenth of its default cells, since it refuses ten times the default.
USUAL = {
    "network": Sizes(2000, 784, 10, 50),
    "mean-field": Sizes(2000, 784, 10, 30_000),
    "full": Sizes(2000, 784, 10, 700),
}
TINY = Sizes(20, 8, 2, 30)


def scaling(stopwatch: Stopwatch) -> str:
    """Each size is measured in a new process, so that no memory is left from another."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    rows = []
    with context.Pool(1, maxtasksperchild=1) as pool:
        for kind, usual in {"mean-field": TINY}.items() if stopwatch.tiny else USUAL.items():
            name = "network" if kind == "network" else f"{kind} head"
            first = pool.apply(measure, (kind, usual, torch.get_num_threads()))
            rows.append([f"{name}, {usual.cells:,} cells or units", *_cells(first, first)])
            for size in Sizes._fields[-1:] if stopwatch.tiny else Sizes._fields:
                larger = usual._replace(**{size: 10 * getattr(usual, size)})
                found = pool.apply(measure, (kind, larger, torch.get_num_threads()))
                rows.append([f"... ten times the {size}", *_cells(found, first)])
    usual = TINY if stopwatch.tiny else USUAL["network"]
    title = f"{usual.rows:,} rows, {usual.features} features, {usual.classes} classes"
    return report.table([title, "learning, ms", "predicting, ms", "peak memory, MB"], rows)


def measure(kind: str, sizes: Sizes, threads: int) -> tuple[float, float, float]:
    """Milliseconds to learn all rows and to predict them, and the MB that this adds to the data."""
    torch.set_num_threads(threads)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((sizes.rows, sizes.features), np.float32)
    y = rng.integers(sizes.classes, size=sizes.rows)
    small = _model(kind, sizes._replace(cells=min(sizes.cells, 500)))  # to load the kernels
    bayesfly.fit_stream(small, (x[:40], y[:40]), progress=False)
    bayesfly.predict(small, x[:40])

    forget_peak()
    before, model = peak_megabytes(), _model(kind, sizes)
    bayesfly.fit_stream(model, (x[:1], y[:1]), progress=False)
    began = time.perf_counter()
    bayesfly.fit_stream(model, (x, y), progress=False)
    learned = time.perf_counter()
    bayesfly.predict(model, x)
    ended = time.perf_counter()
    return 1e3 * (learned - began), 1e3 * (ended - learned), peak_megabytes() - before


def _model(kind: str, sizes: Sizes) -> nn.Module:
    if kind == "network":
        return models.BayesianMLP([sizes.features, sizes.cells, sizes.classes], seed=0)
    return models.FlyModel(
        sizes.features, sizes.classes, head=kind, kenyon_cells=sizes.cells, seed=0
    )


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def peak_megabytes() -> float:
    """The most resident memory since `forget_peak`."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def _cells(found: tuple[float, ...], usual: tuple[float, ...]) -> list[str]:
    return [
        f"{value:,.0f}" + ("" if found is usual else f" ({value / max(base, 1):.1f} times)")
        for value, base in zip(found, usual, strict=True)
    ]
