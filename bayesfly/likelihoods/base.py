"""Likelihoods: the loss that training descends, and the score of a prediction."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesfly.common import checks
from bayesfly.models.record import Record

NAMES = ("categorical", "gaussian")
LEAST_PROBABILITY = 1e-30  # keeps the reported loss of a confident mistake finite


def configure(record: Record, likelihood: str | None, noise: float | None) -> None:
    """Set a model's likelihood. With both arguments None, it keeps the one that it has."""
    name = record.likelihood if likelihood is None else likelihood
    checks.one_of("likelihood", name, NAMES)
    if noise is not None and name != "gaussian":
        raise ValueError(
            "noise= is the targets' standard deviation: it needs likelihood='gaussian'"
        )
    if noise is not None:
        record.noise = np.array([math.inf, checks.positive("noise", noise) ** 2])
    elif name != record.likelihood:
        record.noise = np.array([0.0, 1.0] if name == "gaussian" else [])
    record.likelihood = name


def widen_noise(record: Record, outputs: int) -> None:
    """Give each of the model's outputs a noise variance of its own."""
    missing = 1 + outputs - len(record.noise)
    if record.likelihood == "gaussian" and missing:
        record.noise = np.pad(record.noise[: 1 + outputs], (0, max(missing, 0)), mode="edge")


def next_noise(variance: Any, squared_error: Any, seen: Any, rows: int) -> Any:
    """A running mean of the squared errors made before learning.

    It leans on the latest quarter of the stream, so that the untrained model's errors fade fast,
    and on no more than the last 2,000 rows or so, so that it follows drift.
    """
    memory = 1 / (4 / (seen + 40) + 1 / 2000)
    return (memory * variance + rows * (squared_error + 1e-20)) / (memory + rows)


class OnDevice(ABC):
    """A likelihood over outputs of shape (samples, rows, width), for the autograd engine."""

    @abstractmethod
    def nll(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The negative log-likelihood, up to a constant, (samples, rows)."""

    @abstractmethod
    def score(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The predictive distribution's summed loss, and its number of hits."""

    def observe(self, outputs: Tensor, y: Tensor, healthy: Tensor) -> None:  # noqa: B027
        """Update the likelihood's own estimates after a step."""

    def store(self, record: Record) -> None:  # noqa: B027
        """Write those estimates back to the model's record."""


class _Categorical(OnDevice):
    def nll(self, outputs: Tensor, y: Tensor) -> Tensor:
        labels = y.expand(outputs.shape[:2])[..., None]
        return -outputs.log_softmax(2).gather(2, labels)[..., 0]

    def score(self, outputs: Tensor, y: Tensor) -> Tensor:
        probs = outputs.softmax(2).mean(0)
        loss = -probs.gather(1, y[:, None]).clamp_min(LEAST_PROBABILITY).log().sum()
        return torch.stack([loss, (probs.argmax(1) == y).sum()])


class _Gaussian(OnDevice):
    def __init__(self, noise: np.ndarray, device: torch.device) -> None:
        self._learned = math.isfinite(noise[0])
        self._noise = torch.tensor(noise, device=device)

    def nll(self, outputs: Tensor, y: Tensor) -> Tensor:
        return ((outputs - y) ** 2 / (2 * self._noise[1:].to(outputs.dtype))).sum(2)

    def score(self, outputs: Tensor, y: Tensor) -> Tensor:
        variance = self._noise[1:] + outputs.var(0, correction=0)
        loss = ((2 * math.pi * variance).log() + (outputs.mean(0) - y) ** 2 / variance).sum() / 2
        return torch.stack([loss, torch.zeros_like(loss)])

    def observe(self, outputs: Tensor, y: Tensor, healthy: Tensor) -> None:
        if self._learned:
            seen, error = self._noise[:1], ((outputs.mean(0) - y) ** 2).mean(0)
            new = torch.cat([seen + len(y), next_noise(self._noise[1:], error, seen, len(y))])
            self._noise = torch.where(healthy, new, self._noise)

    def store(self, record: Record) -> None:
        record.noise = self._noise.numpy(force=True)


def on_device(record: Record, device: torch.device) -> OnDevice:
    return _Gaussian(record.noise, device) if record.likelihood == "gaussian" else _Categorical()
