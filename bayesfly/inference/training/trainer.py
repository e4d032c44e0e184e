"""Advance a learner's state: the one place where rows reach an engine."""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import numpy as np

from bayesfly.common.inputs import BadInputError, BadRowError, TaskKey
from bayesfly.inference.engines import fisher
from bayesfly.inference.engines.base import Block
from bayesfly.inference.engines.binding import Binding
from bayesfly.inference.engines.choice import Engines
from bayesfly.inference.prepared.intake import Rows
from bayesfly.inference.prepared.loaders import predict_all
from bayesfly.inference.training import streams
from bayesfly.inference.training.scale import ScaleWatch
from bayesfly.inference.training.state import LearnerState
from bayesfly.likelihoods.outputs import Outputs
from bayesfly.likelihoods.prediction import DeferredPrediction, Prediction
from bayesfly.models.record import record_of

BLOCK_ROWS = 4096
DRAWS = 10
OVERFLOW = (
    "makes the model's output or gradient overflow. Its scale may be too large, or the learning "
    "rate so high that the weights have diverged"
)


class Trainer:
    """A `LearnerState` with what is derived from it, which is rebuilt when the model changes.

    Attributes:
        turns: The model's lock. `learn` and `engines` need it, and the other methods take it.
    """

    def __init__(self, state: LearnerState) -> None:
        self.state = state
        self.record = record_of(state.model)
        self.turns = self.record.turns
        self.scale = ScaleWatch()
        self._loads = self.record.loads
        self._engines: Engines | None = None

    def engines(self) -> Engines:
        """Those for the model as it is now."""
        engines, state = self._engines, self.state
        if self._loads != self.record.loads:  # a state_dict has brought its own likelihood
            self._loads, state.likelihood, engines = self.record.loads, self.record.likelihood, None
        if engines is None or not engines.binding.prepared.is_current():
            binding = Binding(state.model, state.rule, state.likelihood, state.slots)
            binding.prepared.check(state.likelihood)
            settings = state.settings
            # Outside linear layers and heads, each draw costs a whole pass.
            draws = DRAWS if binding.prepared.structure.widths else 1
            engines = Engines(binding, settings.engine, settings.samples or draws, settings.seed)
            self._engines, state.slots = engines, state.slots | binding.slots
        return engines

    def pair(self, x: Any, y: Any, batched: bool | None, task: TaskKey) -> Rows:
        """One row a sample, in the shapes that the model takes."""
        engines = self._engines
        if (
            engines is None
            or self._loads != self.record.loads
            or not engines.binding.prepared.is_current()
        ):
            with self.turns:
                engines = self.engines()
        return engines.binding.prepared.intake.pair(x, y, batched, task, self.state.likelihood)

    def learn(
        self,
        engines: Engines,
        rows: Rows,
        batch: int,
        task: TaskKey = None,
        *,
        weights: np.ndarray | None = None,
        keep_outputs: bool = False,
    ) -> np.ndarray:
        """Learn from clean rows. Returns the loss and hits of each step that succeeded."""
        binding, engine = engines.binding, engines.for_batch(batch)
        prepared, likelihood = binding.prepared, binding.likelihood
        x = prepared.features(rows.x, batch)
        prepared.check_learning(likelihood, rows)
        if self.scale.watching:
            self.scale.look(binding, x, rows.y)
        head, probs = prepared.structure.head, None
        classes = likelihood.class_numbers(rows.y) if head and head.observes else None
        if classes is not None:
            probs = np.empty((len(rows.y), *rows.outputs), np.float32)
        block = Block(x, rows.y, batch, task, weights, probs, keep_outputs)
        if not engine.is_ready(block):
            with self.turns.interruptible():
                engine.prepare(block)
        likelihood.begin(rows.y, rows.outputs)
        binding.mark_sampling()
        before = self.record.steps
        try:
            return engine.run(block)
        finally:  # a user's module may raise after some steps of the block have been taken
            if learned := (self.record.steps - before) * batch:
                self.record.likelihood = likelihood
                self.record.columns = self.record.columns or rows.columns
                if head is not None and probs is not None and classes is not None:
                    hard = np.flatnonzero(classes[:learned] >= 0)
                    head.observe(probs[hard], classes[hard])
                for clock in binding.clocks(task):
                    self.state.task_samples[binding.part_name(clock)] += learned

    def step(self, x: Any, y: Any, batched: bool | None, task: TaskKey) -> Prediction:
        """One step, and the prediction from its own forward pass."""
        with self.turns:
            engines = self.engines()
            prepared, likelihood = engines.binding.prepared, self.state.likelihood
            intake, calibration = prepared.intake, prepared.calibration()
            rows, before = intake.pair(x, y, batched, task, likelihood), likelihood.frozen()
            try:
                rows, batch = intake.clean(rows, likelihood), len(rows.y)
                if not len(self.learn(engines, rows, batch, task, keep_outputs=True)):
                    raise BadRowError(0, OVERFLOW)
            except BadRowError as error:
                raise error.located(0) from None
            outputs = engines.for_batch(batch).outputs()
            if prepared.front is not None:
                outputs = cast(Outputs, prepared.front.finish(rows.x, outputs))
        if calibration is not None or not self.state.rule.bayesian:
            outputs = outputs._replace(stochastic=self.state.rule.bayesian, calibration=calibration)
        return DeferredPrediction(partial(before.summarise, outputs), outputs.interval_scale)

    def predict(self, x: Any, samples: int, seed: int, task: TaskKey) -> Prediction:
        with self.turns:
            prepared = self.engines().binding.prepared
            likelihood = self.state.likelihood
            return predict_all(
                x, lambda rows: prepared.predict(rows, samples, seed, task, likelihood)
            )

    def doubts(self, x: Any, task: TaskKey) -> np.ndarray:
        """How much each row's label would be worth having."""
        draws = DRAWS if self.engines().binding.prepared.structure.widths else 2
        return self.state.likelihood.doubt(self.predict(x, draws, self.state.settings.seed, task))

    def end_task(self, data: Any, task: TaskKey) -> None:
        with self.turns:
            binding, squares, state = self.engines().binding, {}, self.state
            if data is not None and state.rule.needs_fisher:
                features = binding.prepared.features
                blocks = ((features(rows.x), rows.y) for rows in self._clean_blocks(data, task))
                with self.turns.interruptible():
                    squares = fisher.second_pass(binding, blocks, task)
            for weights in binding.weights:
                samples = state.task_samples[binding.part_name(weights.clock)]
                given = squares.get(weights.leaves[0])
                if samples or given is not None:
                    weights.end_task(samples=samples, grad_squared=given)
            state.task_samples.clear()
            state.tasks += 1

    def test(self, data: Any, task: TaskKey) -> float:
        """The likelihood's score on a test set: accuracy, or R^2 in regression."""
        samples, seed = self.state.settings.samples or DRAWS, self.state.settings.seed
        try:
            blocks = self._clean_blocks(data, task)
            tested = [(self.predict(rows.x, samples, seed, task), rows.y) for rows in blocks]
        except BadInputError as error:
            raise BadInputError(f"in a task's test set: {error}") from None
        return self.state.likelihood.test_score(tested)

    def _clean_blocks(self, stream: Any, task: TaskKey) -> Iterator[Rows]:
        """Data that is read but not learned from, in any form of stream."""
        streams.check(stream, 1)
        with self.turns:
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
        return vars(self) | {"_engines": None}
