"""The time of one event, beside River's forest, and the memory over a million events.

``python -m evaluation.drift.timing`` wants an idle machine.
"""

import gc
import time
from typing import Any

import numpy as np
import psutil
from sklearn.base import clone

import bayesfly
from evaluation.common import report, sweep
from evaluation.drift import peers, streams

STREAMS = ("weather", "electricity")
HEADS = ("adaptive", "mean-field", "dirichlet", "full")
_TURN = 1000  # rows that each learner takes before the other's turn
_ARRAYS = "the limit: adaptive on arrays, without Python"

Events = list[tuple[dict[str, float], int]]


def _events(stream: str, tiny: bool) -> Events:
    x, y = streams.read(stream, tiny)
    return list(zip(x.to_dict("records"), y.tolist(), strict=True))


def _classifier(head: str, tiny: bool) -> Any:
    return bayesfly.FlyClassifier(head, kenyon_cells=200 if tiny else None, random_state=0)


def _together(model: Any, events: Events) -> float:
    """Microseconds of CPU time for all events, each predicted and then learned."""
    began = time.thread_time()
    for x, y in events:
        model.predict_one(x)
        model.learn_one(x, y)
    return 1e6 * (time.thread_time() - began)


def _learners(events: Events, tiny: bool) -> dict[str, Any]:
    """New ones, with their kernels loaded."""
    for head in HEADS:
        _together(_classifier(head, tiny), events[:_TURN])
    gc.collect()
    heads = {head: _classifier(head, tiny) for head in HEADS}
    return {peers.FOREST: peers.river_forest(classes=True)} | heads


def lead(stream: str, tiny: bool) -> dict[str, Any]:
    """Mean times of a row. The learners take turns, so that a slow spell falls on all."""
    (x, y), events = streams.read(stream, tiny), _events(stream, tiny)
    numbers, learners = x.to_numpy(), _learners(events, tiny)
    by_array = _classifier("adaptive", tiny).set_params(delay=0)  # row by row, as the dicts are
    clone(by_array).partial_fit(numbers[:_TURN], y[:_TURN])
    totals = dict.fromkeys([*learners, _ARRAYS], 0.0)
    for start in range(0, len(y), _TURN):
        rows = slice(start, start + _TURN)
        for name, model in learners.items():
            totals[name] += _together(model, events[rows])
        began = time.thread_time()
        by_array.partial_fit(numbers[rows], y[rows])  # which predicts each row, and then learns it
        totals[_ARRAYS] += 1e6 * (time.thread_time() - began)
    same = learners["adaptive"].online_accuracy_ == by_array.online_accuracy_
    return {name: total / len(y) for name, total in totals.items()} | {"same": same}


def pauses(tiny: bool) -> dict[str, Any]:
    """The longest event after the first turn, in milliseconds."""
    found = dict.fromkeys((peers.FOREST, *HEADS), 0.0)
    for stream in STREAMS:
        events = _events(stream, tiny)
        for name, model in _learners(events, tiny).items():
            times = [_together(model, [event]) for event in events]
            found[name] = max(found[name], *(t / 1000 for t in times[0 if tiny else _TURN :]))
    return found


def memory(tiny: bool) -> dict[str, Any]:
    """Megabytes in use after each tenth of a stream in which every event has a new name."""
    rng, model = np.random.default_rng(0), bayesfly.FlyClassifier("adaptive", delay=50)
    size, found = 100 if tiny else 100_000, []
    for tenth in range(10):
        for start in range(0, size, 100):
            x = rng.standard_normal((100, 4))
            table = np.column_stack([x, tenth * size + start + np.arange(100)])
            model.set_params(categorical=[4]).partial_fit(table, x[:, 0] > 0)
        found.append(psutil.Process().memory_info().rss / 1e6)
    return {"events": 10 * size, "megabytes": found}


def main(argv: list[str] | None = None) -> None:
    args = sweep.sweep_parser(__doc__, seeds=1).parse_args(argv)
    tiny, name = {"tiny": args.tiny}, "drift_timing"
    leads = sweep.run(lead, [{"stream": stream} | tiny for stream in STREAMS], name, args)
    (longest,), (used,) = (sweep.run(job, [tiny], name, args) for job in (pauses, memory))
    if not all(run["same"] for run in leads):
        raise SystemExit("dicts and arrays gave different results")
    rows = [
        [
            method,
            *(f"{run[method]:.1f} ({run[method] / run[peers.FOREST]:.2f})" for run in leads),
            f"{longest[method]:.1f}" if method in longest else "",
        ]
        for method in (peers.FOREST, *HEADS, _ARRAYS)
    ]
    header = ["µs an event (times the forest's)", *STREAMS, "longest after 1,000 rows, ms"]
    first, last = used["megabytes"][0], used["megabytes"][-1]
    parts = (
        report.table(header, rows),
        f"Each dict is predicted and then learned. Times are CPU time on one thread, with the "
        f"warm-up. Over {used['events']:,} events, each with a category never seen before, the "
        f"process held {first:,.0f} MB after the first tenth and {last:,.0f} MB at the end.",
    )
    report.finish(args, name, "\n\n".join(parts), "evaluation.drift.timing")


if __name__ == "__main__":
    main()
