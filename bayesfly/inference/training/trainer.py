"""The one place where rows reach a backend, and where all that follows from a step is noted."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import nn

from bayesfly.common import checks
from bayesfly.common.batch import BadInputError, BadRowError, Batch, Shape, TaskKey
from bayesfly.inference import streams
from bayesfly.inference.backends import BACKENDS
from bayesfly.inference.backends.base import Backend, Steps
from bayesfly.inference.backends.binding import Binding, window_rows
from bayesfly.inference.prediction import MAX_SAMPLES, Predictor
from bayesfly.inference.prepared.activation_cache import extra_pass
from bayesfly.inference.prepared.model import prepare
from bayesfly.inference.replay.rehearsal import Rehearsal
from bayesfly.inference.training.backlog import MOST_BYTES, MOST_ROWS, Backlog
from bayesfly.inference.training.scale_check import ScaleCheck
from bayesfly.inference.training.state import LearnerState, Settings
from bayesfly.likelihoods.prediction import Prediction
from bayesfly.models.heads.base import Head
from bayesfly.models.scaling import Scaler, rows_to_check
from bayesfly.models.training_state import TrainingState, training_state
from bayesfly.ood.detector import Source
from bayesfly.ood.scoring import StepScorer

BLOCK_ROWS = 4096
DRAWS = 10
OVERFLOW = (
    "makes the model's output or gradient overflow. Its scale may be too large, or the learning "
    "rate so high that the weights have diverged"
)
# A module's features cost the OOD detector a forward pass. So it reads them at every fourth step,
# and later more rarely.
_EARLY_ROWS, _EARLY_PERIOD, _LATE_PERIOD = 16_384, 4, 16


class _Method(NamedTuple):
    """How some steps are taken and counted.

    Attributes:
        rows: Of a step. Rehearsed ones count, since the rules divide their sums by it.
        head: One that calibrates itself on what the steps predicted.
    """

    learn: Callable[[Batch, Steps], None]
    clocks: list[tuple[str, TrainingState]]
    rows: int
    head: Head | None


class Trainer:
    """The private half of `Learner`: its state, and its binding to the model as that is now.

    Callers of `_bind`, `_learn` and `_learn_one` hold ``_training.lock``.
    """

    _sets_scale: ClassVar[bool] = True  # false if the rows come scaled

    def __init__(self, module: nn.Module, state: LearnerState) -> None:
        state.settings = checked_settings(state.settings)
        self._module, self._state, self._training = module, state, training_state(module)
        self._scale_check = ScaleCheck() if self._sets_scale else None
        self._loads = self._training.loads
        self._binding: Binding | None = None
        self._chosen: dict[int, Backend] = {}  # by the size of a step
        self._block_steps: dict[int, int] = {}  # by that size too: as many as a `Run` takes at once
        self._backlog: Backlog | None = None
        self._next_row: Any = None  # the `_method` for its rows
        self._bind()

    def _bind(self) -> Binding:
        """Bind the rule anew if the model has been moved, grown, frozen or loaded over."""
        binding, state, training = self._binding, self._state, self._training
        if self._loads != training.loads:  # a state_dict has brought its own likelihood
            self._loads, state.likelihood, binding = training.loads, training.likelihood, None
        if binding is not None and binding.model.is_current():
            return binding
        training.settle()
        self._backlog = self._next_row = None
        self._binding, model, settings = None, prepare(self._module), state.settings
        loss = state.likelihood
        if state.rehearsal is not None:
            loss = state.rehearsal.loss(model, loss)
        # Outside linear layers and heads, each draw costs a whole pass.
        samples = settings.samples or (DRAWS if model.structure.widths else 1)
        binding = Binding(
            model, state.rule, loss, state.slots, settings.engine, samples, settings.seed
        )
        model.check(state.likelihood)
        self._chosen, self._block_steps = {1: _choose(binding, 1)}, {}
        self._binding, state.slots = binding, state.slots | binding.slots
        return binding

    def _backend(self, binding: Binding, size: int) -> Backend:
        """The choice depends on sizes alone, never on timing, so that runs repeat."""
        if (backend := self._chosen.get(size)) is None:
            backend = _choose(binding, size)  # which shares its memory with one of its kind
            alike = (known for known in self._chosen.values() if type(known) is type(backend))
            backend = self._chosen[size] = next(alike, backend)
        return backend

    def _leave_on_model(self) -> None:
        """Let the model's next prediction, and its next learner, go on from this one."""
        self._training.likelihood, self._training.learner = self._state.likelihood, self._state

    def _pair(self, x: Any, y: Any, batched: bool | None, own: TaskKey, task: TaskKey) -> Batch:
        """One row a sample, in the shapes that the model takes. ``own`` is the rows' own task."""
        binding = self._binding
        if binding is None or self._loads != self._training.loads or not binding.model.is_current():
            with self._training.lock:
                binding = self._bind()
        task = task if own is None else binding.model.task_of(task, own)
        return binding.model.validator.pair(x, y, batched, task, self._state.likelihood)

    def _learn(
        self,
        binding: Binding,
        batch: Batch,
        size: int,
        *,
        repeated: bool = False,
        together: bool = False,
        scorer: StepScorer | None = None,
    ) -> Steps:
        """Learn from clean rows in steps of ``size``, up to any that overflows.

        Args:
            binding: What `_bind` has just returned.
            repeated: Whether the model has learned these rows before, so that they tell nothing of
                its errors.
            together: As in `Steps`.
            scorer: For a single step whose outputs are wanted.
        """
        self._training.settle()
        if not self._training.steps and binding.anchor_prior(size):
            binding = self._bind()
        outputs, batch = binding.model.validator.outputs(batch), binding.model.features(batch, size)
        steps, rehearsal = self._plan(binding, batch, size, outputs, repeated)
        steps.together = together
        while steps.done < len(steps.scores):
            rest, part = _part(batch, steps, steps.done, len(steps.scores))
            if (count := self._steps_at_once(binding, rest, part, rehearsal)) < len(part.scores):
                rest, part = _part(rest, part, 0, count)
            self._take(binding, rest, part, outputs, rehearsal, repeated, scorer)
            steps.done, steps.outputs = steps.done + part.done, part.outputs
            if part.done < count:
                break
        return steps

    def _learn_one(self, binding: Binding, batch: Batch, scorer: StepScorer | None = None) -> Steps:
        """`_learn` for a live stream's single row in an array. The result holds until the next.

        What `_bind` and `_plan` find for one row serves those that share its `Backlog`.
        """
        training, backlog = self._training, self._backlog
        if backlog is None or training.backlog is not backlog or not backlog.takes(batch):
            binding = self._bind()
            if (backlog := self._open_backlog(binding, batch)) is None:
                return self._learn(binding, batch, 1, scorer=scorer)
        steps, method = backlog.steps, self._next_row
        steps.done, steps.keep_outputs, steps.outputs = 0, scorer is not None, None
        method.learn(batch, steps)
        if steps.done:
            self._count(batch, steps, method)
            if training.backlog is not backlog:  # a hook or a signal handler has had it closed
                training.settle()
                training.backlog = backlog
            backlog.add(batch, scorer)
        return steps

    def _open_backlog(self, binding: Binding, batch: Batch) -> Backlog | None:
        """None if this row's books cannot wait."""
        training, model = self._training, binding.model
        training.settle()
        scales = model.scaler.scales()
        room = int(min(rows_to_check(scales) - 1, MOST_ROWS, 1 + MOST_BYTES // batch.x.nbytes))
        is_own = all(training.scales.get(name) is scale for name, scale in scales.items())
        is_early = not training.steps or self._scale_check is not None
        if not room or not is_own or is_early or model.encoder or model.sketches_features(batch.x):
            return None
        outputs = model.validator.outputs(batch)
        steps, rehearsal = self._plan(binding, batch, 1, outputs, False)
        if rehearsal is not None:
            room = min(room, rehearsal.rows_ahead(binding, batch, steps))
        window = window_rows(binding.rule, 1)
        source = Source(outputs, window, model.gain, False)
        book = partial(_book, model.scaler, rehearsal, window, binding.seed, 1)
        self._next_row = self._method(binding, batch.task, 1, rehearsal, live=True)
        # A user may hold any replay but the automatic one, and look at it between two steps.
        at_once = rehearsal is not None and rehearsal.replay._period == 1
        self._backlog = training.backlog = Backlog(model, batch, steps, room, source, book, at_once)
        return self._backlog

    def _plan(
        self, binding: Binding, batch: Batch, size: int, outputs: Shape, repeated: bool
    ) -> tuple[Steps, Rehearsal | None]:
        """Refuse what the model cannot learn. Returns the steps, and any replay that takes part."""
        likelihood, rehearsal, y = self._state.likelihood, self._state.rehearsal, batch.y
        binding.model.check_learning(likelihood, y, outputs)
        if rehearsal is not None and not rehearsal.replay._accepts(batch.x, y, outputs[0]):
            rehearsal = None
        if self._scale_check is not None:
            self._check_scale(self._scale_check, binding, batch)
        steps = Steps(size, np.empty((len(y) // size, 2)))
        closed_form = binding.model.structure.closed_form
        likelihood._begin(y, outputs)
        if len(outputs) == 1 and (not closed_form or batch.categories is not None):
            if likelihood._classifies:
                steps.probs = np.full((len(y), *outputs), np.nan, np.float32)
            elif likelihood._estimates_errors and not (repeated or closed_form):
                steps.errors = np.full(y.shape, np.nan, np.float32)
            elif closed_form:
                steps.intervals = np.full((len(y), 3, *outputs), np.nan)
        return steps, rehearsal

    def _check_scale(self, check: ScaleCheck, binding: Binding, batch: Batch) -> None:
        """On the first rows. A model that does not set its own scale may get a warning."""
        scaler, likelihood = binding.model.scaler, self._state.likelihood
        if not self._training.steps and self._training.sketch is None:
            scaler.start(batch, likelihood)
        needed = {"inputs", "targets"} if likelihood._needs_standard_targets else {"inputs"}
        if needed <= scaler.scales().keys() or not check.look(binding, batch):
            self._scale_check = None

    def _steps_at_once(
        self, binding: Binding, batch: Batch, steps: Steps, rehearsal: Rehearsal | None
    ) -> int:
        """Those before the scale is checked, features are read again, or rehearsed rows run out."""
        size = steps.size
        waiting = min(rows_to_check(binding.model.scaler.scales()) - 1, len(batch.y))
        count = max(int(waiting) // size, 1)  # a step that brings a check goes alone
        if binding.model.sketches_features(batch.x):
            period = self._feature_period(size)
            count = min(count, period - self._training.steps % period)
        if rehearsal is not None:
            count = min(count, rehearsal.steps_ahead(binding, batch, steps))
        return count

    def _feature_period(self, size: int) -> int:
        early = self._training.steps // _LATE_PERIOD * _LATE_PERIOD * size < _EARLY_ROWS
        return _EARLY_PERIOD if early else _LATE_PERIOD

    def _method(
        self, binding: Binding, task: TaskKey, size: int, rehearsal: Rehearsal | None, live: bool
    ) -> _Method:
        backend, clocks = self._backend(binding, size), binding.clocks(task)
        head = None if binding.model.structure.closed_form else binding.model.structure.head
        if rehearsal is None or rehearsal.drawn is None:
            return _Method(backend.learn_one if live else backend.learn, clocks, size, head)
        learn = partial(rehearsal.learn, backend, self._state.likelihood)
        return _Method(learn, clocks, size * (1 + rehearsal.replay._rehearsed), head)

    def _take(
        self,
        binding: Binding,
        batch: Batch,
        steps: Steps,
        outputs: Shape,
        rehearsal: Rehearsal | None,
        repeated: bool,
        scorer: StepScorer | None,
    ) -> None:
        """One call of the backend, and then the books."""
        model, likelihood, size = binding.model, self._state.likelihood, steps.size
        method = self._method(binding, batch.task, size, rehearsal, live=False)
        learn, steps.keep_outputs = method.learn, scorer is not None
        if repeated:
            learn = likelihood._holding_state()(learn)
        scales, estimates = model.scaler.scales(), likelihood.state
        if checks_scale := rows_to_check(scales) <= size:
            model.scaler.check(batch, scales, likelihood)

        # The detector sees all inputs, or the first step's features under the present weights.
        of_features, sketched = model.sketches_features(batch.x), []
        period = self._feature_period(size) if of_features else 1
        due = self._training.steps % period == 0
        if not of_features:
            sketched.append(model.sketched(batch))
        elif due or scorer is not None:
            first = batch.rows(slice(size))
            learn = extra_pass(lambda: sketched.append(model.sketched(first)))(learn)
        try:
            learn(batch, steps)
        finally:  # a user's module may raise after some steps have been taken
            if done := steps.done:
                batch, steps = _part(batch, steps, 0, done)
                steps.done, detector = done, self._training.detector
                seen = sketched[0] if sketched else None
                self._count(batch, steps, method, repeated)
                scaler = None if checks_scale else model.scaler
                window = window_rows(binding.rule, size)
                _book(scaler, rehearsal, window, binding.seed, size, batch, steps.probs)
                if scorer is not None:
                    scorer.read(detector.sketch, model.gain, seen)
                # Of rows that come again it wants only the features, since those move.
                if seen is not None and due and (of_features or not repeated):
                    source = Source(outputs, window / period, model.gain, of_features)
                    probs = None if repeated else steps.probs
                    detector.learn(source, seen[: len(batch.y)], batch.y, probs, steps.errors)
            elif checks_scale:
                for name, scale in scales.items():
                    model.scaler.set(name, scale, likelihood)
                likelihood.state = estimates

    def _count(self, batch: Batch, steps: Steps, method: _Method, repeated: bool = False) -> None:
        """Note what the next step depends on: the clocks, and the head's calibration."""
        state, training, (_, clocks, rows, head) = self._state, self._training, method
        for name, clock in clocks:
            clock.steps += steps.done
            state.task_samples[name] += steps.done * rows
        training.likelihood, training.learner = state.likelihood, state
        training.columns = training.columns or batch.columns
        if head is not None and steps.probs is not None and not repeated:
            probs, classes = steps.probs, batch.y
            if classes.ndim > 1:  # soft labels tell nothing
                classes = state.likelihood._class_numbers(classes)
                probs, classes = probs[classes >= 0], classes[classes >= 0]
            head._observe(probs, classes)

    def _predict(
        self, x: Any, samples: int, seed: int, task: TaskKey = None, scored: bool = True
    ) -> Prediction:
        with self._training.lock:
            predictor = Predictor(self._bind().model, self._state.likelihood, samples, seed, scored)
            return predictor.predict(x, task)

    def _label_values(self, x: Any, task: TaskKey) -> np.ndarray:
        """How much each row's label would be worth having."""
        with self._training.lock:
            draws = DRAWS if self._bind().model.structure.widths else 2
            prediction = self._predict(x, draws, self._state.settings.seed, task)
            return self._state.likelihood._label_value(prediction)

    def _clean_batches(self, stream: Any, task: TaskKey) -> Iterator[Batch]:
        """Data that is read but not learned from, in any form of stream."""
        streams.check(stream, 1)
        with self._training.lock:
            validator, origin = self._bind().model.validator, 0
        for found in streams.batches(stream, partial(self._pair, task=task), 256, None):
            if isinstance(found, BadInputError):
                raise found
            for start in range(0, len(found[0].y), BLOCK_ROWS):
                try:
                    part = found[0].rows(slice(start, start + BLOCK_ROWS))
                    yield validator.clean(part, self._state.likelihood)
                except BadRowError as error:
                    raise error.located(origin + start) from None
            origin += len(found[0].y)
        if not origin:
            raise BadInputError("the data is empty. Was it an iterator that had been used up?")

    def __getstate__(self) -> dict[str, Any]:
        self._training.settle()
        derived = dict.fromkeys(("_binding", "_backlog", "_next_row"))
        return vars(self) | derived | {"_chosen": {}}


def checked_settings(settings: Settings) -> Settings:
    samples, size = settings.samples, settings.batch_size
    checks.one_of("engine", settings.engine, dict.fromkeys(["auto", *(b.name for b in BACKENDS)]))
    checks.one_of("on_bad", settings.on_bad, ("raise", "skip"))
    return dataclasses.replace(
        settings,
        samples=None if samples is None else checks.count("samples", samples, maximum=MAX_SAMPLES),
        batch_size=None if size is None else checks.count("batch_size", size),
        seed=checks.draw_seed(settings.seed),
    )


def _choose(binding: Binding, size: int) -> Backend:
    """The first backend that the engine's name allows and that suits the size, or else the last."""
    chosen = None
    reasons: dict[str, str] = {}
    for kind in BACKENDS:
        if reason := kind.why_unsupported(binding.model, binding):
            reasons.setdefault(kind.name, reason)
        elif binding.engine in ("auto", (backend := kind(binding)).name):
            chosen = backend
            if backend.suits(size):
                break
    if chosen is None:
        raise ValueError(
            f"the {binding.engine} engine cannot run this model: {reasons[binding.engine]}. "
            "Use engine='autograd'"
        )
    return chosen


def _book(
    scaler: Scaler | None,
    rehearsal: Rehearsal | None,
    window: float,
    seed: int,
    size: int,
    batch: Batch,
    probs: np.ndarray | None,
) -> None:
    """Show learned rows to the scales and to the replay."""
    if scaler is not None:
        scaler.observe(batch, scaler.scales())
    if rehearsal is not None:
        rehearsal.remember(batch, probs, window, seed, size)


def _part(batch: Batch, steps: Steps, start: int, stop: int) -> tuple[Batch, Steps]:
    """Some of the steps. Their results land in the arrays of the whole."""
    rows = slice(start * steps.size, stop * steps.size)
    by_row = steps.probs, steps.errors, steps.intervals
    probs, errors, intervals = (None if part is None else part[rows] for part in by_row)
    part = Steps(steps.size, steps.scores[start:stop], probs, errors, intervals, steps.together)
    return batch.rows(rows), part
