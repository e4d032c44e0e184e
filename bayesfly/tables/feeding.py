"""How the rows of one call reach the pipeline: their weights, their order and their horizon."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from bayesfly.common import checks
from bayesfly.common.batch import BadInputError
from bayesfly.tables import arranging
from bayesfly.tables.columns.layout import Layout, ParsedRows, stack
from bayesfly.tables.columns.reader import Input
from bayesfly.tables.columns.tables import BLOCK, Blocks
from bayesfly.tables.stream import Stream

WEIGHTS = (1e-12, 1e12)  # the range of a sample's weight, besides 0
LONG_HORIZON, _LONGEST_HORIZON = 1024, 4096  # rows that are judged as one batch of labels


def clean_weights(sample_weight: Any, rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(rows)
    weights = checks.as_array(sample_weight).astype(np.float64)
    if weights.shape not in ((), (rows,)):
        raise ValueError(f"sample_weight has the shape {weights.shape}, and X has {rows} rows")
    weights = np.full(rows, weights)
    for row in np.flatnonzero(~((weights >= 0) & (weights <= WEIGHTS[1])))[:1]:
        raise BadInputError(
            f"sample {row + 1} (index {row}) has the sample_weight {weights[row]}, "
            f"which is not a number from 0 to {WEIGHTS[1]:g}"
        )
    return np.where(weights < WEIGHTS[0], 0, weights)


def with_room(stream: Stream, blocks: Blocks, outputs: int) -> Blocks:
    """The same rows, once it is sure that the head can grow to hold them."""
    if stream.pipeline.fits(outputs):
        return blocks
    stream.pipeline.check_room(outputs, listed := list(blocks))
    return iter(listed)


def arranged(
    stream: Stream, blocks: Blocks, y: np.ndarray, weights: np.ndarray
) -> tuple[Blocks, np.ndarray, np.ndarray]:
    """All of a stream's rows, without copies, and shuffled if they were sorted."""
    listed, pipeline = list(blocks), stream.pipeline
    layout, events = listed[-1][0], stack([events for _, events in listed])
    chosen, stands_for = arranging.without_copies(events, y)
    if len(chosen) < len(y):
        merged = np.bincount(stands_for, weights)[chosen] / np.median(
            np.bincount(stands_for)[chosen]
        )
        if not pipeline.head._closed_form:  # which takes no weights
            merged = (merged > 0).astype(float)
        weights = np.zeros(len(y))
        weights[chosen] = merged
    if not arranging.is_sorted(layout, events, y, by_class=pipeline.encoder.follows):
        return iter(listed), y, weights
    order = np.random.default_rng(pipeline.config.seed).permutation(len(y))
    parts = (order[start : start + BLOCK] for start in range(0, len(y), BLOCK))
    return ((layout, events.rows(part)) for part in parts), y[order], weights[order]


def feed(
    stream: Stream, rows: Input, blocks: Blocks, y: np.ndarray, weights: np.ndarray, horizon: int
) -> Iterator[bool]:
    """Learn some rows at each request, and say whether there are more.

    ``horizon`` is the number of rows whose labels are taken to have come together.
    """
    done, alarms, ahead, counted = 0, stream.pipeline.alarm["count"], None, np.flatnonzero(weights)
    if not stream.pipeline.encoder.follows or stream.parameters["delay"] not in (None, horizon):
        horizon = 1
    # A large call is judged in parts, so that one change within it does not decide the stack.
    horizon = min(horizon, max(horizon // 4, LONG_HORIZON), _LONGEST_HORIZON)
    while True:
        beyond = np.searchsorted(counted, done) + horizon
        # A short rest joins this part, since alone it would pass for labels that came at once.
        size = (counted[beyond] if beyond + horizon // 4 < len(counted) else len(y)) - done
        layout, events = ahead or next(blocks)
        parts = [events]
        while (have := sum(len(part.numbers) for part in parts)) < size:
            layout, events = next(blocks)
            parts.append(events)
        events, ahead = stack(parts), None
        if horizon > 1 and have > size:
            ahead, events = (layout, events.rows(slice(size, None))), events.rows(slice(size))
        here = slice(done, done + len(events.numbers))
        if (kept := weights[here] > 0).any():
            events = events if kept.all() else events.rows(kept)
            _learn(stream, layout, events, y[here][kept], weights[here][kept], horizon > 1)
        done, layout = here.stop, stream.columns.layout
        stream.drifted = bool(stream.pipeline.alarm["count"] > alarms)
        yield done < len(y)
        if stream.columns.layout is not layout:  # another thread has added columns meanwhile
            blocks = _after(rows.blocks(stream.columns, stream.pipeline.seen, True), done)
            ahead = None


def _learn(
    stream: Stream,
    layout: Layout,
    events: ParsedRows,
    y: np.ndarray,
    weights: np.ndarray,
    together: bool,
) -> None:
    """Grow the head just before each new class's first row, or batch of labels."""
    pipeline = stream.pipeline
    if y.ndim > 1:
        pipeline.learn(layout, events, y, weights, together)
        return
    named = max(stream.announced, pipeline.model.n_classes)
    needed = np.maximum.accumulate(np.concatenate([[named], y + 1]))
    firsts = set() if together else set(np.flatnonzero(needed[1:] > needed[:-1]).tolist())
    for start, stop in itertools.pairwise(sorted({0, *firsts, len(y)})):
        if new := int(needed[stop]) - pipeline.model.n_classes:
            pipeline.model.add_classes(new)
        first_of_its_class, part = start in firsts or not pipeline.seen, slice(start, stop)
        hits = pipeline.learn(layout, events.rows(part), y[part], weights[part], together)
        if first_of_its_class and not np.isnan(hits[0]):
            hits[0] = 0  # a class that nobody had named cannot have been predicted
        stream.hits += float(hits.sum())


def _after(blocks: Blocks, done: int) -> Blocks:
    for layout, events in blocks:
        if done < len(events.numbers):
            yield layout, events.rows(slice(max(done, 0), None))
        done -= len(events.numbers)
