"""Put rehearsed rows into the steps of real ones, and score the real ones alone."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from bayesfly.common.numerics import LEAST_PROBABILITY
from bayesfly.inference.engines.base import Block, Engine
from bayesfly.inference.prepared.model import PreparedModel
from bayesfly.inference.replay.base import Learned, Replay, are_class_labels
from bayesfly.likelihoods.base import Likelihood
from bayesfly.models.multihead import MultiHead

_DRAWS, _CHANCES = 1, 2  # keys of the two streams of random numbers
_NO_CHANCE = np.zeros(0)


@dataclass
class Rehearsal:
    """A replay, with the rows that it has drawn for the next few steps.

    Drawing ahead lets an engine take many steps in one call. The rows are drawn when the last
    ones run out, so the result does not depend on how the stream is cut into calls.
    """

    replay: Replay
    x: np.ndarray | None = None
    y: np.ndarray | None = None
    _waiting: list[Learned] = field(default_factory=list)

    @staticmethod
    def suits(prepared: PreparedModel) -> bool:
        """Whether the model forgets by gradients, and has one output layer for all rows."""
        return not (
            prepared.structure.learns_itself or isinstance(prepared.caller.model, MultiHead)
        )

    def loss(self, prepared: PreparedModel, likelihood: Likelihood) -> Likelihood:
        """What the engines are to descend, if this model can rehearse at all."""
        head, loss = prepared.structure.head, self.replay._loss(likelihood)
        if prepared.structure.learns_itself:
            raise ValueError(
                "this head learns in closed form, under the rule 'exact', and needs no replay"
            )
        if isinstance(prepared.caller.model, MultiHead):
            raise ValueError(
                "replay needs one output layer for all rows, and a MultiHead has one a task"
            )
        if loss is not likelihood and head is not None and len(head.layers()) > 1:
            raise ValueError(f"replay={self.replay.name!r} needs a head with one compartment")
        return loss

    def steps_ahead(self, engine: Engine, block: Block) -> int:
        """The steps that `run` can take at once. It draws rows if none are left."""
        self.catch_up()
        replay, needed = self.replay, block.batch * self.replay._rehearsed
        steps = len(block.y) // block.batch
        if replay._resting:
            self.x = self.y = None
        else:
            if self.y is None or len(self.y) < needed:
                count = needed * max(1, min(replay.seen // 8, replay._ahead) // block.batch)
                rng = np.random.default_rng([engine.seed, _DRAWS, replay.seen])
                self.x, self.y = _checked(replay.draw(count, rng), count, block)
            steps = min(steps, len(self.y) // needed if _scores_from_probs(engine, block) else 1)
        window = engine.binding.rule.window * block.batch
        return replay._steps_alike(block.y[: steps * block.batch], block.batch, window)

    def note(self, x: np.ndarray, y: np.ndarray, window: float) -> None:
        """Take a single row that was learned at rest. It waits until the rest could end."""
        self._waiting.append(Learned(x, y, 0, _NO_CHANCE, window, None))
        if (self.replay.seen + len(self._waiting)) % self.replay._period == 0:
            self.catch_up()

    def catch_up(self) -> None:
        if waiting := self._waiting:
            x, y = (np.concatenate([row[i] for row in waiting]) for i in range(2))
            self._waiting = []
            self.replay.remember(waiting[0]._replace(x=x, y=y, before=self.replay.seen))
            self.replay.seen += len(y)

    def __getstate__(self) -> dict[str, Any]:
        self.catch_up()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _waiting=[])

    def joined(self, engine: Engine, block: Block) -> Block:
        """Each step's real rows, followed by its rehearsed ones."""
        if self.x is None or self.y is None:
            return block
        assert isinstance(block.x, np.ndarray)
        steps, rows = len(block.y) // block.batch, len(block.y) * self.replay._rehearsed
        classes = 0 if block.probs is None else block.probs.shape[1]
        real, drawn = self.replay._join_targets(block.y, self.y[:rows], classes)
        x, y = _interleave(block.x, self.x[:rows], steps), _interleave(real, drawn, steps)
        from_probs = _scores_from_probs(engine, block)
        probs = np.full((len(y), classes), np.nan, np.float32) if from_probs else None
        keep = block.keep_outputs or not from_probs
        return block._replace(
            x=x, y=y, batch=len(y) // steps, probs=probs, keep_outputs=keep, errors=None
        )

    def run(self, engine: Engine, block: Block, joined: Block, own: Likelihood) -> np.ndarray:
        """Learn from ``joined``. The scores, ``block.probs`` and any noise are the real rows'."""
        record, batch = engine.binding.record, block.batch
        before, estimates = record.steps, own.state.copy()
        try:
            scores = engine.run(joined)
        finally:  # a user's module may raise after some steps have been taken
            done = record.steps - before
            if joined is not block and joined.probs is not None and block.probs is not None:
                by_step = joined.probs.reshape(-1, joined.batch, joined.probs.shape[1])
                block.probs[:] = by_step[:, :batch].reshape(block.probs.shape)
            if done:
                self._remember(engine, block, done * batch)
        if joined is block or not done:
            return scores
        if joined.probs is not None and block.probs is not None:
            return _class_scores(block.probs[: done * batch], block.y[: done * batch], done)
        own.state[:] = estimates
        return _rescored(engine, block, own)

    def remember_past(self, block: Block, classes: int, window: float, seed: int) -> None:
        """Hand the replay rows that the model learned elsewhere."""
        self.catch_up()
        if self.replay._accepts(block.x, block.y, classes):
            self.replay._remember_past(self._learned(block, len(block.y), window, seed), classes)
            self.replay.seen += len(block.y)

    def _remember(self, engine: Engine, block: Block, rows: int) -> None:
        replay, used = self.replay, rows * self.replay._rehearsed
        if self.x is not None and self.y is not None:
            self.x, self.y = self.x[used:], self.y[used:]
        window = engine.binding.rule.window * block.batch
        replay.remember(self._learned(block, rows, window, engine.seed))
        replay.seen += rows

    def _learned(self, block: Block, rows: int, window: float, seed: int) -> Learned:
        seen = self.replay.seen
        chance = np.random.Generator(np.random.PCG64([seed, _CHANCES]).advance(seen)).random(rows)
        probs = None if block.probs is None else block.probs[:rows]
        assert isinstance(block.x, np.ndarray)
        return Learned(block.x[:rows], block.y[:rows], seen, chance, window, probs, block.batch)


def _scores_from_probs(engine: Engine, block: Block) -> bool:
    """Whether each row's probabilities tell its score. A mixture of layers reports none."""
    head = engine.binding.prepared.structure.head
    single = head is None or len(head.layers()) == 1
    return single and block.probs is not None and are_class_labels(block.y)


def _checked(drawn: tuple[np.ndarray, np.ndarray], count: int, block: Block) -> list[np.ndarray]:
    """A user's replay may return anything, and the kernels trust what they are given."""
    x, y = map(np.asarray, drawn)
    assert isinstance(block.x, np.ndarray)
    if x.shape != (count, *block.x.shape[1:]) or len(y) != count:
        raise ValueError(
            f"the replay was asked for {count} rows of shape {block.x.shape[1:]}, and drew inputs "
            f"of shape {x.shape} and targets of shape {y.shape}"
        )
    classes = math.inf if block.probs is None else block.probs.shape[1]
    if are_class_labels(block.y) and y.ndim == 1 and not 0 <= y.min() <= y.max() < classes:
        raise ValueError(f"the replay drew a label that is not one of the {classes} classes")
    return [x, y]


def _interleave(real: np.ndarray, drawn: np.ndarray, steps: int) -> np.ndarray:
    parts = [part.reshape(steps, -1, *real.shape[1:]) for part in (real, drawn)]
    return np.concatenate(parts, 1, dtype=real.dtype, casting="unsafe").reshape(-1, *real.shape[1:])


def _class_scores(probs: np.ndarray, y: np.ndarray, steps: int) -> np.ndarray:
    losses = -np.log(np.maximum(probs[np.arange(len(y)), y], LEAST_PROBABILITY), dtype=np.float64)
    return np.column_stack([losses, probs.argmax(1) == y]).reshape(steps, -1, 2).sum(1)


def _rescored(engine: Engine, block: Block, likelihood: Likelihood) -> np.ndarray:
    """One step's score from its real rows' outputs, which the likelihood's estimates also meet."""
    outputs = engine.outputs()
    real = outputs._replace(draws=outputs.draws[:, : block.batch])
    if block.probs is not None:
        block.probs[:] = likelihood._summarise(real)["probs"]
        if are_class_labels(block.y):
            return _class_scores(block.probs, block.y, 1)
    draws, y = torch.tensor(real.draws), torch.tensor(block.y)
    with likelihood._on_device(draws.device):
        score = likelihood._score(draws, y)
        likelihood._observe(draws, y, torch.tensor(True))
    return score.double().numpy()[None]
