"""The Dirichlet head: every Kenyon cell counts classes, and the active cells vote."""

import math

import numpy as np
import scipy
from torch import Tensor

from bayesfly.likelihoods.outputs import Belief
from bayesfly.models.heads.base import CodeBlock, Defaults
from bayesfly.models.heads.conjugate import ClassCountingHead, stored_weights, with_room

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
        from bayesfly.kernels.heads import products, voting

        counts, totals, losses = self._tables()
        scales = products.class_scales(totals, math.exp(self.age.item()), self.balanced)
        mean, variance, inverse = voting.votes(
            counts, scales, self.prior / self.out_features, code.cells, code.values
        )
        power = voting.best_power(_POWERS, losses, totals, scales, self.balanced)
        # The deviation of log(vote), if the vote were log-normal.
        deviation = np.sqrt(np.log1p(variance / mean**2))
        # The power was chosen for the mean vote, so draws would flatten the probabilities twice.
        logits = power * np.log(mean)
        return Belief(logits, power * deviation, inverse, scipy.special.softmax(logits, 1))

    def _absorb(self, code: CodeBlock, y: np.ndarray, units: np.ndarray, batch: int) -> np.ndarray:
        from bayesfly.kernels.heads import voting

        if y.ndim != 1:
            raise ValueError(
                "the Dirichlet head counts whole labels: for soft ones, use head='full'"
            )
        scores = np.zeros((len(y) // batch, 2))
        settings = _POWERS, self.prior / self.out_features, self.balanced
        rows = code.cells, code.values, y, units, stored_weights(code, units)
        voting.vote_and_count(*self._tables(), *settings, *rows, scores)
        return scores

    def _tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """With their spare columns, since kernels are fastest on contiguous arrays."""
        return with_room(self.counts).numpy(), self.totals.numpy(), with_room(self.losses).numpy()
