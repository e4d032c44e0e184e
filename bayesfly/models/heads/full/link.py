"""From the full head's regression scores to class probabilities, by the sums alone."""

import math
from typing import NamedTuple

import numpy as np

from bayesfly.common.numerics import LABEL_MARGIN
from bayesfly.models.heads.full.solution import Solution

_WEAK_SLOPE, _RARE_SAMPLES = 0.6, 200


class Evidence(NamedTuple):
    """How much a head has seen.

    Attributes:
        unit: The stored weight of one fresh sample.
        total: The stored weight of all samples.
        typical: The weight of a typical remembered sample, over a fresh one's: 1 without
            forgetting, and 1/2 once the stream is longer than its window.
    """

    unit: float
    total: float
    typical: float

    def leverage(self, fitted: float, penalty: float) -> float:
        """The share that a sample has in its own fitted value, on average.

        A code of length 1 that overlaps no other has the most, 1 / (1 + penalty).
        """
        most = self.unit / (self.unit + penalty)
        return min(self.typical * fitted * self.unit / self.total, most, 1 - 1e-6)


class Link(NamedTuple):
    """A regression onto one-hot labels estimates each class's probability, but not within [0, 1].

    With the class frequencies pi, a score f becomes a logit by::

        u     = pi + slope * (f - pi)
        logit = power * log(softness * softplus(u / softness)) + offset

    The first line shrinks scores as far as they are noise. The softplus leaves a large score as it
    is, and bends small and negative ones to just above zero. With a power of 1 the probabilities
    would then be the scores. The power is larger where the labels are easy to predict or many,
    since a linear fit falls short of 1 even where the class is certain. The offset makes scores
    that say nothing give the frequencies.
    """

    frequencies: np.ndarray
    slope: float
    softness: np.ndarray
    power: float
    offset: np.ndarray

    def logits(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Logits (n, classes). Each row's label keeps the lead, so that no decision changes."""
        shrunk = self.frequencies + self.slope * (scores - self.frequencies)
        logits = self.power * _log_softplus(shrunk, self.softness) + self.offset
        if (overtaken := logits.astype(np.float32).argmax(axis=1) != labels).any():
            logits[overtaken, labels[overtaken]] = logits[overtaken].max(axis=1) + LABEL_MARGIN
        return logits


def fit_link(solution: Solution, totals: np.ndarray, scales: np.ndarray, seen: Evidence) -> Link:
    """The link for classes with these stored totals, each to be weighted by its scale.

    The constants were chosen on held-out rows of 57 problems, as ``docs/figures/heads.md`` says.
    """
    counts = totals / seen.unit
    frequencies = (counts + 0.5 / len(counts)) / (counts.sum() + 0.5)
    slope, explained = _cross_validated(solution, totals, seen)
    perplexity = math.exp(-(frequencies * np.log(frequencies)).sum())
    many = max(1 - 2 / perplexity, 0.0)  # 0 for two classes, and nearly 1 for a hundred

    power = 1 + explained + 2.2 * many
    deviations = np.sqrt(np.maximum(frequencies * (1 - frequencies), 1e-24))
    softness = (0.25 + 0.75 * many) * (1 - explained) ** 0.4 * deviations
    to_frequencies = np.log(frequencies) - power * _log_softplus(frequencies, softness)
    offset = (1 - explained) ** (1 / 3) * to_frequencies + np.log(scales)
    return Link(frequencies, slope, softness, power, offset)


def _cross_validated(solution: Solution, totals: np.ndarray, seen: Evidence) -> tuple[float, float]:
    """The slope of the labels on their leave-one-out scores, and the variance that those explain.

    A sample with the leverage h and the fitted score f has the leave-one-out score
    (f - h y) / (1 - h). Generalised cross-validation gives all samples their mean leverage, and the
    moments of those scores then follow from the sums.
    """
    if not seen.total:
        return 0.0, 0.0
    leverage = seen.leverage(solution.fitted, solution.penalty)
    chance = float(np.square(totals / seen.total).sum())  # of two samples sharing their class
    score_label = float(np.einsum("ij,ij", solution.sums, solution.mean)) / seen.total
    shrinkage = (
        solution.penalty * float(np.einsum("ij,ij", solution.mean, solution.mean)) / seen.total
    )
    squared_error = (1 - score_label - shrinkage) / (1 - leverage) ** 2
    covariance = (score_label - leverage) / (1 - leverage) - chance
    label_variance = 1 - chance
    score_variance = squared_error - label_variance + 2 * covariance

    slope = explained = 0.0
    if min(covariance, score_variance, label_variance) > 1e-12:
        slope = min(covariance / score_variance, 1.0)
        explained = min(covariance**2 / (score_variance * label_variance), 0.99)
    # With a few dozen samples of a rare class, a weak signal often looks like none.
    unsure = _RARE_SAMPLES / (_RARE_SAMPLES + label_variance * seen.total / seen.unit)
    slope += unsure * max(_WEAK_SLOPE - slope, 0)
    # The only sample of a class cannot be predicted from the others, so a few samples say little.
    # One imaginary sample a class stands for scores that are unbiased and half right.
    classes = np.count_nonzero(totals)
    prior_share = classes / (classes + seen.total / seen.unit)
    return slope + prior_share * (1 - slope), explained + prior_share * (0.5 - explained)


def _log_softplus(x: np.ndarray, softness: np.ndarray) -> np.ndarray:
    """log(softness * log(1 + exp(x / softness))), which far below zero is linear in x."""
    scaled = x / softness
    bounded = np.maximum(scaled, -30)
    return np.log(softness * np.logaddexp(0, bounded)) + (scaled - bounded)
