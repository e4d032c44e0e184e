"""Put rehearsed rows into the steps of real ones, and score the real ones alone."""

import math
import sys
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from bayesfly.common import checks
from bayesfly.common.batch import Batch, are_class_labels
from bayesfly.common.numerics import LEAST_PROBABILITY
from bayesfly.common.state import CheckpointError, State, prefixed, section
from bayesfly.inference.backends.base import Backend, Steps
from bayesfly.inference.backends.binding import Binding, window_rows
from bayesfly.inference.prepared.model import PreparedModel
from bayesfly.inference.replay import registry
from bayesfly.inference.replay.base import Learned, Replay
from bayesfly.likelihoods.base import Likelihood
from bayesfly.likelihoods.outputs import Outputs
from bayesfly.models.multihead import MultiHead

_DRAWS, _CHANCES = 1, 2  # keys of the two streams of random numbers


@dataclass
class Rehearsal:
    """A replay, with the rows that it has drawn for the next few steps.

    Drawing ahead lets a backend take many steps in one call. The rows are drawn when the last
    ones run out, so the result does not depend on how the stream is cut into calls.
    """

    replay: Replay
    drawn: Batch | None = None  # None while the replay rests

    def state_dict(self) -> State:
        replay = self.replay
        options = replay.options() if type(replay) in registry.BUILT_IN.values() else None
        state = {"name": replay.name, "options": options, "seen": replay.seen}
        drawn = {} if self.drawn is None else {"x": self.drawn.x, "y": self.drawn.y}
        return state | prefixed("memory/", replay.memory) | prefixed("drawn/", drawn)

    @classmethod
    def from_state_dict(cls, state: State, replay: Replay | None) -> Self:
        """``replay`` is the user's, which is needed only if it is not built in."""
        name, options, drawn = state["name"], state["options"], section("drawn/", state)
        if replay is not None and replay.name != name:
            raise CheckpointError(f"the checkpoint's replay is {name!r}, and replay= is {replay!r}")
        if options is not None:  # the memory has the sizes of the stored options
            replay = registry.BUILT_IN[name](**options)
        if replay is None:
            raise CheckpointError(
                f"the checkpoint used your own replay {name!r}: pass it as replay="
            )
        replay.seen = checks.count("seen", state["seen"], minimum=0)
        replay.memory = section("memory/", state)
        return cls(replay, Batch(drawn["x"], drawn["y"]) if drawn else None)

    @staticmethod
    def suits(model: PreparedModel) -> bool:
        """Whether the model forgets by gradients, and has one output layer for all rows."""
        return not (model.structure.closed_form or isinstance(model.caller.model(), MultiHead))

    def loss(self, model: PreparedModel, likelihood: Likelihood) -> Likelihood:
        """What the backends are to descend, if this model can rehearse at all."""
        if model.structure.closed_form:
            raise ValueError(
                "this head learns in closed form, under the rule 'exact', and needs no replay"
            )
        if isinstance(model.caller.model(), MultiHead):
            raise ValueError(
                "replay needs one output layer for all rows, and a MultiHead has one a task"
            )
        return self.replay._loss(likelihood)

    def steps_ahead(self, binding: Binding, batch: Batch, steps: Steps) -> int:
        """How many of the steps can be taken at once."""
        count, size = min(len(steps.scores), self._draw(binding, batch, steps)), steps.size
        if count == 1 or (self.drawn is not None and not _scores_from_probs(batch, steps)):
            return 1
        return self.replay._steps_alike(
            batch.y[: count * size], size, window_rows(binding.rule, size)
        )

    def rows_ahead(self, binding: Binding, batch: Batch, steps: Steps) -> int:
        """How many rows like this single one can be learned before the replay has to see them."""
        replay, count = self.replay, self._draw(binding, batch, steps)
        if not replay.seen or not replay.memory:
            return 1
        return (
            count
            if replay._period == 1
            else min(count, replay._period - replay.seen % replay._period)
        )

    def _draw(self, binding: Binding, batch: Batch, steps: Steps) -> int:
        """Draw rows if none are left, and return for how many steps they will do."""
        replay, needed = self.replay, steps.size * self.replay._rehearsed
        if replay._resting:
            self.drawn = None
            return sys.maxsize
        if self.drawn is None or len(self.drawn.y) < needed:
            rows = needed * max(1, min(replay.seen // 8, replay._ahead) // steps.size)
            rng = np.random.default_rng([binding.seed, _DRAWS, replay.seen])
            self.drawn = _checked(replay.draw(rows, rng), rows, batch, steps)
        return len(self.drawn.y) // needed

    def learn(self, backend: Backend, likelihood: Likelihood, batch: Batch, steps: Steps) -> None:
        """Follow each step's rows with drawn ones. The results and any noise are the real rows'."""
        assert self.drawn is not None
        count, size, rows = len(steps.scores), steps.size, len(batch.y) * self.replay._rehearsed
        classes = 0 if steps.probs is None else steps.probs.shape[1]
        real, drawn = self.replay._join_targets(batch.y, self.drawn.y[:rows], classes)
        joined = Batch(
            _interleave(batch.x, self.drawn.x[:rows], count), _interleave(real, drawn, count)
        )
        from_probs, estimates = _scores_from_probs(batch, steps), likelihood.state.copy()
        probs = np.full((len(joined.y), classes), np.nan, np.float32) if from_probs else None
        whole = Steps(
            len(joined.y) // count,
            steps.scores,
            probs,
            keep_outputs=steps.keep_outputs or not from_probs,
        )
        try:
            backend.learn(joined, whole)
        finally:  # a user's module may raise after some steps have been taken
            steps.done = done = whole.done
            self.drawn = self.drawn.rows(slice(done * size * self.replay._rehearsed, None))
            if probs is not None and steps.probs is not None:
                steps.probs[:] = probs.reshape(count, -1, classes)[:, :size].reshape(-1, classes)
        if done and whole.outputs is not None:
            steps.outputs = whole.outputs._replace(draws=whole.outputs.draws[:, :size])
        if done and from_probs and steps.probs is not None:
            steps.scores[:done] = _class_scores(
                steps.probs[: done * size], batch.y[: done * size], done
            )
        elif done and steps.outputs is not None:
            likelihood.state[:] = estimates
            steps.scores[0] = _rescored(steps.outputs, batch.y, steps.probs, likelihood)

    def remember(
        self, batch: Batch, probs: np.ndarray | None, window: float, seed: int, size: int
    ) -> None:
        """Hand the replay rows that were learned in steps of ``size``. ``window`` is in rows."""
        self.replay.remember(self._learned(batch, probs, window, seed, size))
        self.replay.seen += len(batch.y)

    def remember_past(
        self, batch: Batch, probs: np.ndarray | None, classes: int, window: float, seed: int
    ) -> None:
        """Hand the replay rows that the model learned elsewhere."""
        if self.replay._accepts(batch.x, batch.y, classes):
            self.replay._remember_past(self._learned(batch, probs, window, seed, 1), classes)
            self.replay.seen += len(batch.y)

    def _learned(
        self, batch: Batch, probs: np.ndarray | None, window: float, seed: int, size: int
    ) -> Learned:
        seen = self.replay.seen
        chances = np.random.Generator(np.random.PCG64([seed, _CHANCES]).advance(seen))
        return Learned(batch.x, batch.y, seen, chances.random(len(batch.y)), window, probs, size)


def _scores_from_probs(batch: Batch, steps: Steps) -> bool:
    """Whether each row's probabilities tell its score."""
    return steps.probs is not None and are_class_labels(batch.y)


def _checked(drawn: tuple[np.ndarray, np.ndarray], count: int, batch: Batch, steps: Steps) -> Batch:
    """A user's replay may return anything, and the kernels trust what they are given."""
    x, y = map(np.asarray, drawn)
    if x.shape != (count, *batch.x.shape[1:]) or len(y) != count:
        raise ValueError(
            f"the replay was asked for {count} rows of shape {batch.x.shape[1:]}, and drew inputs "
            f"of shape {x.shape} and targets of shape {y.shape}"
        )
    classes = math.inf if steps.probs is None else steps.probs.shape[1]
    if are_class_labels(batch.y) and y.ndim == 1 and not 0 <= y.min() <= y.max() < classes:
        raise ValueError(f"the replay drew a label that is not one of the {classes} classes")
    return Batch(x, y)


def _interleave(real: np.ndarray, drawn: np.ndarray, steps: int) -> np.ndarray:
    parts = [part.reshape(steps, -1, *real.shape[1:]) for part in (real, drawn)]
    return np.concatenate(parts, 1, dtype=real.dtype, casting="unsafe").reshape(-1, *real.shape[1:])


def _class_scores(probs: np.ndarray, y: np.ndarray, steps: int) -> np.ndarray:
    losses = -np.log(np.maximum(probs[np.arange(len(y)), y], LEAST_PROBABILITY), dtype=np.float64)
    return np.column_stack([losses, probs.argmax(1) == y]).reshape(steps, -1, 2).sum(1)


def _rescored(
    outputs: Outputs, y: np.ndarray, probs: np.ndarray | None, likelihood: Likelihood
) -> np.ndarray:
    """One step's score from its real rows' outputs, which the likelihood's estimates also meet."""
    if probs is not None:
        probs[:] = likelihood._summarise(outputs)["probs"]
    draws, targets = torch.tensor(outputs.draws), torch.tensor(y)
    with likelihood._on_device(draws.device):
        score = likelihood._score(draws, targets)
        likelihood._observe(draws, targets, torch.tensor(True))
    return score.double().numpy()
