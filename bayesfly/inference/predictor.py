"""Prediction with uncertainty, for any model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bayesfly import _checks
from bayesfly._inputs import BadRowError, Inputs
from bayesfly.inference import calling
from bayesfly.inference.engines.codes import encode
from bayesfly.inference.intake import Intake
from bayesfly.inference.noise import draw_logits, stratified_noise
from bayesfly.inference.prediction import Fields, Prediction, summarise
from bayesfly.models.fly import FlyModel
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.heads.conjugate import ConjugateHead
from bayesfly.models.passes import sampling
from bayesfly.models.record import record_of
from bayesfly.models.stack import Stack, as_stack

SAMPLES = 32
_VALUES_AT_ONCE = 2**20


def predict(
    model: nn.Module,
    x: Any,
    samples: int = SAMPLES,
    seed: int | None = None,
    *,
    task: int | str | None = None,
) -> Prediction:
    """Predict, and split the uncertainty into its aleatoric and epistemic parts.

    Every row meets the same draws, so its result does not depend on the rows beside it. The model,
    its modes and torch's random state are left as they were.

    Args:
        model: Any module, trained or not.
        x: Rows, as an array, tensor, list or DataFrame. One sample counts as one row.
        samples: Draws from the posterior.
        seed: Fixes the draws. By default it is the seed last given to ``torch.manual_seed``.
        task: The head of a `MultiHead`.

    >>> from bayesfly.models import BayesianMLP
    >>> result = predict(BayesianMLP([4, 16, 3]), np.ones((5, 4)))
    >>> result.probs.shape, result.epistemic.shape
    ((5, 3), (5,))
    """
    samples = _checks.count("samples", samples)
    seed = _checks.draw_seed(torch.initial_seed() if seed is None else seed)
    intake = Intake(model)
    rows, width = intake.rows(x, task)
    chunk, summarise_chunk = _predictor(model, samples, seed, task)
    parts = []
    with calling.evaluating(model), torch.no_grad():
        for start in range(0, len(rows), chunk):
            try:
                parts.append(summarise_chunk(intake.clean_rows(rows[start : start + chunk])))
            except BadRowError as error:
                raise error.located(start) from None
    if not parts:
        parts.append(summarise(np.zeros((1, 0, width)), noise_of(model), True))
    return Prediction({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})


def noise_of(model: nn.Module) -> np.ndarray | None:
    """A copy of each output's noise variance in regression, else None."""
    record = record_of(model)
    return record.noise[1:].copy() if record.likelihood == "gaussian" else None


def _predictor(
    model: nn.Module, samples: int, seed: int, task: int | str | None
) -> tuple[int, Callable[[Inputs], Fields]]:
    """How many rows to take at once, and the function that predicts them."""
    if isinstance(model, FlyModel) and isinstance(head := model.head, ConjugateHead):

        def through_head(x: Inputs) -> Fields:
            belief = head.belief(*encode(model.expansion, x).on_host())
            return summarise(draw_logits(belief, samples, seed), None, True, belief.novelty)

        return min(max(4 * _VALUES_AT_ONCE // (samples * model.n_classes), 16), 1024), through_head

    device, dtype = calling.placement(model)
    stack = as_stack(model)
    stochastic = any(isinstance(m, GaussianParameter) and m.stochastic for m in model.modules())
    samples = samples if stochastic else 1

    def through_stack(stack: Stack, x: Inputs) -> Tensor:
        layers = iter(range(len(stack.layers)))
        rows = (
            encode(stack.expansion, x) if stack.expansion else calling.to_device(x, device, dtype)
        )
        return stack.sample(
            rows,
            lambda mean: stratified_noise(samples, mean.shape[-1], seed, next(layers)).to(mean),
        )

    def through_module(x: Inputs) -> Tensor:
        outputs = []
        with calling.own_randomness(device) as reseed:
            for sample in range(samples):
                reseed(seed, -1 - sample)
                with sampling(stochastic, local=False):
                    outputs.append(calling.call(model, calling.to_device(x, device, dtype), task))
        return torch.stack(outputs)

    def predict_chunk(x: Inputs) -> Fields:
        found = through_stack(stack, x) if isinstance(stack, Stack) else through_module(x)
        outputs = found.numpy(force=True)
        if not np.isfinite(outputs).all():
            row = int(np.isfinite(outputs).all(axis=(0, 2)).argmin())
            raise BadRowError(row, "gives an output that is not finite: is its scale too large?")
        return summarise(outputs, noise_of(model), stochastic)

    if isinstance(stack, str):
        return 256, predict_chunk
    widest = max(layer.module.out_features for layer in stack.layers)
    return min(max(_VALUES_AT_ONCE // (samples * widest), 16), 2048), predict_chunk
