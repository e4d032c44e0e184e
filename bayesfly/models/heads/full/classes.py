"""The full head's posterior over classes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesfly.likelihoods.outputs import Belief
from bayesfly.models.heads.base import CodeBlock
from bayesfly.models.heads.full import factoring
from bayesfly.models.heads.full.drawn import DrawnReadout
from bayesfly.models.heads.full.link import Evidence, Link, fit_link
from bayesfly.models.heads.full.solution import Solution

# A softmax is the chance of the largest score under Gumbel noise of this deviation. So one
# deviation of the regression's noise is worth this much in a logit.
_GUMBEL = math.pi / math.sqrt(6)


class Classes(NamedTuple):
    """Reads a solution as a classifier, given the stored total of each class at that moment."""

    totals: np.ndarray
    seen: Evidence
    balanced: bool
    prior: float

    @property
    def columns(self) -> int:
        return len(self.totals)

    def labels(self, solution: Solution, code: CodeBlock) -> np.ndarray:
        """They can be had much sooner than a whole belief."""
        from bayesfly.kernels.heads import products

        scores = products.times_matrix(code.cells, code.values, solution.quick_mean())
        return _labels(scores, self._scales())

    def means(self, solution: Solution, code: CodeBlock) -> np.ndarray:
        return _softmax(self._logits(solution, code, None))

    def belief(
        self, solution: Solution, code: CodeBlock, labels: Callable[[], np.ndarray] | None = None
    ) -> Belief:
        spread = solution.spread(code.cells, code.values).clip(0) * self.seen.unit
        logits = self._logits(solution, code, None if labels is None else labels())
        # A blank code says nothing, so it is as unfamiliar as a code can be.
        novelty = np.where(code.values.any(axis=1), spread, 1 / self.prior).astype(np.float32)
        deviation = (_GUMBEL * np.sqrt(spread)[:, None]).astype(np.float32)
        return Belief(logits, deviation, novelty, _softmax(logits))

    def _logits(self, solution: Solution, code: CodeBlock, labels: np.ndarray | None) -> np.ndarray:
        """Rounded, since a fresh solve and rank-one updates differ in float64's last digits."""
        from bayesfly.kernels.heads import products

        scales = self._scales()
        scores = products.times_matrix(code.cells, code.values, solution.mean)
        link = fit_link(solution, self.totals, scales, self.seen)
        labels = _labels(scores, scales) if labels is None else labels
        return link.logits(scores, labels).astype(np.float32)

    def draw(self, solution: Solution, root: np.ndarray, rng: np.random.Generator) -> DrawnReadout:
        """Logits with the mean and the deviation of `belief`, correlated as the posterior says."""
        noise = factoring.correlate(root, rng.standard_normal(solution.mean.shape))
        weights = np.hstack([solution.mean, _GUMBEL * math.sqrt(self.seen.unit) * noise])
        link = fit_link(solution, self.totals, self._scales(), self.seen)
        noisy = _NoisyLink(link, self._scales())
        return DrawnReadout(weights, np.zeros(2 * self.columns), self.columns, noisy)

    def _scales(self) -> np.ndarray:
        from bayesfly.kernels.heads import products

        return products.class_scales(self.totals, self.seen.unit, self.balanced) * self.seen.unit


@dataclass(frozen=True)
class _NoisyLink:
    """From scores and their noise, side by side, to logits."""

    link: Link
    scales: np.ndarray

    def __call__(self, both: Tensor) -> Tensor:
        scores, noise = np.hsplit(both.numpy(force=True).reshape(-1, both.shape[-1]), 2)
        logits = self.link.logits(scores, _labels(scores, self.scales)) + noise
        return torch.from_numpy(logits).to(both).reshape(*both.shape[:-1], len(self.scales))


def _softmax(logits: np.ndarray) -> np.ndarray:
    """SciPy's takes longer than all else that a single row needs."""
    odds = np.exp(logits - logits.max(axis=1, keepdims=True).astype(float))
    return odds / odds.sum(axis=1, keepdims=True)


def _labels(scores: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return (scores * scales).astype(np.float32).argmax(axis=1)
