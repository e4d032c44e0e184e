"""Signs of lost plasticity, read off a model as it learns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from bayesfly.common import checks
from bayesfly.evaluation._arrays import joined
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.modes import evaluating
from bayesfly.models.passes import sampling
from bayesfly.models.structure import gaussians


def average_online_accuracy(result: Any) -> np.ndarray:
    """The predict-then-learn accuracy on each task of a `FitResult`, or on its whole stream."""
    return np.array(result.online_accuracy or [result.accuracy])


def dormant_units(model: nn.Module, x: Any, threshold: float = 0.01) -> float:
    """The fraction of ReLU units whose mean activation on ``x`` is below ``threshold``.

    The units of a convolution are its channels. Gaussian layers use their means.

    >>> model = nn.Sequential(nn.Identity(), nn.ReLU())
    >>> dormant_units(model, [[1.0, -1.0], [0.5, 0.0]])
    0.5
    """
    means: list[torch.Tensor] = []

    def measure(module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        by_unit = output.movedim(1 if output.ndim == 4 else -1, 0)
        means.append(by_unit.flatten(1).abs().mean(1))

    rows = torch.tensor(checks.as_array(x)).to(next(model.parameters(), torch.zeros(())))
    hooks = [m.register_forward_hook(measure) for m in model.modules() if isinstance(m, nn.ReLU)]
    if not hooks:
        raise ValueError("the model has no nn.ReLU module, so it has no units to measure")
    first = next(m for m in model.modules() if m is not model)
    flat = rows.ndim > 2 and rows[0].numel() == getattr(first, "in_features", None)
    try:
        with evaluating(model), torch.no_grad(), sampling(False):
            model(rows.flatten(1) if flat else rows)
    finally:
        for hook in hooks:
            hook.remove()
    return float((torch.cat(means) < threshold).float().mean())


def stable_rank(matrix: Any, delta: float = 0.01) -> int:
    """The fewest singular values that make up 1 - ``delta`` of their sum.

    ``matrix`` is a weight, a layer that has one, or activations with one row a sample.

    >>> stable_rank(np.diag([5.0, 4.0, 0.01]))
    2
    """
    values = checks.as_array(getattr(matrix, "weight", matrix))
    values = joined(values.reshape(len(values), -1), "matrix", 2)
    sums = np.linalg.svd(values, compute_uv=False).cumsum()
    wanted = (1 - checks.real("delta", delta, 0, 1)) * sums[-1]
    return int(np.searchsorted(sums, wanted)) + 1 if sums[-1] else 0


def weight_magnitude(model: nn.Module) -> float:
    """The mean absolute value of the trainable weights. Of Gaussians, the means count."""
    spreads = {id(g.sigma) for g in model.modules() if isinstance(g, GaussianParameter)}
    weights = [w.detach() for w in model.parameters() if w.requires_grad and id(w) not in spreads]
    if not weights:
        raise ValueError("the model has no trainable weights")
    return sum(float(w.abs().sum()) for w in weights) / sum(w.numel() for w in weights)


class SigmaTracker:
    """A callback that records the mean sigma of each Gaussian parameter.

    Beyond ``capacity`` points it drops every other one and records half as often.

    Attributes:
        steps: The step at each point.
        sigmas: For each parameter's name, its mean sigma at each point.

    >>> import bayesfly
    >>> model, tracker = bayesfly.models.BayesianMLP([2, 2]), SigmaTracker()
    >>> _ = bayesfly.fit_stream(model, (np.eye(2), [0, 1]), callback=tracker, every=1)
    >>> tracker.steps, list(tracker.sigmas)
    ([1, 2], ['0.weight'])
    """

    def __init__(self, capacity: int = 1024) -> None:
        self._capacity = checks.count("capacity", capacity, minimum=2)
        self._calls, self._stride = 0, 1
        self.steps: list[int] = []
        self.sigmas: dict[str, list[float]] = {}

    def __call__(self, learner: Any) -> None:
        due, self._calls = self._calls % self._stride == 0, self._calls + 1
        if not due:
            return
        found: Mapping[str, GaussianParameter] = gaussians(learner.model)
        if not found:
            raise ValueError("the model has no Gaussian parameters, so it has no sigma to track")
        self.steps.append(learner.steps)
        for name, gaussian in found.items():
            self.sigmas.setdefault(name, []).append(float(gaussian.sigma.detach().mean()))
        if len(self.steps) > self._capacity:
            self.steps, self._stride = self.steps[::2], 2 * self._stride
            self.sigmas = {name: values[::2] for name, values in self.sigmas.items()}
