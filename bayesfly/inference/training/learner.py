"""`Learner`, and `fit_stream`, which makes one and has it fit a stream."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self, cast

import numpy as np
from torch import nn

from bayesfly.common import checks
from bayesfly.common.batch import BadRowError, Batch, TaskKey
from bayesfly.common.state import State
from bayesfly.inference.backends import fisher
from bayesfly.inference.checkpoint import container, parts, snapshot, subclasses
from bayesfly.inference.prediction import MAX_SAMPLES
from bayesfly.inference.prepared.model import prepare
from bayesfly.inference.replay import registry as replays
from bayesfly.inference.replay.automatic import AutomaticReplay
from bayesfly.inference.replay.base import Replay
from bayesfly.inference.replay.rehearsal import Rehearsal
from bayesfly.inference.rules import registry as rules
from bayesfly.inference.rules.base import Rule, Slots
from bayesfly.inference.training.budget import Budget
from bayesfly.inference.training.result import FitResult
from bayesfly.inference.training.run import Options, Run
from bayesfly.inference.training.state import LearnerState, Settings
from bayesfly.inference.training.trainer import OVERFLOW, Trainer
from bayesfly.likelihoods import registry as likelihoods
from bayesfly.likelihoods.noise import SAMPLES
from bayesfly.likelihoods.outputs import Outputs
from bayesfly.likelihoods.prediction import DeferredPrediction, Prediction
from bayesfly.models.structure import placement, unwrapped
from bayesfly.models.training_state import training_state
from bayesfly.ood.scoring import StepScorer


class Learner(Trainer):
    """Trains a model in place, a stream or a step at a time.

    A run repeats bit for bit on the same engine, device and thread count, however the stream is
    cut into calls. A new learner goes on from the model's last one, as `fit_stream` does.

    Args:
        model: Any ``nn.Module`` that maps rows to (rows, outputs).
        rule: A rule's name, or a `Rule`. None is the model's own: ``"mesu"`` for Gaussian layers,
            ``"exact"`` for conjugate heads, else ``"sgd"``, with rehearsal of absent classes.
        batch_size: The default of `fit`.
        samples: Draws from the posterior at each step. By default 10 for linear layers and fly
            heads, where they are almost free, and 1 for other modules.
        likelihood: ``"categorical"``, ``"bernoulli"``, ``"gaussian"``, or a `Likelihood`. None
            keeps the model's.
        noise: In regression, the targets' standard deviation. By default it is learned.
        seed: Keys the noise. By default it is drawn from torch's generator.
        engine: ``"auto"``, ``"fused"`` or ``"autograd"``.
        on_bad: The default of `fit`.
        budget: The share of the labels to learn from. The rows that the model is least sure of are
            chosen as they pass, and the others' labels are never read.
        replay: ``"gaussian"``, ``"reservoir"``, ``"der++"``, or a `Replay`: rows to rehearse beside
            the stream's, so that old classes are kept. False is none.
        **rule_options: The rule's hyper-parameters, such as ``N`` or ``lr``.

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
        samples: int | None = None,
        likelihood: likelihoods.Choice = None,
        noise: float | None = None,
        seed: int | None = None,
        engine: str | None = None,
        on_bad: str | None = None,
        budget: float | None = None,
        replay: replays.Choice = None,
        **rule_options: Any,
    ) -> None:
        module = unwrapped(model)
        placement(module)
        training = training_state(module)
        with training.lock:
            given: dict[str, Any] = {"batch_size": batch_size, "samples": samples, "seed": seed}
            given |= {"engine": engine, "on_bad": on_bad}
            state = _continued(module, rule, rule_options, given, budget, replay)
            if likelihood is not None or noise is not None:
                state.likelihood = likelihoods.resolve(likelihood, noise, state.likelihood)
            self._start(model, state)
            closed_form = self._bind().model.structure.closed_form
            if closed_form and any(p.requires_grad for p in module.parameters()):
                checks.warn(
                    "This head learns in closed form, so the layers before it stay as they are. "
                    "Freeze them with .requires_grad_(False) to say that you mean it."
                )
            if not training.steps:  # a trained model keeps its own until this learner has taught it
                training.likelihood = state.likelihood

    @classmethod
    def _from_state(cls, model: nn.Module, state: LearnerState) -> Self:
        learner = cls.__new__(cls)
        with training_state(unwrapped(model)).lock:
            learner._start(model, state)
            learner._training.learner = state
        return learner

    def _start(self, model: nn.Module, state: LearnerState) -> None:
        theirs = set(vars(self))  # a subclass may have set some already
        self._model = model
        Trainer.__init__(self, unwrapped(model), state)
        self._own_attributes = {"_own_attributes", *vars(self)} - theirs

    @property
    def model(self) -> nn.Module:
        """The model that is being trained."""
        return self._model

    @property
    def rule(self) -> Rule:
        """The rule, with all its hyper-parameters."""
        return self._state.rule

    @property
    def replay(self) -> Replay | None:
        """The replay, with what it remembers."""
        self._training.settle()
        return None if self._state.rehearsal is None else self._state.rehearsal.replay

    @property
    def seed(self) -> int:
        """With the step's number, this decides all noise."""
        return self._state.settings.seed

    @property
    def steps(self) -> int:
        """Steps that the model has taken, under this learner or earlier ones."""
        return self._training.steps

    @property
    def state(self) -> Slots:
        """The rule's state: for each weight's name, its slots."""
        with self._training.lock:
            return self._bind().slots

    @property
    def position(self) -> int:
        """Samples of the latest stream that lie behind, for ``fit(stream, start=...)``."""
        return self._state.position

    @position.setter
    def position(self, value: int) -> None:
        self._state.position = value

    @property
    def tasks(self) -> int:
        """Task boundaries passed."""
        return self._state.tasks

    @tasks.setter
    def tasks(self, value: int) -> None:
        self._state.tasks = value

    @property
    def extra(self) -> Any:
        """The user's own data from a checkpoint."""
        return self._state.extra

    @extra.setter
    def extra(self, value: Any) -> None:
        self._state.extra = value

    def fit(
        self,
        stream: Any,
        start: int = 0,
        *,
        batch_size: int | None = None,
        epochs: int = 1,
        batched: bool | None = None,
        task: TaskKey = None,
        progress: bool | None = None,
        evaluate: int | str | None = None,
        callback: Callable[["Learner"], object] | None = None,
        every: int | None = None,
        on_bad: str | None = None,
    ) -> FitResult["Learner"]:
        """Learn from a stream, passing over its first ``start`` samples.

        The other arguments are those of `fit_stream`.
        """
        settings, result = self._state.settings, FitResult(self)
        size = settings.batch_size if batch_size is None else batch_size
        on_bad = settings.on_bad if on_bad is None else on_bad
        options = Options(
            start, size, epochs, batched, task, progress, evaluate, callback, every, on_bad
        )
        Run(self, options, result).fit(stream)
        return result

    def step(
        self, x: Any, y: Any, *, task: TaskKey = None, batched: bool | None = None
    ) -> Prediction:
        """Learn from one sample or one batch, and return the prediction made before learning.

        That prediction comes from the training pass itself, and has one row a sample. Bad input
        raises and changes nothing.
        """
        with self._training.lock:
            binding, likelihood = self._bind(), self._state.likelihood
            model, validator, scorer = binding.model, binding.model.validator, StepScorer()
            before, calibration = likelihood._snapshot(), model.calibration()
            batch = None if batched or task is not None else validator.plain_row(x, y, likelihood)
            try:
                batch = batch or validator.clean(
                    validator.pair(x, y, batched, task, likelihood), likelihood
                )
                if len(batch.y) == 1 and type(batch.x) is np.ndarray:
                    steps = self._learn_one(binding, batch, scorer)
                else:
                    steps = self._learn(binding, batch, len(batch.y), scorer=scorer)
                if (outputs := steps.outputs) is None or not steps.done:
                    raise BadRowError(0, OVERFLOW)
            except BadRowError as error:
                raise error.located(0) from None
            if model.encoder is not None:
                outputs = cast(Outputs, model.encoder.finish(batch.x, outputs))
        if calibration is not None or not binding.rule.bayesian:
            outputs = outputs._replace(stochastic=binding.rule.bayesian, calibration=calibration)
        scorer.outputs = outputs
        return DeferredPrediction(
            partial(before._summarise, outputs), outputs.interval_scale, scorer
        )

    def learn(self, batch: Batch, together: bool = False) -> np.ndarray:
        """Learn from a `Batch`, with a step for each row.

        ``together`` tells the adaptive head that a table's labels came at once. Returns whether
        each row's class was predicted before it was learned, or NaN where that is not known.
        """
        with self._training.lock:
            binding, likelihood = self._bind(), self._state.likelihood
            validator, batch = binding.model.validator, binding.model.with_categories(batch)
            try:
                categories = copy.deepcopy(batch.categories)  # a head may hold on to them
                paired = validator.pair(batch.x, batch.y, True, batch.task, likelihood)
                batch = validator.clean(
                    paired._replace(weight=batch.weight, categories=categories), likelihood
                )
                steps = self._learn(binding, batch, 1, together=together)
                if steps.done < len(batch.y):
                    raise BadRowError(steps.done, OVERFLOW)
            except BadRowError as error:
                raise error.located(0) from None
        return steps.scores[:, 1]

    def wants_label(self, x: Any, *, task: TaskKey = None) -> bool | np.ndarray:
        """Whether to spend the ``budget`` on this row's label. For several rows, an array.

        Ask once for each row of a live stream, and give the labels that were wanted to `step`.
        That makes the choices of `fit`. Without a budget, every label is wanted.
        """
        with self._training.lock:
            values, budget = self._label_values(x, task), self._state.budget
            wanted = (
                np.ones(len(values), bool) if budget is None else budget.choose(values, self.seed)
            )
        return bool(wanted[0]) if len(wanted) == 1 else wanted

    def end_task(self, data: Any = None, *, task: TaskKey = None) -> None:
        """Mark a task boundary, for the rules that use one. A scenario does this by itself.

        Args:
            data: The task's samples, in any form of stream. EWC then takes its Fisher from a second
                pass over them, in place of the one that it gathered on the way.
            task: The head that ``data`` belongs to, in a `MultiHead`.
        """
        with self._training.lock:
            binding, squares, state = self._bind(), {}, self._state
            if data is not None and state.rule.needs_fisher:
                batches = map(binding.model.features, self._clean_batches(data, task))
                with self._training.lock.interruptible():
                    squares = fisher.second_pass(binding, batches, task)
            for weights in binding.weights:
                samples, given = state.task_samples[weights.clock], squares.get(weights.leaves[0])
                if samples or given is not None:
                    weights.end_task(samples=samples, grad_squared=given)
            state.task_samples.clear()
            state.tasks += 1
            self._leave_on_model()

    def predict(
        self, x: Any, samples: int = SAMPLES, seed: int | None = None, *, task: TaskKey = None
    ) -> Prediction:
        """`bayesfly.predict` on the model, by default with the learner's seed."""
        samples = checks.count("samples", samples, maximum=MAX_SAMPLES)
        return self._predict(
            x, samples, checks.draw_seed(self.seed if seed is None else seed), task
        )

    def save(self, path: container.FilePath, extra: Any = None) -> None:
        """Write the model and all of the learner's state to one file, for `bayesfly.load`.

        An existing file is replaced in one step, so a crash or a full disk cannot damage it.

        Args:
            path: The file. It is in the safetensors format.
            extra: Any JSON data of your own, such as a place in the stream. It becomes the
                learner's `extra`, which is what later saves store by default.
        """
        if subclasses.describe(type(self)) and (own := vars(self).keys() - self._own_attributes):
            raise TypeError(
                f"a checkpoint would lose the attributes {sorted(own)} of {type(self).__name__}: "
                "keep them in its `extra`, or use pickle"
            )
        with self._training.lock:
            parts.write(path, self._state_dict(extra), self)
            if extra is not None:
                self.extra = extra

    def _state_dict(self, extra: Any) -> State:
        self._training.settle()
        self._bind()  # the rule's state follows a model that has grown
        state = snapshot.state_dict(self._module, self._state)
        return state if extra is None else state | {"extra": extra}

    def __repr__(self) -> str:
        return f"Learner({type(self._model).__name__}, {self.rule.name!r}, steps={self.steps})"


def fit_stream(
    model: nn.Module,
    stream: Any,
    rule: str | Rule | None = None,
    *,
    batch_size: int | None = None,
    epochs: int = 1,
    batched: bool | None = None,
    task: int | str | None = None,
    samples: int | None = None,
    likelihood: likelihoods.Choice = None,
    noise: float | None = None,
    seed: int | None = None,
    engine: str | None = None,
    progress: bool | None = None,
    evaluate: int | str | None = None,
    callback: Callable[[Learner], object] | None = None,
    every: int | None = None,
    on_bad: str | None = None,
    budget: float | None = None,
    replay: replays.Choice = None,
    **rule_options: Any,
) -> FitResult[Learner]:
    """Train ``model`` in place on a stream, in order, on the model's device.

    The model keeps its rule with that rule's options and state, its replay, and ``batch_size``,
    ``samples``, ``seed``, ``engine``, ``on_bad`` and ``budget``. A further call goes on with them,
    exactly as one call would. An argument that is given replaces the kept one.

    Args:
        model: Any ``nn.Module`` that maps rows to (rows, outputs).
        stream: A tuple ``(X, y)`` of arrays, an iterable of ``(x, y)`` samples or batches, or a
            `Scenario`. An iterable's next item is pulled only after the last one is learned.
        rule: A rule's name, or a `Rule`. None is the model's own, with rehearsal of any class
            that stops appearing. A named rule is that rule alone.
        batch_size: Samples a step. By default the size of each item that is yielded, and for
            arrays 1, or 64 under ``"matrix-mesu"``.
        epochs: Passes over the stream, or over each task of a scenario.
        batched: Whether an iterable's items are batches, for when their shapes leave it open.
        task: The head of a `MultiHead`. A scenario picks heads by itself.
        samples: Draws from the posterior at each step, and in a scenario's tests. By default 10,
            but only 1 at each step of a module in which each draw costs a whole pass.
        likelihood: ``"categorical"``, ``"bernoulli"``, ``"gaussian"``, or a `Likelihood`. None
            keeps the model's.
        noise: In regression, the targets' standard deviation. By default it is learned.
        seed: Keys the noise. By default it is drawn from torch's generator.
        engine: ``"auto"``, the default, ``"fused"`` or ``"autograd"``.
        progress: Whether to show a bar. By default, in terminals and notebooks only.
        evaluate: After each task, test the last so many, or ``"all"``. By default all in a scenario
            of up to 20 tasks, else the last five.
        callback: Called with the learner every ``every`` steps, or else at each task's end.
        every: Steps between callbacks.
        on_bad: ``"raise"``, the default, keeps the steps before a bad batch and raises. ``"skip"``
            counts the batch and goes on. Either way that batch changes nothing.
        budget: The share of the labels to learn from. The rows that the model is least sure of are
            chosen as they pass, and the others' labels are never read.
        replay: ``"gaussian"``, ``"reservoir"``, ``"der++"``, or a `Replay`: rows to rehearse beside
            the stream's, so that old classes are kept. False is none.
        **rule_options: The rule's hyper-parameters, such as ``N`` or ``lr``.

    >>> from bayesfly import data, models
    >>> mnist = data.load("mnist", sample=True)
    >>> model = models.BayesianMLP([784, 50, 10], seed=0)
    >>> result = fit_stream(model, mnist.train, rule="mesu", N=300000, seed=0)
    >>> result.steps, result.engine
    (4000, 'fused')
    """
    learner = Learner(
        model,
        rule,
        batch_size=batch_size,
        samples=samples,
        likelihood=likelihood,
        noise=noise,
        seed=seed,
        engine=engine,
        on_bad=on_bad,
        budget=budget,
        replay=replay,
        **rule_options,
    )
    result = learner.fit(
        stream,
        epochs=epochs,
        batched=batched,
        task=task,
        progress=progress,
        evaluate=evaluate,
        callback=callback,
        every=every,
    )
    if learner.rule.needs_boundaries and not learner.tasks:
        checks.warn(
            f"The rule {learner.rule.name!r} acts at task boundaries, and this stream had none. "
            "Pass a data.Scenario, or call result.learner.end_task()."
        )
    return result


def _continued(
    model: nn.Module,
    rule: str | Rule | None,
    options: Mapping[str, Any],
    settings: Mapping[str, Any],
    budget: float | None,
    replay: replays.Choice,
) -> LearnerState:
    """A new learner's state. What is None, in ``settings`` too, is the model's or the default."""
    kept: LearnerState | None = training_state(model).learner
    same_rule = kept is not None and rule in (None, kept.rule.name)
    chosen = rules.resolve(kept.rule if kept and same_rule else rule, options, model)
    given = {name: value for name, value in settings.items() if value is not None}
    if kept is None:
        base = Settings(None, None, checks.draw_seed(given.get("seed")), "auto", "raise", True)
    else:
        base = kept.settings
    is_default = base.rule_is_default and rule is None
    state = LearnerState(
        chosen,
        training_state(model).likelihood,
        dataclasses.replace(base, **given, rule_is_default=is_default),
    )
    if kept is not None:
        state.tasks, state.budget, state.rehearsal = kept.tasks, kept.budget, kept.rehearsal
        if type(chosen) is type(kept.rule):
            state.slots, state.task_samples = kept.slots, kept.task_samples.copy()
    elif is_default and Rehearsal.suits(prepare(model)):
        state.rehearsal = Rehearsal(AutomaticReplay())
    if budget is not None and (state.budget is None or state.budget.share != budget):
        state.budget = Budget(budget)

    present = None if state.rehearsal is None else state.rehearsal.replay
    if base.rule_is_default and not is_default and replay is None:
        replay = False if isinstance(present, AutomaticReplay) else None
    if replay is not None and (wanted := replays.resolve(replay, present)) is not present:
        state.rehearsal = None if wanted is None else Rehearsal(wanted)
    return state
