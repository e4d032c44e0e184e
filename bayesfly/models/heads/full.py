"""The full-covariance head: Bayesian linear regression from the code onto one-hot labels."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from bayesfly.likelihoods.outputs import Belief
from bayesfly.models.heads.base import CodeBlock, Defaults
from bayesfly.models.heads.conjugate import ClassCountingHead
from bayesfly.models.heads.solution import Solution

MAX_CELLS = 25_000
BYTES_PER_CELL_SQUARED = 12  # half a float64 matrix of sums, and a whole one for the solution


class FullHead(ClassCountingHead):
    """Ridge regression with its posterior covariance: precision = prior + sum z z^T.

    Its mean is the classifier of RanPAC and Fly-CL. The noise variance is the conjugate estimate,
    and the softmax's temperature follows from it: a softmax is the chance of having the largest
    output under Gumbel noise, so that noise is given the same variance. Both come from the sums
    alone, so the probabilities, like the mean, do not depend on the order of the data.

    Learning only adds to the sums. The first prediction solves them, and later ones catch up by
    rank-one updates. Under a finite window the prior's precision decays with the sums, and is
    restored, at the price of a new solve, every sixteenth of a window or 32 steps.

    Args:
        kenyon_cells: Width of the code.
        n_classes: Number of classes.
        prior: The prior's precision over the noise's: the ridge penalty.
        balanced: Weight each class's targets by the inverse of its count.
    """

    gram: Tensor
    sums: Tensor
    prior_age: Tensor
    clocks = ("age", "prior_age")
    defaults = Defaults(2000, 0.1, 0.1), Defaults(7000, 0.16, 0.2)

    def __init__(
        self, kenyon_cells: int, n_classes: int, prior: float = 0.1, balanced: bool = False
    ) -> None:
        super().__init__(kenyon_cells, n_classes, prior, balanced)
        _check_size(kenyon_cells)
        self.add_statistic("gram", kenyon_cells * (kenyon_cells + 1) // 2)
        self.add_statistic("sums", kenyon_cells, per_class=True)
        self.add_statistic("prior_age")
        self._solution: Solution | None = None
        self._backlog: list[tuple[np.ndarray, np.ndarray, int, float]] = []
        self._sag = 1 / 16  # how far the prior's precision may decay, in windows

    @classmethod
    def stored_numbers(cls, kenyon_cells: int, n_classes: int, **options: Any) -> int:
        return kenyon_cells * (kenyon_cells // 2 + n_classes)

    def belief(self, code: CodeBlock) -> Belief:
        from bayesfly.models.heads import kernels

        cells, values = code.cells, code.values
        weight, totals = math.exp(self.age.item()), self.totals.numpy()
        if not totals.any():
            mean, residual = np.zeros((len(cells), len(totals))), 0.0
            spread = np.square(values, dtype=float).sum(axis=1) / self.prior
        else:
            solution = self._solved()
            mean, residual = kernels.combine_rows(solution.mean, cells, values), solution.residual
            spread = solution.spread(cells, values).clip(0) * weight
        mean *= kernels.class_scales(totals, weight, self.balanced) * weight
        # One imaginary sample, wholly mispredicted, keeps the estimate sane at the start.
        noise = (residual + weight) / ((totals.sum() + weight) * max(np.count_nonzero(totals), 2))
        gumbel = math.pi / math.sqrt(6)
        # A blank code says nothing, so it is as unfamiliar as a code can be.
        novelty = np.where(values.any(axis=1), spread, 1 / self.prior)
        found = mean * (gumbel / math.sqrt(noise)), gumbel * np.sqrt(spread)[:, None], novelty
        # Rounded, since a fresh solve and rank-one updates differ in float64's last digits.
        logits, deviation, novelty = (part.astype(np.float32) for part in found)
        return Belief(logits, deviation, novelty)

    def learn(self, code: CodeBlock, y: np.ndarray, batch: int, window: float) -> np.ndarray:
        self._sag = min(max(1 / 16, 32 / window), 1.0)
        return super().learn(code, y, batch, window)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_solution": None, "_backlog": []}

    def update(self, code: CodeBlock, y: np.ndarray, weights: np.ndarray, batch: int) -> None:
        from bayesfly.models.heads import kernels

        cells, values = code.cells, code.values
        kernels.add_outer_products(self.gram.numpy(), self.in_features, cells, values, weights)
        kernels.add_to_classes(self.sums.numpy(), self.totals.numpy(), cells, values, y, weights)
        restored = math.floor(math.log(weights[-1]) / self._sag) * self._sag
        if restored != self.prior_age.item() or len(self._backlog) + len(y) > self.in_features / 8:
            self.prior_age.fill_(restored)
            self._changed()
        if self._solution is not None:
            self._backlog += zip(
                cells[:, None].copy(), values[:, None].copy(), y, weights, strict=True
            )

    def _solved(self) -> Solution:
        from bayesfly.models.heads import kernels

        # Taken out while it is worked on, so that an interruption cannot leave half an update.
        solution, backlog = self._solution, self._backlog
        self._changed()
        if solution is None:
            precision = np.zeros((self.in_features,) * 2)
            kernels.unpack(self.gram.numpy(), precision)
            precision.ravel()[:: self.in_features + 1] += self.prior * math.exp(
                self.prior_age.item()
            )
            solution = Solution(precision, self.sums.numpy(), self.totals.sum().item())
        for row in backlog:
            solution.add(*row)
        self._solution = solution
        return solution

    def _changed(self) -> None:
        self._solution, self._backlog = None, []


def _check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise ValueError(
            f"a full-covariance head of {cells:,} cells would need "
            f"{BYTES_PER_CELL_SQUARED * cells**2 / 1e9:,.1f} GB of memory, and the limit is "
            f"{MAX_CELLS:,} cells ({BYTES_PER_CELL_SQUARED * MAX_CELLS**2 / 1e9:.1f} GB). "
            "Use fewer kenyon_cells, or head='dirichlet' or 'mean-field', whose memory is linear"
        )
