"""The learner: a model, its rule, and all that must last between calls."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from bayesfly.common import checks
from bayesfly.common.inputs import BadInputError, BadRowError, Inputs
from bayesfly.common.turns import Uninterrupted
from bayesfly.inference.checkpoint import container, snapshot
from bayesfly.inference.engines import choice, fisher
from bayesfly.inference.engines.base import Engine, Task
from bayesfly.inference.engines.binding import Binding
from bayesfly.inference.engines.weights import State
from bayesfly.inference.prepared import calling
from bayesfly.inference.prepared.intake import Intake
from bayesfly.inference.prepared.model import MAX_SAMPLES, SAMPLES, noise_of, predict
from bayesfly.inference.rules import catalogue
from bayesfly.inference.rules.base import Rule
from bayesfly.inference.training import streams
from bayesfly.inference.training.result import FitResult
from bayesfly.inference.training.run import Run
from bayesfly.inference.training.scale import ScaleWatch
from bayesfly.likelihoods import base as likelihoods
from bayesfly.likelihoods.prediction import DeferredPrediction, Prediction
from bayesfly.models.fly import FlyModel
from bayesfly.models.heads.compartments import CompartmentHead
from bayesfly.models.heads.conjugate import ConjugateHead
from bayesfly.models.record import record_of

_BLOCK_SECONDS = 0.1  # Ctrl-C waits for a block
_BLOCK_ROWS = 4096
_OVERFLOW = (
    "makes the model's output or gradient overflow. Its scale may be too large, or the learning "
    "rate so high that the weights have diverged"
)


class _Parts(NamedTuple):
    """What is derived from the model, and rebuilt whenever the model changes."""

    binding: Binding
    intake: Intake
    engines: choice.Engines
    block_steps: dict[int, int]  # for each batch size, as many as take about _BLOCK_SECONDS


class Learner:
    """Trains a model in place, a stream or a step at a time.

    A run repeats bit for bit on the same engine, device and thread count, however the stream is
    cut into calls.

    Args:
        model: Any ``nn.Module`` that maps rows to (rows, outputs).
        rule: A rule's name, or a `Rule`. None is the model's own: ``"mesu"`` for Gaussian layers,
            ``"exact"`` for conjugate heads, else ``"sgd"``.
        batch_size: The default of `fit`.
        samples: Draws from the posterior at each step.
        likelihood: ``"categorical"`` or ``"gaussian"``. None keeps the model's.
        noise: In regression, the targets' standard deviation. By default it is learned.
        seed: Keys the noise. By default it is drawn from torch's generator.
        engine: ``"auto"``, ``"fused"`` or ``"autograd"``.
        on_bad: The default of `fit`.
        **rule_options: The rule's hyper-parameters, such as ``N`` or ``lr``.

    Attributes:
        position: Samples of the latest stream that lie behind. After an interruption,
            ``learner.fit(stream, start=learner.position)`` goes on from there.
        tasks: Task boundaries passed.
        extra: The user's own data from a checkpoint.

    >>> from bayesfly.models import BayesianMLP
    >>> learner = Learner(BayesianMLP([2, 16, 2], seed=0), "mesu", N=1000, seed=0)
    >>> for _ in range(50):
    ...     before = learner.step([[1.0, 0.0], [0.0, 1.0]], [0, 1])
    >>> learner.steps, learner.predict([0.0, 1.0]).labels.tolist()
    (50, [1])
    """

    def __init__(
        self,
        model: nn.Module,
        rule: str | Rule | None = None,
        *,
        batch_size: int | None = None,
        samples: int = 10,
        likelihood: str | None = None,
        noise: float | None = None,
        seed: int | None = None,
        engine: str = "auto",
        on_bad: str = "raise",
        **rule_options: Any,
    ) -> None:
        calling.placement(model)
        self._model = model
        self._rule = catalogue.resolve(rule, rule_options, model)
        self._samples = checks.count("samples", samples, maximum=MAX_SAMPLES)
        self._engine = checks.one_of("engine", engine, choice.NAMES)
        self._on_bad = checks.one_of("on_bad", on_bad, ("raise", "skip"))
        self._batch_size = None if batch_size is None else checks.count("batch_size", batch_size)
        self._seed = checks.draw_seed(seed)
        self._state: State = {}
        self._task_samples: Counter[str] = Counter()  # since the last boundary, by head
        self._scale = ScaleWatch(model)
        self._parts: _Parts | None = None
        self.position = 0
        self.tasks = 0
        self.extra: Any = None
        if (
            likelihood == "gaussian"
            and isinstance(model, FlyModel)
            and isinstance(model.head, ConjugateHead | CompartmentHead)
        ):
            raise ValueError(
                "this head only classifies: use head='mean-field' with one compartment"
            )
        self._current()
        likelihoods.configure(record_of(model), likelihood, noise)

    @property
    def model(self) -> nn.Module:
        """The model that is being trained."""
        return self._model

    @property
    def rule(self) -> Rule:
        """The rule, with all its hyper-parameters."""
        return self._rule

    @property
    def seed(self) -> int:
        """With the step's number, this decides all noise."""
        return self._seed

    @property
    def steps(self) -> int:
        """Steps that the model has taken, under this learner or earlier ones."""
        return record_of(self._model).steps

    @property
    def state(self) -> State:
        """The rule's state: for each weight's name, its slots."""
        return self._current().binding.state

    def fit(
        self,
        stream: Any,
        start: int = 0,
        *,
        batch_size: int | None = None,
        epochs: int = 1,
        batched: bool | None = None,
        task: Task = None,
        progress: bool | None = None,
        evaluate: int | str | None = None,
        callback: Callable[["Learner"], object] | None = None,
        every: int | None = None,
        on_bad: str | None = None,
    ) -> FitResult:
        """Learn from a stream, passing over its first ``start`` samples.

        The other arguments are those of `fit_stream`.
        """
        size = self._batch_size if batch_size is None else batch_size
        on_bad = self._on_bad if on_bad is None else on_bad
        run = Run(
            self, start, size, epochs, batched, task, progress, evaluate, callback, every, on_bad
        )
        return run.fit(stream)

    def step(self, x: Any, y: Any, *, task: Task = None, batched: bool | None = None) -> Prediction:
        """Learn from one sample or one batch, and return the prediction made before learning.

        That prediction comes from the training pass itself, and has one row a sample. Bad input
        raises and changes nothing.
        """
        parts = self._current()
        x, y = parts.intake.pair(x, y, batched, task)
        engine = parts.engines.for_batch(len(y))
        noise = noise_of(self._model)
        try:
            x, y = parts.intake.clean(x, y)
            engine.prepare_outputs(x)
            if not len(self._run(parts, engine, x, y, len(y), task, None)):
                raise BadRowError(0, _OVERFLOW)
        except BadRowError as error:
            raise error.located(0) from None
        return DeferredPrediction(engine.outputs(), noise, self._rule.bayesian)

    def end_task(self, data: Any = None, *, task: Task = None) -> None:
        """Mark a task boundary, for the rules that use one. A scenario does this by itself.

        Args:
            data: The task's samples, in any form of stream. EWC then takes its Fisher from a second
                pass over them, in place of the one that it gathered on the way.
            task: The head that ``data`` belongs to, in a `MultiHead`.
        """
        binding, squares = self._current().binding, {}
        if data is not None and self._rule.needs_fisher:
            squares = fisher.second_pass(binding, self._clean_blocks(data, task), task)
        with Uninterrupted():
            for weights in binding.weights:
                samples = self._task_samples[binding.part_name(weights.clock)]
                given = squares.get(weights.leaves[0])
                if samples or given is not None:
                    weights.end_task(samples=samples, grad_squared=given)
            self._task_samples.clear()
            self.tasks += 1

    def predict(
        self, x: Any, samples: int = SAMPLES, seed: int | None = None, *, task: Task = None
    ) -> Prediction:
        """`bayesfly.predict` on the model, by default with the learner's seed."""
        return predict(self._model, x, samples, self._seed if seed is None else seed, task=task)

    def save(self, path: container.FilePath, extra: Any = None) -> None:
        """Write the model and all of the learner's state to one file, for `bayesfly.load`.

        An existing file is replaced in one step, so a crash or a full disk cannot damage it.

        Args:
            path: The file. It is in the safetensors format.
            extra: Any JSON data of your own, such as a place in the stream.
        """
        container.write(path, *snapshot.take(self, self.extra if extra is None else extra))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parts": None}

    def __repr__(self) -> str:
        return f"Learner({type(self._model).__name__}, {self._rule.name!r}, steps={self.steps})"

    @property
    def _settings(self) -> dict[str, Any]:
        names = ("batch_size", "samples", "seed", "engine", "on_bad")
        return {name: getattr(self, f"_{name}") for name in names}

    @property
    def _in_task(self) -> bool:
        return bool(self._task_samples)

    def _current(self) -> _Parts:
        if self._parts is None or not self._parts.binding.is_current():
            binding = Binding(self._model, self._rule, self._state)
            engines = choice.Engines(binding, self._engine, self._samples, self._seed)
            self._parts = _Parts(binding, Intake(self._model), engines, {})
            self._state = self._state | binding.state  # a weight frozen for now keeps its state
        return self._parts

    def _learn(self, x: Inputs, y: np.ndarray, size: int, task: Task, run: Run) -> None:
        """Cut rows into blocks of whole steps. Results do not depend on where the cuts fall."""
        at, parts = 0, self._parts
        while at < len(y):
            before, parts = parts, self._current()
            if at or parts is not before:  # a callback may have changed the model, or used it
                parts.intake.pair(x, y, True, task)
            batch = min(size, len(y) - at)
            most = parts.block_steps.get(batch, 1)
            steps = int(min((len(y) - at) // batch, most, run.steps_to_callback()))
            block, fault = None, None
            while steps and block is None:
                rows = slice(at, at + steps * batch)
                try:
                    block = parts.intake.clean(x[rows], y[rows])
                except BadRowError as error:
                    fault, steps = error, error.row // batch
            origin, done, began = self.position, 0, time.perf_counter()
            if block is not None:
                engine = parts.engines.for_batch(batch)
                done = len(self._run(parts, engine, *block, batch, task, run))
            if done < steps:
                fault = BadRowError(done * batch, _OVERFLOW)
            if fault or steps == most < (len(y) - at) // batch:
                pace = _BLOCK_SECONDS / max(time.perf_counter() - began, 1e-6)
                wanted = done * (1 if fault else min(pace, 4))
                parts.block_steps[batch] = max(1, int(min(wanted, _BLOCK_ROWS / batch)))
            at += done * batch
            if done:
                run.after_block()
            if fault:
                run.refuse(fault.located(origin), batch)
                at += batch

    def _run(
        self,
        parts: _Parts,
        engine: Engine,
        x: Inputs,
        y: np.ndarray,
        batch: int,
        task: Task,
        run: Run | None,
    ) -> np.ndarray:
        """Learn from a clean block, and return the scores of the steps that succeeded."""
        if self._scale.watching:
            self._scale.look(x, y)
        binding = parts.binding
        engine.prepare(batch)
        before = binding.record.steps
        with Uninterrupted():
            binding.mark_sampling()
            try:
                scores = engine.run(x, y, batch, task)
            finally:  # a user's module may raise after some steps of the block have been taken
                if rows := (binding.record.steps - before) * batch:
                    parts.intake.remember_columns()
                    for clock in binding.clocks(task):
                        self._task_samples[binding.part_name(clock)] += rows
                    self.position += rows if run is not None else 0
            if run is not None and len(scores):
                run.learned(scores, batch, engine.name)
        return scores

    def _absorb(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Learn row by row from a block that the estimator has cleaned. Returns each hit."""
        parts = self._current()
        return self._run(parts, parts.engines.for_batch(1), x, y, 1, None, None)[:, 1]

    def _clean_blocks(self, stream: Any, task: Task) -> Iterator[tuple[Inputs, np.ndarray]]:
        """Data that is read but not learned from, in any form of stream."""
        streams.check(stream, 1)
        intake, origin = self._current().intake, 0
        for chunk in streams.chunks(stream, partial(intake.pair, task=task), 256, None):
            if isinstance(chunk, streams.Fault):
                raise chunk.error
            for start in range(0, len(chunk.y), _BLOCK_ROWS):
                rows = slice(start, start + _BLOCK_ROWS)
                try:
                    yield intake.clean(chunk.x[rows], chunk.y[rows])
                except BadRowError as error:
                    raise error.located(origin + start) from None
            origin += len(chunk.y)
        if not origin:
            raise BadInputError("the data is empty. Was it an iterator that had been used up?")

    def _test(self, test: Any, task: Task) -> float:
        """Accuracy, or R^2 in regression."""
        found, wanted = [], []
        try:
            for x, y in self._clean_blocks(test, task):
                prediction = self.predict(x, self._samples, task=task)
                found.append(prediction.labels if y.ndim == 1 else prediction.mean)
                wanted.append(y)
        except BadInputError as error:
            raise BadInputError(f"in a task's test set: {error}") from None
        y, answers = np.concatenate(wanted), np.concatenate(found)
        if y.ndim == 1:
            return float(np.mean(answers == y))
        return float(1 - np.mean((answers.reshape(y.shape) - y) ** 2) / y.var(axis=0).mean())
