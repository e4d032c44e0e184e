"""One call of ``fit``: walk the stream and its tasks, and keep the books."""

import math
import time
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bayesfly.common import checks
from bayesfly.common.inputs import BadInputError, BadRowError, TaskKey
from bayesfly.data.scenario import Scenario
from bayesfly.inference.engines.choice import Engines
from bayesfly.inference.prepared import front
from bayesfly.inference.prepared.intake import Rows
from bayesfly.inference.training import streams
from bayesfly.inference.training.calibration import calibrate
from bayesfly.inference.training.held_out import HeldOut
from bayesfly.inference.training.progress import progress_bar
from bayesfly.inference.training.result import FitResult
from bayesfly.inference.training.trainer import BLOCK_ROWS, OVERFLOW, Trainer

_BLOCK_SECONDS = 0.1  # signals, and other threads, wait for a block
_TEST_ALL_UP_TO = 20
_TESTED_BY_DEFAULT = 5
_FOR_NOISE, _FOR_CLASSES = 1 / 4, 1 / 10  # of a short stream, held out until the last pass

_running: ContextVar[tuple["Run", ...]] = ContextVar("bayesfly_runs", default=())


@dataclass
class Options:
    """The arguments of ``Learner.fit``, checked."""

    start: int
    batch_size: int | None
    epochs: int
    batched: bool | None
    task: TaskKey
    progress: bool | None
    evaluate: int | str | None
    callback: Callable[[Any], object] | None
    every: int | None
    on_bad: str

    def __post_init__(self) -> None:
        self.start = checks.count("start", self.start, minimum=0)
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


class Run:
    """The progress of one call. It owns its position, and shows it in the learner's state."""

    def __init__(self, trainer: Trainer, options: Options, result: FitResult[Any]) -> None:
        self._trainer, self._options, self._result = trainer, options, result
        self._position = 0
        self._rows_by_engine: Counter[str] = Counter()
        self._task_hits = 0.0
        self._task_bar: Any = None
        self._sample_bar: Any = None
        self._repeated = False
        self._last_fault: BadInputError | None = None

    def fit(self, stream: Any) -> None:
        began, options, result = time.perf_counter(), self._options, self._result
        outer = _running.get()  # a callback may fit the same learner to other data
        token = _running.set((*outer, self))
        try:
            self._advance(0)
            if isinstance(stream := streams.as_scenario(stream), Scenario):
                self._task_bar = progress_bar(options.progress, len(stream), "task")
                self._fit_scenario(stream)
            else:
                total = (streams.length(stream) or 0) * self._epochs()
                self._sample_bar = progress_bar(options.progress, total or None, "sample")
                self._fit_part(stream, options.task)
                self._call_back_at_end()
        finally:
            _running.reset(token)
            for run in outer:
                run._advance(0)
            for bar in (self._task_bar, self._sample_bar):
                if bar is not None:
                    bar.close()
        if self._position < options.start:
            raise ValueError(
                f"start={options.start} lies past the stream's {self._position} samples"
            )
        if result.skipped and not result.steps:
            checks.warn(
                f"Nothing was learned, as every batch was bad. The last: {self._last_fault}"
            )
        if self._rows_by_engine:
            result.engine = self._rows_by_engine.most_common(1)[0][0]
        result.seconds = time.perf_counter() - began

    def _advance(self, rows: int) -> None:
        self._position += rows
        self._trainer.state.position = max(self._position, self._options.start)
        if self._sample_bar is not None:
            self._sample_bar.update(rows)

    def _epochs(self) -> int:
        """One pass is exact for a head that learns in closed form. More would count rows twice."""
        with self._trainer.lock:
            exact = self._trainer.engines().binding.prepared.structure.learns_itself
        return 1 if exact else self._options.epochs

    def _fit_part(self, stream: Any, task: TaskKey) -> None:
        options, state, before = self._options, self._trainer.state, self._position
        streams.check(stream, options.epochs)
        epochs, held = self._epochs(), None
        if epochs > 1 and (state.likelihood._estimates_errors or state.settings.rule_is_default):
            share = _FOR_NOISE if state.likelihood._estimates_errors else _FOR_CLASSES
            held = HeldOut(share, streams.length(stream), streams.is_arrays(stream))
        for epoch in range(epochs):
            self._repeated, last = epoch > 0, epoch == epochs - 1
            intact = held is not None and epoch and held.next_pass()
            due = self._position >= options.start and (last or state.likelihood._estimates_errors)
            if held is not None and intact and due:
                with self._trainer.lock:
                    prepared = self._trainer.engines().binding.prepared
                    calibrate(prepared, state.likelihood, held.parts, state.settings.seed)
            self._fit_pass(stream, task, None if last else held, epochs == 1)
        if self._position == before:
            raise BadInputError("the stream is empty. Was it an iterator that had been used up?")

    def _fit_pass(self, stream: Any, task: TaskKey, held: HeldOut | None, only: bool) -> None:
        options, state = self._options, self._trainer.state
        pair = partial(self._trainer.pair, task=task)
        shortcut = self._learn_in_lane if only and task is None and state.budget is None else None
        for chunk in streams.chunks(stream, pair, options.batch_size, options.batched, shortcut):
            if isinstance(chunk, streams.Fault):
                if self._position < options.start:
                    self._advance(1)
                else:
                    self._refuse(chunk.error, 1)
                continue
            for rows in [chunk.rows] if held is None else held.withheld(chunk, state.likelihood):
                if behind := max(0, options.start - self._position):
                    self._advance(min(behind, len(rows.y)))
                    rows = rows.part(behind)
                self._learn(rows, chunk.batch, rows.task)

    def _learn_in_lane(self, x: Any, y: Any) -> bool:
        trainer = self._trainer
        if self._position < self._options.start:
            return False
        with trainer.lock:
            lane = trainer.lane()
            if lane is None or not lane.learn(x, y):
                return False
            self._advance(1)
            self._book(lane.scores, 1, lane.engine_name)
            steps = trainer.record.steps
        self._call_back_if_due(steps)
        return True

    def _learn(self, rows: Rows, size: int, task: TaskKey) -> None:
        """Cut rows into blocks of whole steps. Results do not depend on where the cuts fall."""
        trainer = self._trainer
        while len(rows.y):
            batch, origin = min(size, len(rows.y)), self._position
            with trainer.lock:
                engines = trainer.engines()
                if engines.binding.prepared.intake is not rows.intake:  # the model has changed
                    rows = trainer.pair(rows.x, rows.y, True, None, task)._replace(
                        columns=rows.columns
                    )
                learn = self._learn_block if trainer.state.budget is None else self._learn_chosen
                before = trainer.record.steps
                done, fault = learn(engines, rows, batch, task)
                steps = trainer.record.steps
            if steps > before:
                self._call_back_if_due(steps)
            if fault:
                self._refuse(fault.located(origin), batch)
                done += 1
            if done * batch == len(rows.y):
                return
            rows = rows.part(done * batch)

    def _learn_block(
        self, engines: Engines, rows: Rows, batch: int, task: TaskKey
    ) -> tuple[int, BadRowError | None]:
        """The number of steps taken, and the fault in the next one if that ended the block."""
        trainer, prepared = self._trainer, engines.binding.prepared
        available, paced = len(rows.y) // batch, engines.block_steps.get(batch, 1)
        if (head := prepared.structure.head) is not None:
            paced = max(paced, head._least_block_rows // batch)
        if prepared.front is not None:
            # Its rounding depends on which rows pass together, so that must not depend on timing.
            together = front.steps_at_once(batch)
            behind = trainer.record.steps % together
            paced = together - behind if behind else max(1, paced // together) * together
        steps = min(available, paced, _steps_to_multiple(trainer.record.steps, self._options.every))
        began, before = time.perf_counter(), trainer.record.steps
        scores, fault = np.zeros((0, 2)), None
        try:
            while steps:
                try:
                    block = rows if steps * batch == len(rows.y) else rows.part(0, steps * batch)
                    clean = prepared.intake.clean(block, trainer.state.likelihood)
                    scores = trainer.learn(engines, clean, batch, task, repeated=self._repeated)
                    break
                except BadRowError as error:
                    fault, steps = error, error.row // batch
        finally:  # a user's module may raise after some steps of the block have been taken
            self._advance((trainer.record.steps - before) * batch)
        if done := len(scores):
            self._book(scores, batch, engines.for_batch(batch).name)
        if done < steps:
            fault = BadRowError(done * batch, OVERFLOW)
        if fault or steps == paced < available:
            growth = min(_BLOCK_SECONDS / max(time.perf_counter() - began, 1e-6), 4)
            wanted = done if fault else done * growth
            if not fault and wanted * batch >= 8:  # the encoder's cost rises in steps of 32 rows
                wanted = math.ceil(wanted * batch / 32) * 32 / batch
            engines.block_steps[batch] = max(1, int(min(wanted, BLOCK_ROWS / batch)))
        return done, fault

    def _learn_chosen(
        self, engines: Engines, rows: Rows, batch: int, task: TaskKey
    ) -> tuple[int, BadRowError | None]:
        """Pass batches up to the first in which the budget wants labels, and learn from those.

        Until then the model stays as it is, so the rows ahead can be judged together.
        """
        state, intake = self._trainer.state, engines.binding.prepared.intake
        assert state.budget is not None
        ahead = min(len(rows.y) // batch, math.ceil(min(1 / state.budget.share, 256) / batch))
        try:
            x = intake.clean_inputs(rows.x[: ahead * batch], rows.columns)
        except BadRowError as error:
            if error.row < batch:
                return 0, error
            x = intake.clean_inputs(rows.x[: error.row // batch * batch], rows.columns)
        doubts = self._trainer.doubts(x, task).reshape(-1, batch)
        for index, doubt in enumerate(doubts):
            spent = state.budget.copy()
            chosen = index * batch + np.flatnonzero(spent.choose(doubt, state.settings.seed))
            if len(chosen):
                try:
                    self._learn_rows(engines, rows._replace(x=x[chosen], y=rows.y[chosen]), task)
                except BadRowError as error:
                    return index, BadRowError(int(chosen[error.row]), error.fault)
            state.budget = spent
            self._trainer.leave_on_model()
            self._result.unlabelled += batch - len(chosen)
            self._advance(batch)
            if len(chosen):
                break
        return index + 1, None

    def _learn_rows(self, engines: Engines, rows: Rows, task: TaskKey) -> None:
        clean = engines.binding.prepared.intake.clean(rows, self._trainer.state.likelihood)
        scores = self._trainer.learn(engines, clean, len(rows.y), task, repeated=self._repeated)
        if not len(scores):
            raise BadRowError(0, OVERFLOW)
        self._book(scores, len(rows.y), engines.for_batch(len(rows.y)).name)

    def _book(self, scores: np.ndarray, batch: int, engine: str) -> None:
        rows = len(scores) * batch
        self._result.steps += len(scores)
        self._result.samples += rows
        self._result.history.add(scores, batch)
        self._rows_by_engine[engine] += rows
        self._task_hits += scores[0, 1] if len(scores) == 1 else scores[:, 1].sum()

    def _refuse(self, error: BadInputError, rows: int) -> None:
        """Raise the error, or count it and move past its batch."""
        if self._options.on_bad == "raise":
            raise error from error.__cause__
        self._last_fault = error
        self._result.skipped += 1
        self._advance(rows)

    def _call_back_if_due(self, steps: int) -> None:
        every, callback = self._options.every, self._options.callback
        if every and callback and steps % every == 0:
            callback(self._result.learner)

    def _call_back_at_end(self) -> None:
        if self._options.callback and not self._options.every:
            self._options.callback(self._result.learner)

    def _fit_scenario(self, scenario: Scenario) -> None:
        trainer, result, start = self._trainer, self._result, self._options.start
        for index, task in enumerate(scenario):
            samples, self._task_hits = result.samples, 0.0
            self._fit_part(task.train, self._head(scenario, index))
            learned = result.samples - samples
            result.task_names.append(task.name or f"task {index + 1}")
            result.task_ends.append(result.samples)
            result.online_accuracy.append(self._task_hits / learned if learned else math.nan)
            # A run that was stopped on a task's last sample still owes that boundary.
            owed = self._position == start and trainer.state.task_samples
            if self._position > start or owed:
                result.learner.end_task()
                self._test(scenario, index)
                self._call_back_at_end()
            if self._task_bar is not None:
                self._task_bar.update()

    def _head(self, scenario: Scenario, index: int) -> TaskKey:
        return streams.head_of(scenario, index, self._options.task, self._trainer.state.model)

    def _test(self, scenario: Scenario, after: int) -> None:
        count = self._options.evaluate
        if count is None and len(scenario) > _TEST_ALL_UP_TO:
            count = _TESTED_BY_DEFAULT
        first = 0 if count is None or isinstance(count, str) else max(0, after + 1 - count)
        for index in range(first, after + 1):
            if (test := scenario[index].test) is not None:
                score = self._trainer.test(test, self._head(scenario, index))
                self._result._tested[after, index] = score


def _steps_to_multiple(steps: int, period: int | None) -> int:
    return BLOCK_ROWS if period is None else period - steps % period
