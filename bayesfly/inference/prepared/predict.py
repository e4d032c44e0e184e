"""Prediction with uncertainty, for any model."""

from typing import Any

import torch
from torch import nn

from bayesfly.common import checks
from bayesfly.common.inputs import TaskKey
from bayesfly.inference.prepared.calling import unwrapped
from bayesfly.inference.prepared.model import prepare
from bayesfly.likelihoods import registry
from bayesfly.likelihoods.prediction import Prediction
from bayesfly.models.training_state import training_state

SAMPLES = 32
MAX_SAMPLES = 10**6


def predict(
    model: nn.Module,
    x: Any,
    samples: int = SAMPLES,
    seed: int | None = None,
    *,
    task: TaskKey = None,
    likelihood: registry.Choice = None,
    noise: float | None = None,
) -> Prediction:
    """Predict, and split the uncertainty into its aleatoric and epistemic parts.

    Every row meets the same draws, so its result does not depend on the rows beside it. The model,
    its modes and torch's random state are left as they were.

    Args:
        model: Any module, trained or not.
        x: Rows, as an array, tensor, list, DataFrame or ``DataLoader``. One sample counts as one
            row. A loader's targets are passed over.
        samples: Draws from the posterior.
        seed: Fixes the draws. By default it is the seed last given to ``torch.manual_seed``.
        task: The head of a `MultiHead`.
        likelihood: How to read the outputs of a model that was trained in your own loop. By
            default it is the one under which the model last learned, or else ``"categorical"``.
        noise: With ``likelihood="gaussian"``, the targets' standard deviation. If the model has not
            learned it, it counts as 1.

    >>> from bayesfly.models import BayesianMLP
    >>> result = predict(BayesianMLP([4, 16, 3]), torch.ones(5, 4))
    >>> result.probs.shape, result.epistemic.shape
    ((5, 3), (5,))
    """
    samples = checks.count("samples", samples, maximum=MAX_SAMPLES)
    seed = checks.draw_seed(torch.initial_seed() if seed is None else seed)
    model = unwrapped(model)
    record = training_state(model)
    with record.lock:
        chosen = registry.resolve(likelihood, noise, record.likelihood)
        prepared = prepare(model)
        return prepared.predict_all(x, samples, seed, task, chosen)
