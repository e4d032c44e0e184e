"""One call of ``fit``: walk the stream and its tasks, and gather the result."""

import math
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tqdm import TqdmWarning

from bayesfly.common import checks
from bayesfly.common.batch import BadInputError, BadRowError, Batch, TaskKey
from bayesfly.data.scenario import Scenario
from bayesfly.inference import streams
from bayesfly.inference.backends.base import Steps
from bayesfly.inference.backends.binding import Binding
from bayesfly.inference.prepared import frozen_encoder
from bayesfly.inference.training.held_out import HeldOut, calibrate
from bayesfly.inference.training.result import FitResult
from bayesfly.inference.training.trainer import BLOCK_ROWS, DRAWS, OVERFLOW, Trainer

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
            self._trainer._training.settle()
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
        self._trainer._state.position = max(self._position, self._options.start)
        if self._sample_bar is not None:
            self._sample_bar.update(rows)

    def _epochs(self) -> int:
        """One pass is exact for a head that learns in closed form. More would count rows twice."""
        with self._trainer._training.lock:
            exact = self._trainer._bind().model.structure.closed_form
        return 1 if exact else self._options.epochs

    def _fit_part(self, stream: Any, task: TaskKey) -> None:
        options, state, before = self._options, self._trainer._state, self._position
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
                with self._trainer._training.lock:
                    model = self._trainer._bind().model
                    calibrate(model, state.likelihood, held.parts, state.settings.seed)
            self._fit_pass(stream, task, None if last else held)
        if self._position == before:
            raise BadInputError("the stream is empty. Was it an iterator that had been used up?")

    def _fit_pass(self, stream: Any, task: TaskKey, held: HeldOut | None) -> None:
        options, pair = self._options, partial(self._trainer._pair, task=task)
        live = (
            held is None
            and not self._repeated
            and task is None
            and self._trainer._state.budget is None
        )
        take = self._learn_plain_row if live else None
        size = options.batch_size
        if size is None and streams.is_arrays(stream):
            size = self._trainer._state.rule._batch_size
        for found in streams.batches(stream, pair, size, options.batched, take):
            if isinstance(found, BadInputError):
                if self._position < options.start:
                    self._advance(1)
                else:
                    self._refuse(found, 1)
                continue
            for batch in [found[0]] if held is None else held.withheld(*found, self._clean):
                if (behind := options.start - self._position) > 0:
                    self._advance(min(behind, len(batch.y)))
                    batch = batch.rows(slice(behind, None))
                self._learn(batch, found[1])

    def _learn_plain_row(self, x: Any, y: Any) -> bool:
        """Whether it was learned. If not, it needs a closer look."""
        trainer = self._trainer
        with trainer._training.lock:
            binding = trainer._bind()
            batch = binding.model.validator.plain_row(x, y, trainer._state.likelihood)
            if batch is None or self._position < self._options.start:
                return False
            if not self._gather(trainer._learn_one(binding, batch)):
                return False
            self._advance(1)
            steps = trainer._training.steps
        self._call_back_if_due(steps)
        return True

    def _clean(self, batch: Batch) -> Batch:
        with self._trainer._training.lock:
            return self._trainer._bind().model.validator.clean(
                batch, self._trainer._state.likelihood
            )

    def _learn(self, batch: Batch, size: int) -> None:
        """Cut rows into blocks of whole steps. Results do not depend on where the cuts fall."""
        trainer, training = self._trainer, self._trainer._training
        while rows := len(batch.y):
            size, origin = min(size, rows), self._position
            with training.lock:
                learn = self._learn_block if trainer._state.budget is None else self._learn_chosen
                before = training.steps
                done, fault = learn(trainer._bind(), batch, size)
                steps = training.steps
            if steps > before:
                self._call_back_if_due(steps)
            if fault:
                self._refuse(fault.located(origin), size)
                done += 1
            if done * size == rows:
                return
            batch = batch.rows(slice(done * size, None))

    def _learn_block(
        self, binding: Binding, batch: Batch, size: int
    ) -> tuple[int, BadRowError | None]:
        """The number of steps taken, and the fault in the next one if that ended the block."""
        trainer, training = self._trainer, self._trainer._training
        available = len(batch.y) // size
        paced = 1 if available == 1 else self._paced(binding, size)
        count, done, fault = min(available, paced), 0, None
        if every := self._options.every:
            count = min(count, every - training.steps % every)
        began, before = time.perf_counter(), training.steps
        try:
            while count:
                try:
                    block = batch.rows(slice(count * size))
                    done = self._learn_rows(binding, block, size, alone=len(batch.y) == 1)
                    break
                except BadRowError as error:
                    fault, count = error, error.row // size
        finally:  # a user's module may raise after some steps of the block have been taken
            self._advance((training.steps - before) * size)
        if done < count:
            fault = BadRowError(done * size, OVERFLOW)
        if fault or count == paced < available:
            growth = min(_BLOCK_SECONDS / max(time.perf_counter() - began, 1e-6), 4)
            wanted = done if fault else done * growth
            if not fault and wanted * size >= 8:  # the encoder's cost rises in steps of 32 rows
                wanted = math.ceil(wanted * size / 32) * 32 / size
            trainer._block_steps[size] = max(1, int(min(wanted, BLOCK_ROWS / size)))
        return done, fault

    def _paced(self, binding: Binding, size: int) -> int:
        """The steps of the next block, which is to take about a tenth of a second."""
        paced, model = self._trainer._block_steps.get(size, 1), binding.model
        if model.structure.head is not None:
            paced = max(paced, model.structure.head._least_block_rows // size)
        if model.encoder is not None:
            # Its rounding depends on which rows pass together, so that must not depend on timing.
            together = frozen_encoder.steps_at_once(size)
            behind = model.training.steps % together
            paced = together - behind if behind else max(1, paced // together) * together
        return min(paced, BLOCK_ROWS)

    def _learn_chosen(
        self, binding: Binding, batch: Batch, size: int
    ) -> tuple[int, BadRowError | None]:
        """Pass steps up to the first in which the budget wants labels, and learn from those.

        Until then the model stays as it is, so the rows ahead can be judged together.
        """
        state, validator = self._trainer._state, binding.model.validator
        assert state.budget is not None
        ahead = min(len(batch.y) // size, math.ceil(min(1 / state.budget.share, 256) / size))
        try:
            x = validator.clean_inputs(batch.x[: ahead * size], batch.columns)
        except BadRowError as error:
            if error.row < size:
                return 0, error
            x = validator.clean_inputs(batch.x[: error.row // size * size], batch.columns)
        for index, values in enumerate(
            self._trainer._label_values(x, batch.task).reshape(-1, size)
        ):
            spent = state.budget.copy()
            chosen = index * size + np.flatnonzero(spent.choose(values, state.settings.seed))
            try:
                if len(chosen) and not self._learn_rows(binding, batch.rows(chosen), len(chosen)):
                    raise BadRowError(0, OVERFLOW)
            except BadRowError as error:
                return index, BadRowError(int(chosen[error.row]), error.fault)
            state.budget = spent
            self._trainer._leave_on_model()
            self._result.unlabelled += size - len(chosen)
            self._advance(size)
            if len(chosen):
                break
        return index + 1, None

    def _learn_rows(self, binding: Binding, batch: Batch, size: int, alone: bool = False) -> int:
        """Returns the number of steps taken. ``alone`` says that no other row is at hand."""
        trainer = self._trainer
        batch = binding.model.validator.clean(batch, trainer._state.likelihood)
        if alone and not self._repeated and type(batch.x) is np.ndarray:
            return self._gather(trainer._learn_one(binding, batch))
        return self._gather(trainer._learn(binding, batch, size, repeated=self._repeated))

    def _gather(self, steps: Steps) -> int:
        """Add the steps that were taken to the result, and return their number."""
        result, size = self._result, steps.size
        if done := steps.done:
            result.steps, result.samples = result.steps + done, result.samples + done * size
            result.history.add(scores := steps.scores[:done], size)
            self._rows_by_engine[self._trainer._chosen[size].name] += done * size
            self._task_hits += scores.item(0, 1) if done == 1 else scores[:, 1].sum()
        return done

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
            owed = self._position == start and trainer._state.task_samples
            if self._position > start or owed:
                result.learner.end_task()
                self._test(scenario, index)
                self._call_back_at_end()
            if self._task_bar is not None:
                self._task_bar.update()

    def _head(self, scenario: Scenario, index: int) -> TaskKey:
        return streams.head_of(scenario, index, self._options.task, self._trainer._module)

    def _test(self, scenario: Scenario, after: int) -> None:
        count = self._options.evaluate
        if count is None and len(scenario) > _TEST_ALL_UP_TO:
            count = _TESTED_BY_DEFAULT
        first = 0 if count is None or isinstance(count, str) else max(0, after + 1 - count)
        for index in range(first, after + 1):
            if (test := scenario[index].test) is not None:
                self._result._tested[after, index] = self._score(test, self._head(scenario, index))

    def _score(self, data: Any, task: TaskKey) -> float:
        """The likelihood's score on a test set: accuracy, or R^2 in regression."""
        trainer, settings = self._trainer, self._trainer._state.settings
        try:
            batches, draws = trainer._clean_batches(data, task), settings.samples or DRAWS
            tested = [(trainer._predict(batch, draws, settings.seed), batch.y) for batch in batches]
        except BadInputError as error:
            raise BadInputError(f"in a task's test set: {error}") from None
        return trainer._state.likelihood._test_score(tested)


def progress_bar(wanted: bool | None, total: int | None, unit: str) -> Any:
    """A tqdm bar, or None. By default one appears after a second, if someone is watching."""
    if wanted is False:
        return None
    with warnings.catch_warnings():  # that a notebook without widgets gets a bar of text
        warnings.simplefilter("ignore", TqdmWarning)
        from tqdm.auto import tqdm
    # A notebook's stream is no terminal, and so would turn that bar off.
    disable = False if wanted or "ipykernel" in sys.modules else None
    options: dict[str, Any] = {
        "delay": 0 if wanted else 1,
        "leave": bool(wanted),
        "unit_scale": unit == "sample",
    }
    bar = tqdm(total=total, unit=unit, dynamic_ncols=True, disable=disable, **options)
    return None if bar.disable else bar
