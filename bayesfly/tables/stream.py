"""All that an estimator has learned from its stream."""

import itertools
from collections.abc import Hashable
from typing import Any, Self

import numpy as np
from sklearn.utils import check_random_state

from bayesfly.common import checks
from bayesfly.common.lock import ModelLock
from bayesfly.common.state import State
from bayesfly.inference.checkpoint import architecture
from bayesfly.tables import labels
from bayesfly.tables.columns import fields
from bayesfly.tables.columns.reader import Columns, Input
from bayesfly.tables.columns.tables import Blocks
from bayesfly.tables.config import Config
from bayesfly.tables.learner import TableLearner
from bayesfly.tables.pipeline import Pipeline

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
        drifted: Whether the drift alarm sounded during the latest call that learned. None
            after a single row, which the alarm itself can tell.
        checked: Whether the estimator's parameters have been compared with those in effect.
    """

    def __init__(self, pipeline: Pipeline, parameters: Parameters) -> None:
        self.pipeline, self.parameters = pipeline, parameters
        self.numbers: dict[Hashable, int] = {}
        self.announced, self.hits = 1, 0.0
        self.flat = True
        self.drifted: bool | None = False
        self.checked = False
        self._warned: set[str] = set()

    @property
    def columns(self) -> Columns:
        return self.pipeline.encoder.columns

    def has_drifted(self) -> bool:
        if self.drifted is None:
            alarm = self.pipeline.alarm
            return bool(0 < alarm["latest"] == alarm["rows"])
        return self.drifted

    @classmethod
    def begin(
        cls, rows: Input, parameters: Parameters, regression: bool, outputs: int, lock: ModelLock
    ) -> tuple[Self, Blocks]:
        """A stream that has learned nothing, and its first rows."""
        columns = rows.first_columns(parameters["categorical"])
        blocks = rows.blocks(columns, seen=0, learning=True)
        first = next(blocks)
        if parameters["random_state"] is None:
            seed = checks.draw_seed(None)
        else:
            seed = int(check_random_state(parameters["random_state"]).randint(2**31))
        config = Config.of(parameters, regression, seed)
        pipeline = Pipeline(config, columns, config.build(first[0].numbers, outputs), lock)
        return cls(pipeline, parameters), itertools.chain([first], blocks)

    def change(self, parameters: Parameters) -> list[str]:
        """Take over the parameters that can still take effect. Returns the names of the others."""
        changed = [n for n, v in parameters.items() if repr(v) != repr(self.parameters.get(n, v))]
        pipeline = self.pipeline
        if pipeline.warm_up is None:
            return changed
        possible = {n: parameters[n] for n in changed if n not in _FIXED_AT_THE_START}
        if possible:
            old = pipeline.config
            config = Config.of(self.parameters | possible, old.regression, old.seed)
            self.checked = False  # so that a refusal is repeated until the parameter is mended
            trial: Any = config.build(pipeline.encoder.width, 1).model
            if trial.head._follows_drift:
                return changed
            pipeline.config, self.parameters = config, self.parameters | possible
        return [name for name in changed if name not in possible]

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

    def state_dict(self) -> State:
        pipeline, parameters = self.pipeline, dict(self.parameters)
        parameters["categorical"] = sorted(self.columns.coded) or None
        if not isinstance(parameters["random_state"], int | np.integer | None):
            parameters["random_state"] = pipeline.config.seed
        parameters["head"] = architecture.head_argument(parameters["head"], pipeline.model)
        return pipeline.state_dict() | {
            "parameters": parameters,
            "labels": [labels.to_json(label) for label in self.numbers],
            "counters": [pipeline.config.seed, pipeline.seen, self.announced, self.hits],
            "flat": self.flat,
            "drifted": self.has_drifted(),
        }

    @classmethod
    def from_state_dict(
        cls,
        state: State,
        parameters: Parameters,
        regression: bool,
        learner: TableLearner,
        lock: ModelLock,
    ) -> Self:
        seed, seen, announced, hits = state["counters"]
        config = Config.of(parameters, regression, seed)
        new = cls(Pipeline.from_state_dict(state, config, learner, lock), parameters)
        new.numbers = {labels.from_json(label): n for n, label in enumerate(state["labels"])}
        new.pipeline.encoder.rows, new.announced, new.hits = seen, announced, hits
        new.flat, new.drifted = state["flat"], state["drifted"]
        return new

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"checked": False}
