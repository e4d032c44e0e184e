"""Give a network that was trained elsewhere what training here would have left on it."""

import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from bayesfly.common import checks
from bayesfly.common.inputs import TaskKey
from bayesfly.inference.engines.base import Block
from bayesfly.inference.engines.laplace import Laplace
from bayesfly.inference.prepared.familiarity import rows_in_one_pass
from bayesfly.inference.prepared.intake import Rows
from bayesfly.inference.rules.base import Rule
from bayesfly.inference.training import streams
from bayesfly.inference.training.calibration import calibrate
from bayesfly.inference.training.glimpse import remember
from bayesfly.inference.training.held_out import HeldOut
from bayesfly.inference.training.learner import Learner
from bayesfly.inference.training.result import FitResult
from bayesfly.inference.training.trainer import Trainer
from bayesfly.likelihoods import registry as likelihoods

_ROWS_AT_ONCE, _LEAST_PASSES = 128, 64


def fit_posterior(
    model: nn.Module,
    stream: Any,
    rule: str | Rule | None = None,
    *,
    batch_size: int | None = None,
    strength: float = 1.0,
    task: int | str | None = None,
    likelihood: likelihoods.Choice = None,
    noise: float | None = None,
    seed: int | None = None,
    **rule_options: Any,
) -> FitResult[Learner]:
    """In one pass, learn a trained model's spread, its calibration and what is familiar to it.

    The means stay as they are. Each sigma narrows by the weight's Fisher information, so that
    `fit_stream` then spares what the model knows. With no rule named, it also rehearses made-up
    rows like these. A model without Gaussian layers gets all but the spread.

    Args:
        model: From `bayesianize`, or any model that your own loop has trained.
        stream: Rows like those it was trained on, in any form that `fit_stream` takes. If it knows
            its training rows by heart, give it others: those tell nothing of its errors.
        rule: The rule that later calls go on with, as are ``batch_size``, ``seed`` and the options.
        batch_size: The samples of a step in those calls.
        strength: The weight of the Fisher information. More keeps more, and learns less.
        task: The head of a `MultiHead`. A scenario picks heads by itself.
        likelihood: As in `fit_stream`.
        noise: In regression, the targets' standard deviation. By default it is measured.
        seed: Keys the noise. By default it is drawn from torch's generator.

    >>> import bayesfly
    >>> x = np.random.default_rng(0).standard_normal((500, 4))
    >>> model = bayesfly.models.bayesianize(nn.Linear(4, 2))
    >>> result = fit_posterior(model, (x, bayesfly.predict(model, x).labels), seed=0)
    >>> bool(bayesfly.predict(model, [9.0, 9.0, 9.0, 9.0]).ood_score > 0.95)
    True
    """
    began, strength = time.perf_counter(), checks.real("strength", strength, low=0)
    options: dict[str, Any] = {"likelihood": likelihood, "noise": noise, "seed": seed}
    learner = Learner(model, rule, batch_size=batch_size, **options | rule_options)
    trainer, result = learner.trainer, FitResult(learner, "autograd")
    state = trainer.state
    with trainer.lock:
        binding, held = trainer.engines().binding, []
        prepared, laplace = binding.prepared, Laplace(binding, state.likelihood, learner.seed)
        for part, head in streams.parts(stream, task, state.model):
            held.append(HeldOut(1 / 5, total := streams.length(part)))
            for rows in _batches(trainer, part, head, total):
                x, y = prepared.features(rows.x), rows.y
                prepared.check_learning(state.likelihood, rows)
                state.likelihood._begin(y, rows.outputs)
                probs = laplace.add(x, y, rows.task)
                prepared.record.columns = prepared.record.columns or rows.columns
                if (rest := np.flatnonzero(~held[-1].take(rows, state.likelihood))).size:
                    block = Block(x[rest], y[rest], 1, probs=None if probs is None else probs[rest])
                    read = prepared.reader.rows(block.x, rows.task)
                    window = learner.rule.window * (batch_size or 1)
                    remember(prepared, read, block, rows.outputs, window)
                    if state.rehearsal is not None:
                        state.rehearsal.remember_past(block, rows.outputs[0], window, learner.seed)
                result.samples += len(y)
        laplace.narrow(strength)
        trainer.leave_on_model()
        if parts := [rows for own in held for rows in own.parts]:
            calibrate(prepared, state.likelihood, parts, learner.seed)
    result.seconds = time.perf_counter() - began
    return result


def _batches(trainer: Trainer, stream: Any, task: TaskKey, total: int | None) -> Iterator[Rows]:
    """Enough of them for the Fisher's estimate, which has one draw a batch."""
    most = min(_ROWS_AT_ONCE, math.ceil((total or 32 * _LEAST_PASSES) / _LEAST_PASSES))
    for rows in trainer.clean_blocks(stream, task):
        size = min(most, rows_in_one_pass(rows.x))
        yield from (rows.part(start, start + size) for start in range(0, len(rows.y), size))
