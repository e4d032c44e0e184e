"""The full head's posterior over real targets: an intercept, and two variances from the sums."""

from typing import NamedTuple

import numpy as np

from bayesfly.likelihoods.outputs import Belief
from bayesfly.models.heads.base import CodeBlock
from bayesfly.models.heads.full import factoring
from bayesfly.models.heads.full.covariance import along
from bayesfly.models.heads.full.drawn import DrawnReadout
from bayesfly.models.heads.full.link import Evidence
from bayesfly.models.heads.full.solution import Solution


class _Fit(NamedTuple):
    weights: np.ndarray  # (cells, outputs)
    intercept: np.ndarray  # (outputs,), from the origin
    imitation: np.ndarray  # the weights that come nearest to a constant 1, (cells,)
    intercept_precision: float  # what that imitation leaves of the samples' total weight
    noise: np.ndarray  # the variances, (outputs,)
    excess: np.ndarray  # of the weights' variance over what the penalty assumes, (outputs,)


class Targets(NamedTuple):
    """Reads a solution as ``y = intercept + z w + noise``, with a flat prior on the intercept.

    The weights are those of ridge regression, whose penalty assumes that a weight has the variance
    noise / penalty. Real functions often vary far more, so that variance is estimated as well. With
    the covariance C in units of the noise, the error of the weights then has the covariance::

        noise * C + (weight variance - noise / penalty) * (penalty * C)^2

    The second term vanishes along the codes that were seen, and is what widens a band away from
    them. The solution's last column regresses a constant 1 on the code, which is all that the
    intercept needs.

    Attributes:
        sums: The stored sum of each output's targets, less the origin.
        squares: That of their squares.
        given_noise: The user's own noise deviation, if there is one.
    """

    sums: np.ndarray
    squares: np.ndarray
    origin: np.ndarray
    seen: Evidence
    given_noise: float | None

    @property
    def columns(self) -> int:
        return len(self.sums) + 1

    def belief(self, solution: Solution, code: CodeBlock) -> Belief:
        fit, cells, values, unit = self._fit(solution), code.cells, code.values, self.seen.unit
        gains = solution.gains(cells, values)
        not_imitated = 1 - (fit.imitation[cells] * values).sum(axis=1)
        to_intercept = not_imitated / fit.intercept_precision
        spread = unit * (along(gains, cells, values).clip(0) + not_imitated * to_intercept)
        gains = gains - to_intercept[:, None] * fit.imitation
        unseen = solution.penalty**2 * np.einsum("ij,ij->i", gains, gains)
        # A blank code says nothing, so it is as unfamiliar as a code can be.
        blank = ~values.any(axis=1)
        spread[blank], unseen[blank] = np.maximum(spread[blank], unit / solution.penalty), 1
        deviation = np.sqrt(spread[:, None] * fit.noise + unseen[:, None] * fit.excess)

        noise = np.broadcast_to(_rounded(fit.noise), deviation.shape)
        return Belief(
            self._means(fit, code),
            _rounded(deviation),
            _rounded(spread),
            noise=noise if self.given_noise is None else None,
        )

    def means(self, solution: Solution, code: CodeBlock) -> np.ndarray:
        return self._means(self._fit(solution), code)

    def _means(self, fit: _Fit, code: CodeBlock) -> np.ndarray:
        from bayesfly.kernels.heads import products

        level = self.sums / (self.seen.total or 1)
        change = fit.intercept - level + products.times_matrix(code.cells, code.values, fit.weights)
        return self.origin + level + _rounded(change)

    def draw(self, solution: Solution, root: np.ndarray, rng: np.random.Generator) -> DrawnReadout:
        """A function with the mean and the deviation of `belief`."""
        fit, shape = self._fit(solution), (len(root), len(self.sums))
        deviation = np.sqrt(fit.noise * self.seen.unit)
        from_noise = deviation * factoring.correlate(root, rng.standard_normal(shape))
        from_prior = solution.penalty * np.sqrt(fit.excess) * rng.standard_normal(shape)
        # The intercept's error, which the weights partly make up for.
        shift = deviation * rng.standard_normal(shape[1]) / np.sqrt(fit.intercept_precision)
        shift -= fit.imitation @ from_prior / fit.intercept_precision
        error = from_noise + factoring.solve(root, from_prior) - fit.imitation[:, None] * shift
        return DrawnReadout(fit.weights + error, self.origin + fit.intercept + shift, shape[1])

    def _fit(self, solution: Solution) -> _Fit:
        seen, penalty = self.seen, solution.penalty
        code_sum, imitation = solution.sums[:, -1], solution.mean[:, -1].copy()
        cross, plain = solution.sums[:, :-1], solution.mean[:, :-1]
        # Before the first sample, the intercept is as uncertain as one sample would leave it.
        precision = max(seen.total - (code_sum * imitation).sum(), 1e-12 * seen.total) or seen.unit
        intercept = (self.sums - np.einsum("i,ij->j", code_sum, plain)) / precision
        weights = plain - imitation[:, None] * intercept

        squared_weights = np.einsum("ij,ij->j", weights, weights)
        explained = np.einsum("ij,ij->j", weights, cross) + intercept * self.sums
        residuals = (self.squares - explained - penalty * squared_weights).clip(0) / seen.unit
        fitted = max(solution.fitted - penalty * np.square(imitation).sum() / precision, 0.0)
        noise, weight_variance = self._variances(residuals, squared_weights, fitted, penalty)
        excess = (weight_variance - noise * seen.unit / penalty).clip(0)
        return _Fit(weights, intercept, imitation, precision, noise, excess)

    def _variances(
        self, residuals: np.ndarray, squared_weights: np.ndarray, fitted: float, penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """MacKay's estimates of the variance of the noise, and of a weight.

        They are the squared residuals over the samples that the fit has not used up, and the
        squared weights over the parameters that it has determined. The targets' own variance is the
        first guess at both. While all targets are equal, their size has to stand in for that.
        """
        total, samples = self.seen.total or 1, self.seen.total / self.seen.unit
        average = self.sums / total
        variance = self.squares / total - average**2
        size = np.abs(self.origin + average) + 1
        guess = np.where(variance > 0, variance, size**2 / (1 + samples))

        spare = samples and samples * (1 - self.seen.leverage(fitted + 1, penalty))
        guess_rows = 1 / (1 + spare) ** 2  # gone long before it could hide a small noise
        noise = (residuals + guess_rows * guess) / (spare + guess_rows)
        if self.given_noise is not None:
            noise = np.full_like(noise, self.given_noise**2)
        return noise, (squared_weights + guess) / (fitted + 1)


def _rounded(x: np.ndarray) -> np.ndarray:
    """To float32's digits, at any scale. A fresh solve and rank-one updates differ beyond them."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(fraction.astype(np.float32).astype(np.float64), exponent)
