"""Advance a learner's state: the one place where rows reach an engine."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import numpy as np

from bayesfly.common.batch import Batch, Categories
from bayesfly.common.inputs import BadInputError, BadRowError, TaskKey
from bayesfly.common.lock import ModelLock
from bayesfly.inference.engines import fisher
from bayesfly.inference.engines.base import Block, Engine
from bayesfly.inference.engines.binding import Binding
from bayesfly.inference.engines.choice import Engines
from bayesfly.inference.prepared.familiarity import StepScorer
from bayesfly.inference.prepared.intake import Rows
from bayesfly.inference.prepared.model import prepare
from bayesfly.inference.replay.rehearsal import Rehearsal
from bayesfly.inference.training import streams
from bayesfly.inference.training.glimpse import Glimpse
from bayesfly.inference.training.lane import Lane
from bayesfly.inference.training.scale import ScaleWatch
from bayesfly.inference.training.short_window import anchor_prior
from bayesfly.inference.training.state import LearnerState
from bayesfly.likelihoods.outputs import Outputs
from bayesfly.likelihoods.prediction import DeferredPrediction, Prediction
from bayesfly.models.training_state import training_state

BLOCK_ROWS = 4096
DRAWS = 10
OVERFLOW = (
    "makes the model's output or gradient overflow. Its scale may be too large, or the learning "
    "rate so high that the weights have diverged"
)


class Trainer:
    """A `LearnerState` with what is derived from it, which is rebuilt when the model changes.

    Attributes:
        lock: The model's lock. `learn` and `engines` need it, and the other methods take it.
    """

    def __init__(self, state: LearnerState) -> None:
        self.state = state
        self.record = training_state(state.model)
        self.scale = ScaleWatch()
        self._loads = self.record.loads
        self._engines: Engines | None = None
        self._lane: Lane | None = None
        self._scorer: StepScorer | None = None  # of the latest step whose outputs were kept

    @property
    def lock(self) -> ModelLock:
        return self.record.lock

    def engines(self) -> Engines:
        """Those for the model as it is now."""
        engines, state = self._engines, self.state
        if self._loads != self.record.loads:  # a state_dict has brought its own likelihood
            self._loads, state.likelihood, engines = self.record.loads, self.record.likelihood, None
        if engines is None or not engines.binding.prepared.is_current():
            loss = state.likelihood
            if state.rehearsal is not None:
                loss = state.rehearsal.loss(prepare(state.model), loss)
            binding = Binding(state.model, state.rule, loss, state.slots)
            binding.prepared.check(state.likelihood)
            settings = state.settings
            # Outside linear layers and heads, each draw costs a whole pass.
            draws = DRAWS if binding.prepared.structure.widths else 1
            engines = Engines(binding, settings.engine, settings.samples or draws, settings.seed)
            self._lane = None
            self._engines, state.slots = engines, state.slots | binding.slots
        return engines

    def leave_on_model(self) -> None:
        """Let the model's next prediction, and its next learner, go on from this one."""
        self.record.likelihood, self.record.training = self.state.likelihood, self.state.training()

    def lane(self) -> Lane | None:
        """The short way for single rows, if it is open for the model as it is now."""
        lane = self._lane
        return lane if lane is not None and lane.engines is self.engines() else None

    def pair(self, x: Any, y: Any, batched: bool | None, own: TaskKey, task: TaskKey) -> Rows:
        """One row a sample, in the shapes that the model takes. ``own`` is the rows' own task."""
        engines = self._engines
        if (
            engines is None
            or self._loads != self.record.loads
            or not engines.binding.prepared.is_current()
        ):
            with self.lock:
                engines = self.engines()
        prepared = engines.binding.prepared
        task = task if own is None else prepared.task_of(task, own)
        return prepared.intake.pair(x, y, batched, task, self.state.likelihood)

    def learn(
        self,
        engines: Engines,
        rows: Rows,
        batch: int,
        task: TaskKey = None,
        *,
        weights: np.ndarray | None = None,
        keep_outputs: bool = False,
        categories: Categories | None = None,
        together: bool = False,
        repeated: bool = False,
    ) -> np.ndarray:
        """Learn from clean rows. Returns the loss and hits of each step that succeeded."""
        if not self.record.steps and anchor_prior(engines.binding, batch):
            engines = self.engines()
        binding, engine = engines.binding, engines.for_batch(batch)
        prepared, likelihood = binding.prepared, self.state.likelihood
        x, y = prepared.features(rows.x, batch), rows.y
        prepared.check_learning(likelihood, rows)
        rehearsal = self.state.rehearsal
        if rehearsal is not None and not rehearsal.replay._accepts(x, y, rows.outputs[0]):
            rehearsal = None
        if self.scale.watching:
            prepared.scaler.start(x, y, likelihood)
            self.scale.look(binding, x, y)
        probs = None
        classifies = len(rows.outputs) == 1 and likelihood._class_numbers(y) is not None
        if classifies and (categories is not None or not prepared.structure.learns_itself):
            probs = np.empty((len(y), *rows.outputs), np.float32)
            probs.fill(np.nan)  # which stays if the engine has none to give
        block = Block(
            x, y, batch, task, weights, probs, keep_outputs, categories, together, repeated
        )
        closed_form = prepared.structure.learns_itself
        if (
            likelihood._estimates_errors
            and len(rows.outputs) == 1
            and not (repeated or closed_form)
        ):
            block = block._replace(errors=np.full(y.shape, np.nan, np.float32))
        likelihood._begin(y, rows.outputs)
        found, rest = [], block
        while True:
            steps = self._steps_at_once(engine, rest, rehearsal)
            whole = steps * batch >= len(rest.y)
            part = rest if whole else _part(rest, 0, steps)
            with prepared.scaler.following(part.x, part.y, batch, likelihood):
                found.append(self._run(engine, part, rows, rehearsal))
            if whole or len(found[-1]) < steps:
                break
            rest = _part(rest, steps, None)
        if not self.scale.watching and Lane.suits(engines, self.state, block):
            self._lane = Lane(engines, self.state, block)
        return found[0] if len(found) == 1 else np.concatenate(found)

    def learn_batch(self, batch: Batch, together: bool, clean: bool = False) -> np.ndarray:
        """A step for each row. Returns whether each was predicted, or NaN.

        A ``clean`` batch is known to be sound, and to have the types that the model takes.
        """
        with self.lock:
            engines, likelihood, task = self.engines(), self.state.likelihood, batch.task
            prepared = engines.binding.prepared
            x, categories = prepared.unpack(batch)
            lane, y = self._lane, cast(np.ndarray, batch.y)
            plain = clean and y.shape == (1,) and batch.weight is None and task is None
            if plain and lane is not None and lane.learn(x, y[0]):
                return lane.scores[:, 1].copy()
            try:
                if clean:
                    rows = Rows(x, y, prepared.intake.shaped(x, task)[1])
                else:
                    rows = prepared.intake.pair(x, batch.y, True, task, likelihood)
                    rows = prepared.intake.clean(rows, likelihood)
                weights = _clean_weights(batch.weight, len(x), prepared.structure.learns_itself)
                scores = self.learn(
                    engines,
                    rows,
                    1,
                    task,
                    weights=weights,
                    categories=categories,
                    together=together,
                )
                if len(scores) < len(x):
                    raise BadRowError(len(scores), OVERFLOW)
            except BadRowError as error:
                raise error.located(0) from None
            return scores[:, 1]

    def _steps_at_once(self, engine: Engine, block: Block, rehearsal: Rehearsal | None) -> int:
        """Those before rehearsed rows run out, the scale is checked, or features are read again."""
        prepared = engine.binding.prepared
        reader, steps = prepared.reader, prepared.scaler.steps_at_once(len(block.y), block.batch)
        if reader.needs_features(block.x):
            period = reader.period(block.batch)
            steps = min(steps, period - self.record.steps % period)
        if rehearsal is not None:
            steps = min(steps, rehearsal.steps_ahead(engine, block))
        return steps

    def _run(
        self, engine: Engine, block: Block, rows: Rows, rehearsal: Rehearsal | None
    ) -> np.ndarray:
        """One call of the engine, and all that is noted of its steps."""
        binding, record = engine.binding, self.record
        joined = block if rehearsal is None else rehearsal.joined(engine, block)
        if not engine.is_ready(joined):
            with self.lock.interruptible():
                engine.prepare(joined)
        glimpse = Glimpse(binding, block)
        binding.mark_sampling()
        before = record.steps
        try:
            holding = self.state.likelihood._holding_state() if block.repeated else nullcontext()
            with glimpse.looking(), holding:
                if rehearsal is None:
                    return engine.run(block)
                return rehearsal.run(engine, block, joined, self.state.likelihood)
        finally:  # a user's module may raise after some steps of the block have been taken
            if steps := record.steps - before:
                learned, head = steps * block.batch, binding.prepared.structure.head
                self.leave_on_model()
                record.columns = record.columns or rows.columns
                if (
                    head is not None
                    and head._observes
                    and block.probs is not None
                    and not block.repeated
                ):
                    classes = cast(np.ndarray, record.likelihood._class_numbers(block.y[:learned]))
                    hard = np.flatnonzero(classes >= 0)
                    head.observe(block.probs[hard], classes[hard])
                for clock in binding.clocks(block.task):
                    # Rehearsed rows count here, since the rules divide their sums by this.
                    self.state.task_samples[binding.part_name(clock)] += steps * joined.batch
                if block.keep_outputs:
                    self._scorer = glimpse.scorer()
                glimpse.remember(learned, rows.outputs)

    def step(self, x: Any, y: Any, batched: bool | None, task: TaskKey) -> Prediction:
        """One step, and the prediction from its own forward pass."""
        with self.lock:
            lane = None if batched or task is not None else self.lane()
            if lane is not None and (prediction := lane.step(x, y)) is not None:
                return prediction
            engines = self.engines()
            prepared, likelihood = engines.binding.prepared, self.state.likelihood
            intake, calibration = prepared.intake, prepared.calibration()
            rows, before = intake.pair(x, y, batched, task, likelihood), likelihood._snapshot()
            try:
                rows, batch = intake.clean(rows, likelihood), len(rows.y)
                if not len(self.learn(engines, rows, batch, task, keep_outputs=True)):
                    raise BadRowError(0, OVERFLOW)
            except BadRowError as error:
                raise error.located(0) from None
            assert self._engines is not None  # those that have just run
            outputs, scorer, self._scorer = (
                self._engines.for_batch(batch).outputs(),
                self._scorer,
                None,
            )
            assert scorer is not None
            if self.state.rehearsal is not None:
                outputs = outputs._replace(draws=outputs.draws[:, :batch])
            if prepared.front is not None:
                outputs = cast(Outputs, prepared.front.finish(rows.x, outputs))
        if calibration is not None or not self.state.rule.bayesian:
            outputs = outputs._replace(stochastic=self.state.rule.bayesian, calibration=calibration)
        scorer.outputs = outputs
        summarise = partial(before._summarise, outputs)
        return DeferredPrediction(summarise, outputs.interval_scale, scorer)

    def predict(
        self, x: Any, samples: int, seed: int, task: TaskKey, scored: bool = True
    ) -> Prediction:
        with self.lock:
            prepared = self.engines().binding.prepared
            return prepared.predict_all(x, samples, seed, task, self.state.likelihood, scored)

    def doubts(self, x: Any, task: TaskKey) -> np.ndarray:
        """How much each row's label would be worth having."""
        draws = DRAWS if self.engines().binding.prepared.structure.widths else 2
        return self.state.likelihood._label_value(
            self.predict(x, draws, self.state.settings.seed, task)
        )

    def end_task(self, data: Any, task: TaskKey) -> None:
        with self.lock:
            binding, squares, state = self.engines().binding, {}, self.state
            if data is not None and state.rule.needs_fisher:
                features = binding.prepared.features
                blocks = ((features(rows.x), rows.y) for rows in self.clean_blocks(data, task))
                with self.lock.interruptible():
                    squares = fisher.second_pass(binding, blocks, task)
            for weights in binding.weights:
                samples = state.task_samples[binding.part_name(weights.clock)]
                given = squares.get(weights.leaves[0])
                if samples or given is not None:
                    weights.end_task(samples=samples, grad_squared=given)
            state.task_samples.clear()
            state.tasks += 1
            self.leave_on_model()

    def test(self, data: Any, task: TaskKey) -> float:
        """The likelihood's score on a test set: accuracy, or R^2 in regression."""
        samples, seed = self.state.settings.samples or DRAWS, self.state.settings.seed
        try:
            blocks = self.clean_blocks(data, task)
            tested = [(self.predict(rows.x, samples, seed, rows.task), rows.y) for rows in blocks]
        except BadInputError as error:
            raise BadInputError(f"in a task's test set: {error}") from None
        return self.state.likelihood._test_score(tested)

    def clean_blocks(self, stream: Any, task: TaskKey) -> Iterator[Rows]:
        """Data that is read but not learned from, in any form of stream."""
        streams.check(stream, 1)
        with self.lock:
            intake, origin = self.engines().binding.prepared.intake, 0
        for chunk in streams.chunks(stream, partial(self.pair, task=task), 256, None):
            if isinstance(chunk, streams.Fault):
                raise chunk.error
            for start in range(0, len(chunk.rows.y), BLOCK_ROWS):
                try:
                    yield intake.clean(
                        chunk.rows.part(start, start + BLOCK_ROWS), self.state.likelihood
                    )
                except BadRowError as error:
                    raise error.located(origin + start) from None
            origin += len(chunk.rows.y)
        if not origin:
            raise BadInputError("the data is empty. Was it an iterator that had been used up?")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engines": None, "_lane": None, "_scorer": None}


def _clean_weights(weights: np.ndarray | None, rows: int, allowed: bool) -> np.ndarray | None:
    if weights is None:
        return None
    if not allowed:
        raise BadInputError("only a head that learns in closed form takes weights")
    weights = np.asarray(weights, np.float64)
    if weights.shape != (rows,) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise BadInputError(f"the weights must be {rows} finite numbers, none of them negative")
    return weights


def _part(block: Block, start: int, stop: int | None) -> Block:
    """The steps from ``start`` to ``stop``."""
    rows = slice(start * block.batch, None if stop is None else stop * block.batch)
    parts = {name: getattr(block, name) for name in ("x", "y", "weights", "probs", "errors")}
    return block._replace(**{name: part[rows] for name, part in parts.items() if part is not None})
