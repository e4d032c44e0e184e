"""The parts of ``inference.speed`` that time everyday calls, at the default settings."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import bayesfly
from bayesfly import models
from evaluation.common import report
from inference.speed import peers
from inference.speed.timing import Stopwatch, Timer

_CACHE_LINE = 64
_OPERATIONS_A_WEIGHT = 23  # in a MESU step: 5 forward, and 18 for the gradients and the rule


class Call(NamedTuple):
    """One call, its counterpart in plain PyTorch, and the least work that a row needs."""

    name: str
    ours: Timer
    against: str
    peer: Timer
    operations: int
    bytes_read: int


def calls(stopwatch: Stopwatch) -> str:
    """Set each call beside plain PyTorch, and beside its arithmetic or its reading alone."""
    rows = []
    for make in (_fly_stream, _sparser_fly_stream, _fly_step, _full_stream, _prediction):
        call = make(stopwatch)
        ours, peer, operation, reading = stopwatch.interleaved(
            call.ours, call.peer, stopwatch.operation(), stopwatch.reading(call.bytes_read)
        )
        limit, kind = max((call.operations * operation, "arithmetic"), (reading, "memory"))
        times = f"{ours:,.1f}", call.against, f"{peer:,.0f}", f"{peer / ours:.1f}"
        rows.append([call.name, *times, f"{limit:,.1f} ({kind})", f"{ours / limit:.1f}"])
    header = ["call", "µs a row", "plain PyTorch", "its µs", "times faster"]
    return report.table([*header, "limit, µs", "times the limit"], rows)


def threads(stopwatch: Stopwatch) -> str:
    """Time the work that divides, on one thread and on two."""
    fly, wide = _fly(stopwatch), models.BayesianMLP([784, 100 if stopwatch.tiny else 2000, 10])
    # A head of one output costs next to nothing, which leaves the encoding.
    encoding = _fly(stopwatch, classes=1, head="dirichlet", coding_level=0.01)
    timers = {
        "fly encoding": _predicting(stopwatch, encoding, 2048, samples=1),
        "fly prediction": _predicting(stopwatch, fly, 2048),
        "fly learning": stopwatch.fit(fly, 2000),
        "the full head's learning": stopwatch.fit(_fly(stopwatch, head="full"), 2000),
        "784-2000-10, prediction": _predicting(stopwatch, wide, 512),
        "784-2000-10, learning at batch 1": stopwatch.fit(wide, 200, engine="fused"),
        "784-2000-10, learning at batch 32": stopwatch.fit(wide, 320, 32, engine="fused"),
    }
    rows = []
    for name, timer in timers.items():
        one, two = stopwatch.interleaved(_on_threads(timer, 1), _on_threads(timer, 2))
        rows.append([name, f"{one:,.1f}", f"{two:,.1f}", f"{one / two:.2f}"])
    return report.table(["", "one thread, µs a row", "two threads", "times faster"], rows)


def _on_threads(timer: Timer, count: int) -> Timer:
    def once() -> float:
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        try:
            return timer()
        finally:
            torch.set_num_threads(before)

    return once


def _fly(stopwatch: Stopwatch, classes: int = 10, **options: Any) -> models.FlyModel:
    cells = 500 if stopwatch.tiny else None
    return models.FlyModel(784, classes, kenyon_cells=cells, seed=0, **options)


def _predicting(stopwatch: Stopwatch, model: torch.nn.Module, rows: int, **options: Any) -> Timer:
    return stopwatch.timer(lambda n: bayesfly.predict(model, stopwatch.x[:n], **options), rows)


def _in_batches(
    stopwatch: Stopwatch, work: Callable[[Tensor], object], rows: int, batch: int
) -> Timer:
    x = torch.tensor(stopwatch.x)
    return stopwatch.timer(lambda n: [work(part) for part in x[:n].split(batch)], rows, batch)


def _fly_call(
    stopwatch: Stopwatch, name: str, model: models.FlyModel, ours: Timer, batch: int
) -> Call:
    """A synapse takes an addition, and each active weight's mean and sigma a cache line each."""
    cells, active = model.expansion.kenyon_cells, model.expansion.active_cells
    synapses, weights = cells * model.expansion.synaptic_degree, active * model.n_classes
    peer = _in_batches(stopwatch, peers.winners(784, cells, active), max(2 * batch, 20), batch)
    against = "projection and top-k alone" + (f", {batch} rows at once" if batch > 1 else "")
    wiring = 2 * synapses // batch
    operations = synapses + _OPERATIONS_A_WEIGHT * weights
    return Call(name, ours, against, peer, operations, wiring + 2 * _CACHE_LINE * weights)


def _fly_stream(stopwatch: Stopwatch) -> Call:
    model = _fly(stopwatch)
    return _fly_call(
        stopwatch, "`FlyModel(784, 10)`, `fit_stream`", model, stopwatch.fit(model), 100
    )


def _sparser_fly_stream(stopwatch: Stopwatch) -> Call:
    model = _fly(stopwatch, coding_level=0.01 if stopwatch.tiny else 0.001)
    name = f"the same with {model.expansion.active_cells} active cells"
    return _fly_call(stopwatch, name, model, stopwatch.fit(model), 100)


def _fly_step(stopwatch: Stopwatch) -> Call:
    model = _fly(stopwatch)
    ours = stopwatch.loop(bayesfly.Learner(model).step, 300, tensors=False)
    return _fly_call(stopwatch, "`FlyModel(784, 10)`, `Learner.step` on one row", model, ours, 1)


def _full_stream(stopwatch: Stopwatch) -> Call:
    """Each pair of active cells takes a multiplication and an addition."""
    model, batch = _fly(stopwatch, head="full"), 500
    cells, active = model.expansion.kenyon_cells, model.expansion.active_cells
    step, y = peers.ridge_sums(784, cells, active, 10), torch.tensor(np.arange(batch) % 10)
    peer = _in_batches(stopwatch, lambda x: step(x, y), batch, batch)
    against = f"projection, top-k and `addmm`, {batch} rows at once"
    operations = cells * model.expansion.synaptic_degree + active**2
    triangle = 4 * cells**2 // 2
    ours = stopwatch.fit(model, 2000)
    return Call("the full head, `fit_stream`", ours, against, peer, operations, triangle // batch)


def _prediction(stopwatch: Stopwatch) -> Call:
    """A weight takes two multiplications and additions, and in the second layer for each draw."""
    ours = _predicting(stopwatch, models.BayesianMLP([784, 50, 10]), 4000)
    peer = _in_batches(stopwatch, peers.prediction(), 4000, 250)
    against = "local reparameterisation, 250 rows at once"
    operations = 4 * (784 * 50 + 32 * 50 * 10)
    return Call("`predict`, 784-50-10, 32 draws", ours, against, peer, operations, 4 * 784)
