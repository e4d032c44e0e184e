"""Real targets under Gaussian noise."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from bayesfly.common import checks
from bayesfly.common.batch import (
    Shape,
    clean_numbers,
)
from bayesfly.common.numerics import next_noise
from bayesfly.likelihoods.base import Likelihood, moment_fields, reshaped, variance_of_draws
from bayesfly.likelihoods.outputs import Outputs
from bayesfly.likelihoods.prediction import Fields, Prediction


class Gaussian(Likelihood):
    """``y ~ N(output, noise^2)``.

    The state is the number of rows that the noise estimate has seen, which is infinite if the
    noise was given, and then each output's noise variance. Pixels or tokens share one.
    """

    name = "gaussian"
    _losses = ("gaussian",)
    _needs_standard_targets = True
    _is_quadratic = True

    def __init__(self, noise: float | None = None) -> None:
        if noise is None:
            self.state = np.array([0.0, 1.0])
        else:
            self.state = np.array([math.inf, checks.positive("noise", noise) ** 2])
        self._device_state: Tensor | None = None

    @property
    def noise(self) -> float | None:
        """The standard deviation that was given, or None if it is learned."""
        return None if math.isfinite(self.state[0]) else math.sqrt(self.state[1])

    def distribution(self, outputs: Tensor) -> Distribution:
        return Normal(outputs, self._variances(outputs).to(outputs.dtype).sqrt())

    def nll(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (
            ((outputs - y) ** 2 / (2 * self._variances(outputs).to(outputs.dtype)))
            .flatten(2)
            .sum(2)
        )

    def _score(self, outputs: Tensor, y: Tensor) -> Tensor:
        variance = self._variances(outputs) + outputs.var(0, correction=0)
        loss = ((2 * math.pi * variance).log() + (outputs.mean(0) - y) ** 2 / variance).sum() / 2
        loss = loss / self._positions(y)
        return torch.stack([loss, torch.full_like(loss, math.nan)])

    def _shape_targets(self, y: np.ndarray, outputs: Shape) -> np.ndarray:
        return reshaped(y, outputs)

    def _clean_targets(self, y: np.ndarray, outputs: Shape, dtype: type) -> np.ndarray:
        return clean_numbers(y, dtype, "target")

    def _summarise(self, outputs: Outputs) -> Fields:
        belief, noise = outputs.belief, self._widened(_noises(outputs.draws.shape[2:]))[1:]
        if belief is None:
            draws = outputs.draws.astype(np.float64)
            mean, epistemic = draws.mean(0), variance_of_draws(draws)
        else:
            mean = belief.mean.astype(np.float64)
            epistemic = np.broadcast_to(belief.deviation, mean.shape).astype(np.float64) ** 2
            noise = noise if belief.noise is None else belief.noise
        fields = moment_fields(mean, np.broadcast_to(noise, mean.shape).astype(float), epistemic)
        return fields if outputs.novelty is None else fields | {"novelty": outputs.novelty}

    def _curvature_draw(self, outputs: Tensor, y: Tensor) -> Tensor:
        # Signs give each row just its curvature, where normal noise would give it on average.
        return torch.randn_like(outputs).sign() * self._variances(outputs[None]).to(outputs).rsqrt()

    def _begin(self, y: np.ndarray, outputs: Shape) -> None:
        self.state = self._widened(_noises(outputs))

    @contextmanager
    def _on_device(self, device: torch.device) -> Iterator[None]:
        self._device_state = torch.tensor(self.state, dtype=checks.widest_float(device)).to(device)
        try:
            yield
        finally:
            self.state = self._device_state.numpy(force=True).astype(np.float64)
            self._device_state = None

    def _observe(self, outputs: Tensor, y: Tensor, healthy: Tensor) -> None:
        state = self._device_state
        if self.noise is None and state is not None:
            seen, error = state[:1], ((outputs.mean(0) - y) ** 2).mean(0)
            error = error if error.ndim == 1 else error.mean()
            new = torch.cat([seen + len(y), next_noise(state[1:], error, seen, len(y))])
            self._device_state = torch.where(healthy, new, state)

    @property
    def _estimates_errors(self) -> bool:
        return self.noise is None

    def _standard_errors(self, outputs: Tensor, y: Tensor) -> Tensor:
        variance = self._variances(outputs) + outputs.var(0, correction=0)
        return (outputs.mean(0) - y).abs() / variance.sqrt()

    @contextmanager
    def _holding_state(self) -> Iterator[None]:
        seen, self.state[0] = self.state[0], math.inf
        try:
            yield
        finally:
            self.state[0] = seen

    @contextmanager
    def _in_units(self, gain: np.ndarray) -> Iterator[None]:
        self.state[1:] *= gain.astype(float) ** 2
        try:
            yield
        finally:
            self.state[1:] /= gain.astype(float) ** 2

    def _restart(self, gain: np.ndarray) -> None:
        if self.noise is None:
            self.state = np.r_[0, gain**-2.0]

    def _refit(self, tested: Sequence[tuple[Prediction, np.ndarray]]) -> np.ndarray:
        width = len(self.state) - 1
        errors = np.concatenate([p.mean.ravel() - y.ravel() for p, y in tested]).reshape(-1, width)
        epistemic = np.concatenate([p.epistemic.ravel() for p, _ in tested]).reshape(-1, width)
        self.state = np.r_[max(self.state[0], len(errors)), np.square(errors).mean(0) + 1e-20]
        return (np.abs(errors) / np.sqrt(self.state[1:] + epistemic)).ravel()

    def _variances(self, outputs: Tensor) -> Tensor:
        if self._device_state is not None:
            return self._device_state[1:]
        return outputs.new_tensor(
            self._widened(1 if len(self.state) == 2 else outputs.shape[-1])[1:]
        )

    def _widened(self, outputs: int) -> np.ndarray:
        """The state with one variance an output. New outputs start from the last one's."""
        missing = 1 + outputs - len(self.state)
        if not missing:
            return self.state
        return np.pad(self.state[: 1 + outputs], (0, max(missing, 0)), mode="edge")


def _noises(outputs: Shape) -> int:
    return outputs[0] if len(outputs) == 1 else 1
