"""The full-covariance head: Bayesian linear regression from the code onto labels or targets."""

import math
from functools import partial
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.common.batch import BadInputError, Batch
from bayesfly.common.moments import Moments
from bayesfly.likelihoods.base import Likelihood
from bayesfly.likelihoods.outputs import Belief, DeferredBelief
from bayesfly.models import codes
from bayesfly.models.expansion import FlyExpansion
from bayesfly.models.heads import on_device
from bayesfly.models.heads.base import CodeBlock, Defaults
from bayesfly.models.heads.conjugate import ClassCountingHead, stored_weights
from bayesfly.models.heads.full import factoring
from bayesfly.models.heads.full.classes import Classes
from bayesfly.models.heads.full.link import Evidence
from bayesfly.models.heads.full.regression import Targets
from bayesfly.models.heads.full.solution import Solution
from bayesfly.models.heads.full.solver import Solver

MAX_CELLS = 25_000
BYTES_PER_CELL_SQUARED = 12  # half a float64 matrix of sums, and a whole one for the solution
_ROUNDING = 1e-4  # of a row's weight, beyond which a sum that `_forget` leaves is truly negative


class FullHead(ClassCountingHead):
    """Ridge regression with its posterior covariance: precision = prior + sum z z^T.

    For classes it regresses onto one-hot labels, and its mean is the classifier of RanPAC and
    Fly-CL. For real targets it adds an intercept. Probabilities and variances follow from the sums
    alone, so that they, like the mean, do not depend on the order of the data.

    Learning only adds to the sums. The first prediction solves them, and later ones catch up by
    rank-one updates. Under a finite window the prior's precision decays with the sums, and is
    restored, at the price of a new solve, every sixteenth of a window or 32 steps.

    Args:
        kenyon_cells: Width of the code.
        n_classes: Number of classes, or of outputs in regression.
        prior: The prior's precision over the noise's: the ridge penalty.
        balanced: Weight each class by the inverse of its count.
    """

    gram: Tensor  # the sum of z z^T
    sums: Tensor  # of z y^T
    # In regression, y is the target less the origin, so that a large level costs no digits.
    origin: Tensor
    samples: Tensor  # the sum of 1
    code_sum: Tensor  # of z
    target_sums: Tensor  # of y
    target_squares: Tensor  # of y^2
    prior_age: Tensor  # the age at which the prior was last restored
    past_age: Tensor  # the windows that have passed and are no longer in `age`

    likelihoods = ("categorical", "gaussian")
    _clocks = ("age", "prior_age", "past_age", "origin")
    _optional_state = ("past_age", "origin", "samples", "code_sum", "target_sums", "target_squares")
    defaults = Defaults(2000, 0.1, 0.1), Defaults(7000, 0.16, 0.2)
    _follows_device = ("gram",)
    _least_block_rows = 1536
    _forgets = _solves = True

    def __init__(
        self, kenyon_cells: int, n_classes: int, prior: float = 0.1, balanced: bool = False
    ) -> None:
        super().__init__(kenyon_cells, n_classes, prior, balanced)
        _check_size(kenyon_cells)
        self.add_statistic("gram", kenyon_cells * (kenyon_cells + 1) // 2)
        self.add_statistic("sums", kenyon_cells, per_class=True)
        self.add_statistic("code_sum", kenyon_cells)
        for name in ("prior_age", "past_age", "samples"):
            self.add_statistic(name)
        for name in ("origin", "target_sums", "target_squares"):
            self.add_statistic(name, per_class=True)
        self._solver = Solver()
        self._regresses = False  # under the latest likelihood, which also gave the noise
        self._noise: float | None = None

    @classmethod
    def _stored_numbers(cls, kenyon_cells: int, n_classes: int, **options: Any) -> int:
        return kenyon_cells * (kenyon_cells // 2 + n_classes)

    def _check(self, likelihood: Likelihood) -> None:
        super()._check(likelihood)
        self._check_kind(regresses := likelihood.name == "gaussian")
        if regresses and self.balanced:
            raise ValueError("balanced=True evens out classes, and regression has none")
        vars(self).update(_regresses=regresses, _noise=getattr(likelihood, "noise", None))

    def belief(self, code: CodeBlock) -> Belief | DeferredBelief:
        reader = self._reader()
        solution = self._solved(reader)
        if isinstance(reader, Targets) or not solution.has_quick_mean:
            return reader.belief(solution, code)
        own = CodeBlock(code.cells.copy(), code.values.copy())
        labels = solution.later(partial(reader.labels, code=own))
        return DeferredBelief(
            labels, solution.later(partial(reader.belief, code=own, labels=labels))
        )

    def _predict_one(self, batch: Batch, expansion: FlyExpansion, seed: int) -> list[float]:
        reader, code = self._reader(), CodeBlock(*codes.encode(expansion, batch.x))
        return reader.means(self._solved(reader), code)[0].tolist()

    def draw(self, rng: np.random.Generator) -> nn.Module:
        reader = self._reader()
        solution = self._solved(reader)
        return reader.draw(solution, self._solver.root(self.gram, solution), rng)

    def learn(self, code: CodeBlock, y: np.ndarray, batch: int, window: float) -> np.ndarray:
        scores = super().learn(code, y, batch, window)
        self._restore_prior(window)
        return scores

    def _learn_one(
        self, batch: Batch, expansion: FlyExpansion, window: float, answers: np.ndarray | None
    ) -> tuple[float, float] | None:
        if (score := super()._learn_one(batch, expansion, window, answers)) is not None:
            self._restore_prior(window)
        return score

    def _restore_prior(self, window: float) -> None:
        own = self._arrays()
        sag = min(max(1 / 16, 32 / window), 1.0)  # how far the prior may decay, in windows
        restored = math.floor(math.log(math.exp(own.age)) / sag) * sag
        if restored != own.prior_age.item():
            self._changing()
            own.prior_age[...] = restored

    def update(self, code: CodeBlock, y: np.ndarray, weights: np.ndarray, batch: int) -> None:
        from bayesfly.kernels.heads import sums as kernels

        own, cells, values = self._arrays(), code.cells, code.values
        if code.weights is not None and not weights.all():
            cells, values, y, weights = (part[weights > 0] for part in (cells, values, y, weights))
        if not len(y):
            return
        if y.ndim == 1:
            kernels.add_to_classes(own.sums, own.totals, cells, values, y, weights)
        elif not self._regresses:  # soft labels
            kernels.add_to_targets(own.sums, cells, values, y, weights)
            _accumulate(own.totals, weights[:, None] * y)
        else:
            if not own.samples:
                own.origin[:] = y[0]
            y, ones = y - own.origin, np.ones((len(y), 1))
            kernels.add_to_targets(own.sums, cells, values, y, weights)
            kernels.add_to_targets(own.code_sum.reshape(-1, 1), cells, values, ones, weights)
            _accumulate(own.samples, weights)
            _accumulate(own.target_sums, weights[:, None] * y)
            _accumulate(own.target_squares, weights[:, None] * y**2)
            y = np.hstack([y, ones])
        self._solver.note(cells, values, y, weights)
        if own.gram is None:
            on_device.add_outer_products(self.gram, self.in_features, cells, values, weights)
        else:
            kernels.add_outer_products(own.gram, self.in_features, cells, values, weights)

    def add_classes(self, n: int) -> None:
        if checks.count("n", n, minimum=0) and self.samples.item():
            raise ValueError("a full head cannot gain outputs once it has learned real targets")
        super().add_classes(n)

    def merge(self, other: Self) -> None:
        if not other.samples.item():
            if other.totals.any():
                self._check_kind(regresses=False)
            return super().merge(other)
        self._check_kind(regresses=True)
        if other.out_features != self.out_features:
            raise ValueError(
                f"the shards have {self.out_features} and {other.out_features} real targets"
            )
        self._move_origin(other.origin)
        return super().merge(other)

    def _forget(self, code: CodeBlock, y: np.ndarray) -> None:
        # Codes are not negative, so no sum of rows that were learned is, and the Gram matrix of any
        # rows is positive semi-definite. What would break either was never learned.
        theirs = FullHead(self.in_features, self.out_features)
        theirs._regresses = y.ndim > 1
        theirs.update(code, y, stored_weights(code, np.ones(len(y))), 1)
        theirs._move_origin(self.origin)
        left = {name: getattr(self, name).cpu() - sums for name, sums in theirs._sums().items()}
        counts = [
            left[name] for name in (("gram", "target_squares") if y.ndim > 1 else ("gram", "sums"))
        ]
        matrix = factoring.precision(left["gram"].numpy(), self.in_features, _ROUNDING)
        if min(part.min() for part in counts) < -_ROUNDING or not factoring.factor(matrix):
            raise BadInputError(
                "some of these rows were not learned with these targets and weights, or have been "
                "forgotten already. Nothing has changed"
            )
        for name in ("totals", "samples"):
            left[name][left[name] < _ROUNDING] = 0
        self._changing()
        for name, sums in left.items():
            getattr(self, name).copy_(sums)

    def _target_moments(self) -> Moments:
        own = self._arrays()
        mean, rows = (
            own.target_sums / own.samples,
            np.full(self.out_features, round(float(own.samples)) or 1.0),
        )
        return Moments.given(
            rows, own.origin + mean, (own.target_squares / own.samples - mean**2).clip(0)
        )

    def _check_kind(self, regresses: bool) -> None:
        if self._arrays().totals.any() if regresses else self._arrays().samples:
            learned, other = (
                ("classes", "gaussian") if regresses else ("real targets", "categorical")
            )
            raise ValueError(
                f"this full head has learned {learned}, and cannot also serve likelihood={other!r}"
            )

    def _reader(self) -> Classes | Targets:
        """What, beside the solution, a belief needs of the sums as they are now."""
        own = self._arrays()
        age, samples, totals = own.age.item(), own.samples.item(), own.totals
        typical = (1 + math.exp(-age - own.past_age.item())) / 2
        seen = Evidence(math.exp(age), samples or float(totals.sum()), typical)
        if samples or (self._regresses and not seen.total):
            return Targets(own.target_sums, own.target_squares, own.origin, seen, self._noise)
        return Classes(totals.copy(), seen, self.balanced, self.prior)

    def _solved(self, reader: Classes | Targets) -> Solution:
        def right_side() -> np.ndarray:
            constant = [self.code_sum.numpy()[:, None]] if isinstance(reader, Targets) else []
            return np.hstack([self.sums.numpy(), *constant])

        own = self._arrays()
        penalty = self.prior * math.exp(own.prior_age)
        gram = self.gram if reader.seen.total or own.gram is None else None
        return self._solver.solved(gram, right_side, penalty, reader.columns)

    def _move_origin(self, origin: Tensor) -> None:
        shift = self.origin - origin
        self.sums.addr_(self.code_sum, shift)
        self.target_squares.add_(shift * (2 * self.target_sums + self.samples * shift))
        self.target_sums.add_(self.samples * shift)
        self.origin.copy_(origin)

    def _rebase(self) -> None:
        self.past_age.add_(self.age)
        if self.samples.item():  # the first target may be far from today's
            self._move_origin(self.origin + self.target_sums / self.samples)
        super()._rebase()

    def _changing(self) -> None:
        self._solver.forget()


def _accumulate(total: np.ndarray, terms: np.ndarray) -> None:
    """Add row after row, so that the cut into blocks cannot matter."""
    total[...] = np.cumsum(np.concatenate([total[None], terms]), axis=0)[-1]


def _check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise ValueError(
            f"a full-covariance head of {cells:,} cells would need "
            f"{BYTES_PER_CELL_SQUARED * cells**2 / 1e9:,.1f} GB of memory, and the limit is "
            f"{MAX_CELLS:,} cells ({BYTES_PER_CELL_SQUARED * MAX_CELLS**2 / 1e9:.1f} GB). "
            "Use fewer kenyon_cells, or head='dirichlet' or 'mean-field', whose memory is linear"
        )
