"""Prediction with uncertainty, for any model."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.common.inputs import BadRowError, Inputs
from bayesfly.inference.prepared import calling
from bayesfly.inference.prepared.codes import encode, fused_search
from bayesfly.inference.prepared.intake import Intake
from bayesfly.inference.prepared.noise import draw_logits, stratified_noise
from bayesfly.likelihoods.prediction import Outputs, Prediction, summarise
from bayesfly.models.expansion import Code
from bayesfly.models.fly import FlyModel
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.heads.compartments import CompartmentHead
from bayesfly.models.heads.conjugate import ConjugateHead
from bayesfly.models.modes import evaluating
from bayesfly.models.passes import sampling
from bayesfly.models.record import record_of
from bayesfly.models.stack import Dense, Stack, as_stack

SAMPLES = 32
MAX_SAMPLES = 10**6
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
    samples = checks.count("samples", samples, maximum=MAX_SAMPLES)
    seed = checks.draw_seed(torch.initial_seed() if seed is None else seed)
    intake = Intake(model)
    rows, width = intake.rows(x, task)
    stochastic = any(
        isinstance(m, ConjugateHead) or (isinstance(m, GaussianParameter) and m.stochastic)
        for m in model.modules()
    )
    chunk, draw = _sampler(model, samples if stochastic else 1, seed, task)
    noise, parts = noise_of(model), []
    with torch.no_grad():
        for start in range(0, len(rows), chunk):
            try:
                outputs = draw(intake.clean_rows(rows[start : start + chunk]))
                if not np.isfinite(outputs.draws).all():
                    row = int(np.isfinite(outputs.draws).all(axis=(0, 2)).argmin())
                    raise BadRowError(row, "overflows the model's output: is its scale too large?")
            except BadRowError as error:
                raise error.located(start) from None
            parts.append(summarise(outputs, noise, stochastic))
    parts = parts or [summarise(Outputs(np.zeros((1, 0, width))), noise, stochastic)]
    return Prediction({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})


def noise_of(model: nn.Module) -> np.ndarray | None:
    """A copy of each output's noise variance in regression, else None."""
    record = record_of(model)
    return record.noise[1:].copy() if record.likelihood == "gaussian" else None


def _sampler(
    model: nn.Module, samples: int, seed: int, task: int | str | None
) -> tuple[int, Callable[[Inputs], Outputs]]:
    """How many rows to take at once, and the function that draws their outputs."""

    def through_layers(stack: Stack, rows: Tensor | Code) -> np.ndarray:
        layers = itertools.count()

        def noise(mean: Tensor) -> Tensor:
            return stratified_noise(samples, mean.shape[-1], seed, next(layers)).to(mean)

        return stack.sample(rows, noise).numpy(force=True)

    def through_head(model: FlyModel, x: Inputs) -> Outputs:
        code, head = encode(model.expansion, x), model.head
        if isinstance(head, ConjugateHead):
            return draw_logits(head.belief(*code.on_host()), samples, seed)
        if not isinstance(head, CompartmentHead):
            return Outputs(through_layers(Stack(None, (Dense(head),)), code))
        parts = [through_layers(Stack(None, (Dense(part),)), code) for part in head.readouts]
        return Outputs(np.concatenate(parts), weights=head.weights)

    def through_stack(stack: Stack, x: Inputs) -> Outputs:
        rows = (
            encode(stack.expansion, x) if stack.expansion else calling.to_device(x, device, dtype)
        )
        return Outputs(through_layers(stack, rows))

    def through_module(x: Inputs) -> Outputs:
        outputs = []
        with evaluating(model), calling.own_randomness(device) as reseed:
            for sample in range(samples):
                reseed(seed, -1 - sample)
                with sampling(local=False), fused_search():
                    outputs.append(calling.call(model, calling.to_device(x, device, dtype), task))
        return Outputs(torch.stack(outputs).numpy(force=True))

    def rows_for(width: int) -> int:
        return min(max(_VALUES_AT_ONCE // (samples * width), 16), 1024)

    if isinstance(model, FlyModel):
        return rows_for(model.n_classes), functools.partial(through_head, model)
    device, dtype = calling.placement(model)
    if isinstance(stack := as_stack(model), Stack):
        widest = max(layer.module.out_features for layer in stack.layers)
        return rows_for(widest), functools.partial(through_stack, stack)
    return 256, through_module
