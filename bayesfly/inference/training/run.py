"""One call of ``fit``: walk the stream and its tasks, and keep the books."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesfly.common import checks
from bayesfly.common.inputs import BadInputError
from bayesfly.data.scenario import Scenario
from bayesfly.inference.training import streams
from bayesfly.inference.training.progress import progress_bar
from bayesfly.inference.training.result import FitResult
from bayesfly.models.multihead import MultiHead
from bayesfly.models.record import record_of

if TYPE_CHECKING:
    from bayesfly.inference.training.learner import Learner

_TEST_ALL_UP_TO = 20
_TESTED_BY_DEFAULT = 5


@dataclass
class Run:
    """The options of ``Learner.fit``, and its progress."""

    learner: "Learner"
    start: int
    batch_size: int | None
    epochs: int
    batched: bool | None
    task: int | str | None
    progress: bool | None
    evaluate: int | str | None
    callback: Callable[["Learner"], object] | None
    every: int | None
    on_bad: str

    def __post_init__(self) -> None:
        checks.count("start", self.start, minimum=0)
        checks.count("epochs", self.epochs)
        checks.one_of("on_bad", self.on_bad, ("raise", "skip"))
        for name in ("batch_size", "every"):
            if getattr(self, name) is not None:
                setattr(self, name, checks.count(name, getattr(self, name)))
        if self.evaluate is False:
            self.evaluate = 0
        if self.evaluate not in (None, "all"):
            checks.count("evaluate, unless it is 'all',", self.evaluate, minimum=0)
        if not callable(self.callback) and (self.callback is not None or self.every):
            raise TypeError("callback must be a function of the learner, and every= needs one")
        self.result = FitResult(self.learner)
        self._regression = record_of(self.learner.model).likelihood == "gaussian"
        self._engines: Counter[str] = Counter()
        self._hits = 0.0
        self._bar: Any = None
        self._counts_samples = True

    def fit(self, stream: Any) -> FitResult:
        began, learner = time.perf_counter(), self.learner
        scenario = isinstance(stream, Scenario)
        total = len(stream) if scenario else (streams.length(stream) or 0) * self.epochs or None
        self._bar = progress_bar(self.progress, total, "task" if scenario else "sample")
        self._counts_samples = not scenario
        learner.position = 0
        try:
            if scenario:
                self._fit_scenario(stream)
            else:
                self._fit_part(stream, self.task)
                if self.callback and not self.every:
                    self.callback(learner)
        finally:
            if self._bar is not None:
                self._bar.close()
            reached, learner.position = learner.position, max(learner.position, self.start)
        if reached < self.start:
            raise ValueError(f"start={self.start} lies past the stream's {reached} samples")
        if self.result.skipped and not self.result.steps:
            checks.warn(f"Nothing was learned, as every batch was bad. The last: {self._fault}")
        if self._engines:
            self.result.engine = self._engines.most_common(1)[0][0]
        self.result.seconds = time.perf_counter() - began
        return self.result

    def steps_to_callback(self) -> float:
        return self.every - self.learner.steps % self.every if self.every else math.inf

    def learned(self, scores: np.ndarray, batch: int, engine: str) -> None:
        """Book a block. This runs with Ctrl-C held back."""
        rows = len(scores) * batch
        if self._regression:
            scores[:, 1] = np.nan
        self.result.steps += len(scores)
        self.result.samples += rows
        self.result.history.add(scores, batch)
        self._engines[engine] += rows
        if not self._counts_samples:
            self._hits += scores[:, 1].sum()
        elif self._bar is not None:
            self._bar.update(rows)

    def after_block(self) -> None:
        if self.every and self.callback and self.learner.steps % self.every == 0:
            self.callback(self.learner)

    def refuse(self, error: BadInputError, rows: int) -> None:
        """Raise the error, or count it and move past its batch."""
        if self.on_bad == "raise":
            raise error from error.__cause__
        self._fault = error
        self.result.skipped += 1
        self.learner.position += rows

    def _fit_part(self, stream: Any, task: int | str | None) -> None:
        streams.check(stream, self.epochs)
        learner, before = self.learner, self.learner.position

        def shape(x: Any, y: Any, batched: bool | None) -> Any:
            return learner._current().intake.pair(x, y, batched, task)

        for _ in range(self.epochs):
            for chunk in streams.chunks(stream, shape, self.batch_size, self.batched):
                behind = self.start - learner.position
                if isinstance(chunk, streams.Fault):
                    if behind > 0:
                        learner.position += chunk.rows
                    else:
                        self.refuse(*chunk)
                    continue
                x, y, batch = chunk
                if behind > 0:
                    learner.position += min(behind, len(y))
                    x, y = x[behind:], y[behind:]
                learner._learn(x, y, batch, task, self)
        if learner.position == before:
            raise BadInputError("the stream is empty. Was it an iterator that had been used up?")

    def _fit_scenario(self, scenario: Scenario) -> None:
        learner, result = self.learner, self.result
        for index, task in enumerate(scenario):
            samples, self._hits = result.samples, 0.0
            self._fit_part(task.train, self._head(scenario, index))
            learned = result.samples - samples
            result.task_names.append(task.name or f"task {index + 1}")
            result.online_accuracy.append(self._hits / learned if learned else math.nan)
            # A run that was stopped on a task's last sample still owes that boundary.
            owed = learner.position == self.start and learner._in_task
            if learner.position > self.start or owed:
                learner.end_task()
                self._test(scenario, index)
                if self.callback and not self.every:
                    self.callback(learner)
            if self._bar is not None:
                self._bar.update()

    def _head(self, scenario: Scenario, index: int) -> int | str | None:
        if self.task is not None or not isinstance(self.learner.model, MultiHead):
            return self.task
        head = scenario[index].head
        return index if head is None else head

    def _test(self, scenario: Scenario, after: int) -> None:
        count = self.evaluate
        if count is None and len(scenario) > _TEST_ALL_UP_TO:
            count = _TESTED_BY_DEFAULT
        first = 0 if count is None or isinstance(count, str) else max(0, after + 1 - count)
        for index in range(first, after + 1):
            if (test := scenario[index].test) is not None:
                score = self.learner._test(test, self._head(scenario, index))
                self.result._tested[after, index] = score
