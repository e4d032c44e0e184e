"""The Dirichlet head: every Kenyon cell counts classes, and the active cells vote."""

import math

import numpy as np
from torch import Tensor

from bayesfly.likelihoods.outputs import Belief
from bayesfly.models.heads.base import CodeBlock, Defaults
from bayesfly.models.heads.conjugate import ClassCountingHead

_POWERS = 2.0 ** np.arange(0, 7.5, 0.5)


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
    defaults = Defaults(10_000, 0.01, 0.1), Defaults(30_000, 0.003, 0.1)

    def __init__(
        self, kenyon_cells: int, n_classes: int, prior: float = 0.1, balanced: bool = False
    ) -> None:
        super().__init__(kenyon_cells, n_classes, prior, balanced)
        self.add_statistic("counts", kenyon_cells, per_class=True)
        self.add_statistic("losses", len(_POWERS), per_class=True)

    def belief(self, code: CodeBlock) -> Belief:
        from bayesfly.models.heads import kernels

        scales = kernels.class_scales(self.totals.numpy(), math.exp(self.age.item()), self.balanced)
        mean, variance, inverse = kernels.votes(
            self.counts.numpy(), scales, self.prior / self.out_features, code.cells, code.values
        )
        power = kernels.best_power(_POWERS, self.losses.numpy())
        # The deviation of log(vote), if the vote were log-normal.
        deviation = np.sqrt(np.log1p(variance / mean**2))
        return Belief(power * np.log(mean), power * deviation, inverse)

    def update(self, code: CodeBlock, y: np.ndarray, weights: np.ndarray, batch: int) -> np.ndarray:
        from bayesfly.models.heads import kernels

        scores = np.zeros((len(y) // batch, 2))
        sums = self.counts.numpy(), self.totals.numpy(), self.losses.numpy()
        settings = _POWERS, self.prior / self.out_features, self.balanced
        kernels.vote_and_count(*sums, *settings, code.cells, code.values, y, weights, scores)
        return scores
