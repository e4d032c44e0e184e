"""The learner: a model, its rule, and all that must last between calls."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from torch import nn

from bayesfly.common import checks
from bayesfly.common.batch import Batch
from bayesfly.common.inputs import TaskKey
from bayesfly.inference.checkpoint import container, snapshot, subclasses
from bayesfly.inference.engines.weights import Slots
from bayesfly.inference.prepared import calling
from bayesfly.inference.prepared.predict import MAX_SAMPLES, SAMPLES
from bayesfly.inference.prepared.structure import Structure
from bayesfly.inference.replay import registry as replays
from bayesfly.inference.replay.base import Replay
from bayesfly.inference.rules.base import Rule
from bayesfly.inference.training.continuation import continued
from bayesfly.inference.training.result import FitResult
from bayesfly.inference.training.run import Options, Run
from bayesfly.inference.training.state import LearnerState
from bayesfly.inference.training.trainer import Trainer
from bayesfly.likelihoods import registry as likelihoods
from bayesfly.likelihoods.prediction import Prediction
from bayesfly.models.training_state import training_state


class Learner:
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
        budget: The share of the labels to learn from. The rows that the model doubts most are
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
        self._model, inner = model, calling.unwrapped(model)
        calling.placement(inner)
        record = training_state(inner)
        with record.lock:
            given: dict[str, Any] = {"batch_size": batch_size, "samples": samples, "seed": seed}
            given |= {"engine": engine, "on_bad": on_bad}
            chosen = likelihoods.resolve(likelihood, noise, record.likelihood)
            state = continued(inner, rule, rule_options, chosen, given, budget, replay)
            self.trainer = Trainer(state)
            _warn_of_idle_layers(self.trainer.engines().binding.prepared.structure, inner)
            if not record.steps:  # a trained model keeps its own until this learner has taught it
                record.likelihood = chosen

    @classmethod
    def from_state(cls, state: LearnerState, wrapped: nn.Module | None = None) -> Self:
        learner = cls.__new__(cls)
        learner._model = state.model if wrapped is None else wrapped
        learner.trainer = Trainer(state)
        with learner.trainer.lock:
            learner.trainer.engines()
            learner.trainer.record.training = state.training()
        return learner

    @property
    def model(self) -> nn.Module:
        """The model that is being trained."""
        return self._model

    @property
    def rule(self) -> Rule:
        """The rule, with all its hyper-parameters."""
        return self.trainer.state.rule

    @property
    def replay(self) -> Replay | None:
        """The replay, with what it remembers."""
        if (rehearsal := self.trainer.state.rehearsal) is None:
            return None
        with self.trainer.lock:
            rehearsal.catch_up()
        return rehearsal.replay

    @property
    def seed(self) -> int:
        """With the step's number, this decides all noise."""
        return self.trainer.state.settings.seed

    @property
    def steps(self) -> int:
        """Steps that the model has taken, under this learner or earlier ones."""
        return self.trainer.record.steps

    @property
    def state(self) -> Slots:
        """The rule's state: for each weight's name, its slots."""
        with self.trainer.lock:
            return self.trainer.engines().binding.slots

    @property
    def position(self) -> int:
        """Samples of the latest stream that lie behind, for ``fit(stream, start=...)``."""
        return self.trainer.state.position

    @position.setter
    def position(self, value: int) -> None:
        self.trainer.state.position = value

    @property
    def tasks(self) -> int:
        """Task boundaries passed."""
        return self.trainer.state.tasks

    @tasks.setter
    def tasks(self, value: int) -> None:
        self.trainer.state.tasks = value

    @property
    def extra(self) -> Any:
        """The user's own data from a checkpoint."""
        return self.trainer.state.extra

    @extra.setter
    def extra(self, value: Any) -> None:
        self.trainer.state.extra = value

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
        settings, result = self.trainer.state.settings, FitResult(self)
        size = settings.batch_size if batch_size is None else batch_size
        on_bad = settings.on_bad if on_bad is None else on_bad
        options = Options(
            start, size, epochs, batched, task, progress, evaluate, callback, every, on_bad
        )
        Run(self.trainer, options, result).fit(stream)
        return result

    def step(
        self, x: Any, y: Any, *, task: TaskKey = None, batched: bool | None = None
    ) -> Prediction:
        """Learn from one sample or one batch, and return the prediction made before learning.

        That prediction comes from the training pass itself, and has one row a sample. Bad input
        raises and changes nothing.
        """
        return self.trainer.step(x, y, batched, task)

    def learn(self, batch: Batch, together: bool = False) -> np.ndarray:
        """Learn from a `Batch`, with a step for each row.

        ``together`` tells the adaptive head that a table's labels came at once. Returns whether
        each row's class was predicted before it was learned, or NaN where that is not known.
        """
        return self.trainer.learn_batch(batch, together)

    def wants_label(self, x: Any, *, task: TaskKey = None) -> bool | np.ndarray:
        """Whether to spend the ``budget`` on this row's label. For several rows, an array.

        Ask once for each row of a live stream, and give the labels that were wanted to `step`.
        That makes the choices of `fit`. Without a budget, every label is wanted.
        """
        with self.trainer.lock:
            doubts, budget = self.trainer.doubts(x, task), self.trainer.state.budget
            wanted = (
                np.ones(len(doubts), bool) if budget is None else budget.choose(doubts, self.seed)
            )
        return bool(wanted[0]) if len(wanted) == 1 else wanted

    def end_task(self, data: Any = None, *, task: TaskKey = None) -> None:
        """Mark a task boundary, for the rules that use one. A scenario does this by itself.

        Args:
            data: The task's samples, in any form of stream. EWC then takes its Fisher from a second
                pass over them, in place of the one that it gathered on the way.
            task: The head that ``data`` belongs to, in a `MultiHead`.
        """
        self.trainer.end_task(data, task)

    def predict(
        self, x: Any, samples: int = SAMPLES, seed: int | None = None, *, task: TaskKey = None
    ) -> Prediction:
        """`bayesfly.predict` on the model, by default with the learner's seed."""
        samples = checks.count("samples", samples, maximum=MAX_SAMPLES)
        return self.trainer.predict(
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
        if subclasses.describe(type(self)) and (own := vars(self).keys() - {"_model", "trainer"}):
            raise TypeError(
                f"a checkpoint would lose the attributes {sorted(own)} of {type(self).__name__}: "
                "keep them in its `extra`, or use pickle"
            )
        with self.trainer.lock:
            self.trainer.engines()  # the rule's state follows a model that has grown
            contents, tensors = snapshot.take(self.trainer.state, extra)
            container.write(path, contents | {"subclass": subclasses.describe(type(self))}, tensors)
            if extra is not None:
                self.extra = extra

    def __repr__(self) -> str:
        return f"Learner({type(self._model).__name__}, {self.rule.name!r}, steps={self.steps})"


def _warn_of_idle_layers(structure: Structure, model: nn.Module) -> None:
    if structure.learns_itself and any(p.requires_grad for p in model.parameters()):
        checks.warn(
            "This head learns in closed form, so the layers before it stay as they are. "
            "Freeze them with .requires_grad_(False) to say that you mean it."
        )
