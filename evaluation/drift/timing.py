"""The time of one event, beside River's forest, and the memory over a million events.

``python -m evaluation.drift.timing`` wants an idle machine.
"""

import gc
import time
from typing import Any

import numpy as np
import psutil

import bayesfly
from evaluation.common import report, sweep
from evaluation.drift import peers, streams

STREAMS = ("weather", "electricity")
HEADS = ("adaptive", "mean-field", "dirichlet", "full")
_TURN = 1000  # rows that each learner takes before the other's turn
_SLOW_ROWS = 2000  # that the other heads are timed on

Events = list[tuple[dict[str, float], int]]


def _events(stream: str, tiny: bool) -> Events:
    x, y = streams.read(stream, tiny)
    return list(zip(x.to_dict("records"), y.tolist(), strict=True))


def _classifier(head: str, tiny: bool) -> Any:
    return bayesfly.FlyClassifier(head, kenyon_cells=200 if tiny else None, random_state=0)


def _each(model: Any, events: Events) -> list[float]:
    """Microseconds of CPU time for each event, predicted and then learned."""
    stamps = [time.thread_time()]
    for x, y in events:
        model.predict_one(x)
        model.learn_one(x, y)
        stamps.append(time.thread_time())
    return list(1e6 * np.diff(stamps))


def _together(model: Any, events: Events) -> float:
    """The same for all of them, without the cost of reading the clock between."""
    began = time.thread_time()
    for x, y in events:
        model.predict_one(x)
        model.learn_one(x, y)
    return 1e6 * (time.thread_time() - began)


def lead(stream: str, tiny: bool) -> dict[str, Any]:
    """Mean times of a row. The learners take turns, so that a slow spell falls on all."""
    (x, y), events = streams.read(stream, tiny), _events(stream, tiny)
    numbers = x.to_numpy()
    _together(_classifier("adaptive", tiny), events[:50])  # compiles the kernels
    by_dict = _classifier("adaptive", tiny)
    by_array = _classifier("adaptive", tiny).set_params(delay=0)  # row by row, as the dicts are
    forest, totals = (
        peers.river_forest(classes=True),
        dict.fromkeys(("forest", "dict", "array"), 0.0),
    )
    gc.collect()
    for start in range(0, len(y), _TURN):
        rows = slice(start, start + _TURN)
        totals["forest"] += _together(forest, events[rows])
        totals["dict"] += _together(by_dict, events[rows])
        began = time.thread_time()
        by_array.partial_fit(numbers[rows], y[rows])  # which predicts each row, and then learns it
        totals["array"] += 1e6 * (time.thread_time() - began)
    same = by_dict.online_accuracy_ == by_array.online_accuracy_
    return {name: total / len(y) for name, total in totals.items()} | {"same": same}


def pauses(head: str, tiny: bool) -> dict[str, Any]:
    events = _events(STREAMS[0], tiny)
    if head == peers.FOREST:
        model = peers.river_forest(classes=True)
    else:
        _each(_classifier(head, tiny), events[:50])
        model, events = _classifier(head, tiny), events[: None if head == HEADS[0] else _SLOW_ROWS]
    gc.collect()
    gc.freeze()  # so that a collection does not pause to walk through all that was imported
    times = _each(model, events)
    gc.unfreeze()
    return {"rows": len(times), "times": np.percentile(times, [50, 99, 100]).tolist()}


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
    timed = sweep.run(pauses, [{"head": h} | tiny for h in (peers.FOREST, *HEADS)], name, args)
    (used,) = sweep.run(memory, [tiny], name, args)
    if not all(run["same"] for run in leads):
        raise SystemExit("dicts and arrays gave different results")

    def beside(run: dict[str, Any], key: str) -> str:
        return f"{run[key]:.1f} ({run['forest'] / run[key]:.1f} times faster)"

    means = [
        [r["stream"], f"{r['forest']:.0f}", beside(r, "dict"), beside(r, "array")] for r in leads
    ]
    spread = [[r["head"], f"{r['rows']:,}", *(f"{t:,.0f}" for t in r["times"])] for r in timed]
    first, last = used["megabytes"][0], used["megabytes"][-1]
    parts = (
        report.table(
            ["mean µs a row", peers.FOREST, "adaptive, a dict", "adaptive, arrays"], means
        ),
        report.table(
            ["µs a dict, weather", "rows", "median", "99th percentile", "longest"], spread
        ),
        f"Each row is predicted and then learned. Times are CPU time on one thread. Over "
        f"{used['events']:,} events, each with a category never seen before, the process held "
        f"{first:,.0f} MB after the first tenth and {last:,.0f} MB at the end.",
    )
    report.finish(args, name, "\n\n".join(parts), "evaluation.drift.timing")


if __name__ == "__main__":
    main()
