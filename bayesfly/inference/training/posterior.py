"""Give a network that was trained elsewhere what training here would have left on it."""

import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from bayesfly.common import checks
from bayesfly.common.batch import Batch, TaskKey
from bayesfly.inference import streams
from bayesfly.inference.backends.binding import window_rows
from bayesfly.inference.backends.laplace import Laplace
from bayesfly.inference.backends.matrix.laplace import MatrixLaplace
from bayesfly.inference.prepared.model import rows_in_one_pass
from bayesfly.inference.rules.base import Rule
from bayesfly.inference.training.held_out import HeldOut, calibrate
from bayesfly.inference.training.learner import Learner
from bayesfly.inference.training.result import FitResult
from bayesfly.likelihoods import registry as likelihoods
from bayesfly.ood.detector import Source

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
    result, state, training = FitResult(learner, "autograd"), learner._state, learner._training
    window = window_rows(learner.rule, batch_size or learner.rule._batch_size)
    with training.lock:
        training.settle()
        binding, held = learner._bind(), []
        kind = MatrixLaplace if learner.rule._has_matrices else Laplace
        prepared, laplace = binding.model, kind(binding, state.likelihood, learner.seed)
        for part, head in streams.parts(stream, task, binding.module):
            held.append(HeldOut(1 / 5, total := streams.length(part)))
            for rows in _batches(learner, part, head, total):
                outputs, batch = prepared.validator.outputs(rows), prepared.features(rows)
                prepared.check_learning(state.likelihood, batch.y, outputs)
                state.likelihood._begin(batch.y, outputs)
                probs = laplace.add(batch)
                training.columns = training.columns or rows.columns
                result.samples += len(rows.y)
                if not (rest := np.flatnonzero(~held[-1].take(rows, lambda clean: clean))).size:
                    continue
                batch, probs = batch.rows(rest), None if probs is None else probs[rest]
                source = Source(outputs, window, prepared.gain, prepared.sketches_features(batch.x))
                if (seen := prepared.sketched(batch)) is not None:
                    training.detector.learn(source, seen, batch.y, probs)
                if state.rehearsal is not None:
                    state.rehearsal.remember_past(batch, probs, outputs[0], window, learner.seed)
        laplace.narrow(strength)
        learner._leave_on_model()
        if parts := [rows for own in held for rows in own.parts]:
            calibrate(prepared, state.likelihood, parts, learner.seed)
    result.seconds = time.perf_counter() - began
    return result


def _batches(learner: Learner, stream: Any, task: TaskKey, total: int | None) -> Iterator[Batch]:
    """Enough of them for the Fisher's estimate, which has one draw a batch."""
    most = min(_ROWS_AT_ONCE, math.ceil((total or 32 * _LEAST_PASSES) / _LEAST_PASSES))
    for rows in learner._clean_batches(stream, task):
        size = min(most, rows_in_one_pass(rows.x))
        yield from (rows.rows(slice(start, start + size)) for start in range(0, len(rows.y), size))
