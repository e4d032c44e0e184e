"""The Dirichlet head: every Kenyon cell counts classes, and the active cells vote."""

import math

import numpy as np
import scipy
from torch import Tensor

from bayesfly.common.batch import Batch
from bayesfly.likelihoods.outputs import Belief
from bayesfly.models import codes
from bayesfly.models.expansion import FlyExpansion
from bayesfly.models.heads import on_device
from bayesfly.models.heads.base import CodeBlock, Defaults
from bayesfly.models.heads.conjugate import ClassCountingHead, stored_weights

_POWERS = 2.0 ** np.arange(0, 7.5, 0.5)
_WEIGHTS_APART = 1000


class DirichletHead(ClassCountingHead):
    """A Dirichlet posterior over the classes for each cell, from activity-weighted counts.

    The counts are those of Shen, Dasgupta and Navlakha's FlyModel. The vote is the mean of the
    active cells' class distributions, weighted by activity. Votes are far too flat, so they are
    raised to the power that has best predicted samples before they were learned.

    Args:
        kenyon_cells: Width of the code.
        n_classes: Number of classes.
        prior: Each cell's total pseudo-count.
        balanced: Weight each class by the inverse of its count.
    """

    counts: Tensor
    losses: Tensor
    _follows_device = ("counts",)
    defaults = Defaults(10_000, 0.01, 0.1), Defaults(30_000, 0.003, 0.1)

    def __init__(
        self, kenyon_cells: int, n_classes: int, prior: float = 0.1, balanced: bool = False
    ) -> None:
        super().__init__(kenyon_cells, n_classes, prior, balanced)
        self.add_statistic("counts", kenyon_cells, per_class=True)
        self.add_statistic("losses", len(_POWERS), per_class=True)

    def belief(self, code: CodeBlock) -> Belief:
        mean, variance, inverse, power = self._votes(code.cells, code.values)
        # The deviation of log(vote), if the vote were log-normal.
        deviation = np.sqrt(np.log1p(variance / mean**2))
        # The power was chosen for the mean vote, so draws would flatten the probabilities twice.
        logits = power * np.log(mean)
        return Belief(logits, power * deviation, inverse, scipy.special.softmax(logits, 1))

    def _predict_one(self, batch: Batch, expansion: FlyExpansion, seed: int) -> list[float]:
        mean, _, _, power = self._votes(*codes.encode(expansion, batch.x))
        largest = max(votes := mean[0].tolist())
        total = sum(raised := [(vote / largest) ** power for vote in votes])
        return [value / total for value in raised]

    def _votes(
        self, cells: np.ndarray, values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        """Each row's mean vote, its variance and its mean inverse count; and the best power."""
        from bayesfly.kernels.heads import products, voting

        own = self._arrays()
        scales = products.class_scales(own.totals, math.exp(own.age), self.balanced)
        given = scales, self.prior / self.out_features, cells, values
        if own.counts is None:
            mean, variance, inverse = on_device.votes(self.counts, *given)
        else:
            mean, variance, inverse = voting.votes(own.counts, *given)
        power = voting.best_power(_POWERS, own.losses, own.totals, scales, self.balanced)
        return mean, variance, inverse, power

    def _absorb(self, code: CodeBlock, y: np.ndarray, units: np.ndarray, batch: int) -> np.ndarray:
        from bayesfly.kernels.heads import voting

        if y.ndim != 1:
            raise ValueError(
                "the Dirichlet head counts whole labels: for soft ones, use head='full'"
            )
        own, scores = self._arrays(), np.zeros((len(y) // batch, 2))
        rows = code.cells, code.values, y, units, stored_weights(code, units)
        if own.counts is None:
            self._absorb_on_device(
                [part.reshape(-1, batch, *part.shape[1:]) for part in rows], scores
            )
        else:
            settings = _POWERS, self.prior / self.out_features, self.balanced
            voting.vote_and_count(own.counts, own.totals, own.losses, *settings, *rows, scores)
        return scores

    def _absorb_on_device(self, steps: list[np.ndarray], scores: np.ndarray) -> None:
        """The device votes and counts, some steps at a time. The host then scores the powers."""
        from bayesfly.kernels.heads import products, voting

        own, first, (_, batch, active) = self._arrays(), 0, steps[0].shape
        most = max(on_device.rows_at_once(active, self.out_features) // batch, 1)
        while first < len(scores):
            # One running sum serves them all, so their weights must be of a size.
            alike = np.searchsorted(steps[3][first:, 0], _WEIGHTS_APART * steps[3][first, 0])
            part = slice(first, first := first + min(int(alike), most))
            cells, values, y, units, weights = (array[part] for array in steps)
            totals, scales = [own.totals.copy()], []
            for labels, unit, amounts in zip(y, units[:, 0], weights, strict=True):
                scales.append(products.class_scales(totals[-1], unit, self.balanced))
                totals.append(totals[-1] + np.bincount(labels, amounts, self.out_features))
            rows = map(np.concatenate, (cells, values, y, weights))
            prior = self.prior / self.out_features
            means = on_device.vote_and_count(self.counts, np.array(scales), prior, *rows)
            for i, votes in enumerate(means.reshape(len(y), batch, -1)):
                given = _POWERS, self.balanced, y[i], units[i], weights[i], scores[part][i]
                voting.score(votes, totals[i], own.losses, *given)
            own.totals[:] = totals[-1]
