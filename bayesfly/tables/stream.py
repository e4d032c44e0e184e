"""All that an estimator has learned from its stream, and how a checkpoint holds it."""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils import check_random_state

from bayesfly.common import checks
from bayesfly.common.inputs import BadInputError
from bayesfly.common.turns import Turns
from bayesfly.inference.checkpoint import architecture, snapshot
from bayesfly.inference.training.learner import Learner
from bayesfly.models.heads.adaptive.head import AdaptiveHead
from bayesfly.tables import arranging, stored
from bayesfly.tables import labels as class_labels
from bayesfly.tables.columns import fields
from bayesfly.tables.columns.layout import Events, Layout, stack
from bayesfly.tables.columns.reader import Columns, Input
from bayesfly.tables.columns.tables import BLOCK, Blocks
from bayesfly.tables.learner import TableLearner
from bayesfly.tables.one_row import OneRow
from bayesfly.tables.pipeline import Config, Pipeline

MOST_WARM_UP = 2**20
WEIGHTS = (1e-12, 1e12)  # the range of a sample's weight, besides 0
LONG_HORIZON, _LONGEST_HORIZON = 1024, 4096  # rows that are judged as one batch of labels
_NOT_OF_THE_MODEL = ("N", "warm_up", "random_state", "categorical")
_FIXED_AT_THE_START = ("random_state", "categorical", "delay")

Parameters = dict[str, Any]


class Stream:
    """The pipeline and the labels. Callers hold the estimator's lock.

    Attributes:
        parameters: The estimator's, as far as they are in effect.
        numbers: Each label's number, in the order of first appearance.
        announced: How many classes have a column even if they were never seen.
        hits: Rows whose class was predicted before it was learned.
        flat: Whether a regression's targets came as a vector.
        drifted: Whether the drift alarm sounded during the latest call that learned.
        checked: Whether the estimator's parameters have been compared with those in effect.
    """

    def __init__(self, pipeline: Pipeline, parameters: Parameters) -> None:
        self.pipeline, self.parameters = pipeline, parameters
        self.numbers: dict[Hashable, int] = {}
        self.announced, self.hits = 1, 0.0
        self.flat, self.drifted = True, False
        self.checked = False
        self._one_row: OneRow | None = None
        self._warned: set[str] = set()

    @property
    def columns(self) -> Columns:
        return self.pipeline.encoder.columns

    @classmethod
    def begin(
        cls, rows: Input, parameters: Parameters, regression: bool, outputs: int, turns: Turns
    ) -> tuple[Self, Blocks]:
        """A stream that has learned nothing, and its first rows."""
        columns = rows.first_columns(parameters["categorical"])
        blocks = rows.blocks(columns, seen=0, learning=True)
        first = next(blocks)
        if parameters["random_state"] is None:
            seed = checks.draw_seed(None)
        else:
            seed = int(check_random_state(parameters["random_state"]).randint(2**31))
        config = _config(parameters, regression, seed)
        pipeline = Pipeline(config, columns, config.build(first[0].numbers, outputs), turns)
        return cls(pipeline, parameters), itertools.chain([first], blocks)

    def with_room(self, blocks: Blocks, outputs: int) -> Blocks:
        """The same rows, once it is sure that the head can grow to hold them."""
        if self.pipeline.fits(outputs):
            return blocks
        self.pipeline.check_room(outputs, listed := list(blocks))
        return iter(listed)

    def arranged(
        self, blocks: Blocks, y: np.ndarray, weights: np.ndarray
    ) -> tuple[Blocks, np.ndarray, np.ndarray]:
        """All of a stream's rows, without copies, and shuffled if they were sorted."""
        listed, pipeline = list(blocks), self.pipeline
        layout, events = listed[-1][0], stack([events for _, events in listed])
        chosen, stands_for = arranging.without_copies(events, y)
        if len(chosen) < len(y):
            merged = np.bincount(stands_for, weights)[chosen] * len(chosen) / len(y)
            if pipeline.model.head.layers():  # which takes no weights
                merged = (merged > 0).astype(float)
            weights = np.zeros(len(y))
            weights[chosen] = merged
        if not arranging.is_sorted(layout, events, y, by_class=pipeline.encoder.follows):
            return iter(listed), y, weights
        order = np.random.default_rng(pipeline.config.seed).permutation(len(y))
        parts = (order[start : start + BLOCK] for start in range(0, len(y), BLOCK))
        return ((layout, events.rows(part)) for part in parts), y[order], weights[order]

    def feed(
        self, rows: Input, blocks: Blocks, y: np.ndarray, weights: np.ndarray, horizon: int
    ) -> Iterator[bool]:
        """Learn some rows at each request, and say whether there are more.

        ``horizon`` is the number of rows whose labels are taken to have come together.
        """
        done, alarms, ahead, counted = 0, self.pipeline.alarms, None, np.flatnonzero(weights)
        if not self.pipeline.encoder.follows or self.parameters["delay"] not in (None, horizon):
            horizon = 1
        # A large call is judged in parts, so that one change within it does not decide the stack.
        horizon = min(horizon, max(horizon // 4, LONG_HORIZON), _LONGEST_HORIZON)
        while True:
            # A head that has seen little would be judged on what it no longer says.
            wanted = min(horizon, max(self.pipeline.seen // 5, 1))
            beyond = np.searchsorted(counted, done) + wanted
            size = (counted[beyond] if beyond < len(counted) else len(y)) - done
            layout, events = ahead or next(blocks)
            parts = [events]
            while (have := sum(len(part.numbers) for part in parts)) < size:
                layout, events = next(blocks)
                parts.append(events)
            events, ahead = stack(parts) if len(parts) > 1 else events, None
            if horizon > 1 and have > size:
                ahead, events = (layout, events.rows(slice(size, None))), events.rows(slice(size))
            here = slice(done, done + len(events.numbers))
            if (kept := weights[here] > 0).any():
                events = events if kept.all() else events.rows(kept)
                self._learn(layout, events, y[here][kept], weights[here][kept], wanted > 1)
            done, layout = here.stop, self.columns.layout
            self.drifted = self.pipeline.alarms > alarms
            yield done < len(y)
            if self.columns.layout is not layout:  # another thread has added columns meanwhile
                blocks = _after(rows.blocks(self.columns, self.pipeline.seen, True), done)
                ahead = None

    def change(self, parameters: Parameters) -> list[str]:
        """Take over the parameters that can still take effect. Returns the names of the others."""
        changed = [n for n, v in parameters.items() if repr(v) != repr(self.parameters.get(n, v))]
        pipeline = self.pipeline
        if pipeline.warm_up is None:
            return changed
        possible = {n: parameters[n] for n in changed if n not in _FIXED_AT_THE_START}
        if possible:
            old = pipeline.config
            config = _config(self.parameters | possible, old.regression, old.seed)
            self.checked = False  # so that a refusal is repeated until the parameter is mended
            trial: Any = config.build(pipeline.encoder.width, 1).model
            if trial.head.follows_drift:
                return changed
            pipeline.config, self.parameters = config, self.parameters | possible
        return [name for name in changed if name not in possible]

    def quickly(self, x: Any, learning: bool) -> OneRow | None:
        """The dict laid out for the adaptive head's kernels, if it and the head allow that."""
        one_row = self._one_row
        if one_row is None or not one_row.is_current():
            if not isinstance(self.pipeline.model.head, AdaptiveHead):
                return None
            self.catch_up()
            one_row = self._one_row = OneRow(self.pipeline)
        return one_row if one_row.read(x, learning) else None

    def catch_up(self) -> None:
        """Do what has been put off, before the learner is used or the model grows."""
        if self._one_row is not None:
            self._one_row.catch_up()
        self.pipeline.share_target_scale()

    def warn_of_ambiguous_text(self) -> None:
        layout = self.columns.layout
        new = {c.name for c in layout.columns if c.reading == fields.AMBIGUOUS} - self._warned
        if new:
            self._warned |= new
            checks.warn(
                f"Column {', '.join(map(repr, sorted(new)[:10]))} has text that is ambiguous: a "
                "date whose day and month could stand in either order, or a number with a comma "
                "or a unit. Such values count as categories. Parse them first, or name the column "
                "in categorical=."
            )

    def snapshot(
        self, extra: Any, kind: str, present: Parameters
    ) -> tuple[Any, dict[str, torch.Tensor]]:
        pipeline = self.pipeline
        self.catch_up()
        pipeline.learner.trainer.engines()  # the rule's state follows a model that has grown
        contents, tensors = snapshot.take(pipeline.learner.trainer.state, extra)
        self.change(present)
        parameters = self.parameters | {"categorical": sorted(self.columns.coded) or None}
        if not isinstance(parameters["random_state"], int | np.integer | None):
            parameters["random_state"] = pipeline.config.seed
        parameters["head"] = architecture.head_argument(parameters["head"], pipeline.learner.model)
        own = {
            "parameters": parameters,
            "class": kind,
            "input": self.columns.describe(),
            "labels": [class_labels.to_json(label) for label in self.numbers],
            "counters": [pipeline.config.seed, pipeline.seen, self.announced, self.hits],
            "flat": self.flat,
            "drifted": self.drifted,
        }
        for name, array in stored.arrays_of(pipeline).items():
            tensors[f"estimator/{name}"] = torch.from_numpy(np.ascontiguousarray(array))
        return contents | {"kind": "estimator", "estimator": snapshot.plain(own)}, tensors

    @classmethod
    def restore(
        cls,
        learner: Learner,
        own: dict[str, Any],
        tensors: dict[str, torch.Tensor],
        parameters: Parameters,
        regression: bool,
        turns: Turns,
    ) -> Self:
        mine = (name for name in tensors if name.startswith("estimator/"))
        arrays = {name.removeprefix("estimator/"): tensors[name].numpy() for name in mine}
        seed, seen, announced, hits = own["counters"]
        config, columns = _config(parameters, regression, seed), Columns.restore(own["input"])
        pipeline = Pipeline(config, columns, TableLearner.from_state(learner.trainer.state), turns)
        pipeline.encoder.rows = seen
        stored.restore(pipeline, arrays)
        new = cls(pipeline, parameters)
        new.numbers = {class_labels.from_json(label): n for n, label in enumerate(own["labels"])}
        new.announced, new.hits = announced, hits
        new.flat, new.drifted = own.get("flat", True), own.get("drifted", False)
        return new

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_one_row": None, "checked": False}

    def _learn(
        self, layout: Layout, events: Events, y: np.ndarray, weights: np.ndarray, together: bool
    ) -> None:
        """Grow the head just before each new class's first row, or batch of labels."""
        pipeline = self.pipeline
        self.catch_up()
        if y.ndim > 1:
            pipeline.learn(layout, events, y, weights, together)
            return
        named = max(self.announced, pipeline.model.n_classes)
        needed = np.maximum.accumulate(np.concatenate([[named], y + 1]))
        firsts = set() if together else set(np.flatnonzero(needed[1:] > needed[:-1]).tolist())
        for start, stop in itertools.pairwise(sorted({0, *firsts, len(y)})):
            if new := int(needed[stop]) - pipeline.model.n_classes:
                pipeline.model.add_classes(new)
            first_of_its_class, part = start in firsts or not pipeline.seen, slice(start, stop)
            hits = pipeline.learn(layout, events.rows(part), y[part], weights[part], together)
            if first_of_its_class and not np.isnan(hits[0]):
                hits[0] = 0  # a class that nobody had named cannot have been predicted
            self.hits += float(hits.sum())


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


def _config(parameters: Parameters, regression: bool, seed: int) -> Config:
    warm_up = checks.count("warm_up", parameters["warm_up"], maximum=MOST_WARM_UP)
    model = {name: value for name, value in parameters.items() if name not in _NOT_OF_THE_MODEL}
    return Config(model, regression, parameters["N"], warm_up, seed)


def _after(blocks: Blocks, done: int) -> Blocks:
    for layout, events in blocks:
        if done < len(events.numbers):
            yield layout, events.rows(slice(max(done, 0), None))
        done -= len(events.numbers)
