"""What any sound learner satisfies. Each oracle raises `OracleError` with what it measured."""

from collections.abc import Callable

import numpy as np

REFUSALS = (ValueError, TypeError)
STANDARD_ERRORS = 3.5  # allowed for the sampling of the test rows


class OracleError(AssertionError):
    """A learner has failed a trial."""


def require(holds: object, failure: str) -> None:
    if not holds:
        raise OracleError(failure)


def finite(values: np.ndarray, what: str) -> None:
    bad = ~np.isfinite(values)
    require(not bad.any(), f"{bad.mean():.1%} of the {what} are not finite")


def probabilities(values: np.ndarray) -> None:
    finite(values, "probabilities")
    require(values.min() >= 0, f"a probability is {values.min():.3g}")
    off = np.abs(values.sum(1) - 1).max()
    require(off < 1e-4, f"a row's probabilities miss a sum of 1 by {off:.3g}")


def same(found: np.ndarray, expected: np.ndarray, what: str) -> None:
    """Equal but for single precision's rounding."""
    require(found.shape == expected.shape, f"{what}: shape {found.shape} for {expected.shape}")
    off, size = np.abs(found - expected).max(), np.abs(expected).max()
    require(off <= 1e-4 * size, f"{what}: answers of up to {size:.3g} differ by up to {off:.3g}")


def not_much_worse(losses: np.ndarray, baseline: np.ndarray, margin: float, what: str) -> None:
    """The mean loss is within ``margin`` of the baseline's, whose losses are on the same rows.

    Losses are of the order of 1 for a learner that knows nothing. Their differences are clipped
    for the standard error, since a wild answer would otherwise excuse itself.
    """
    error = np.clip(losses - baseline, -1, 1).std() / np.sqrt(len(losses))
    limit = baseline.mean() + margin + STANDARD_ERRORS * error
    require(
        losses.mean() <= limit,
        f"loss {losses.mean():.3g} against {baseline.mean():.3g} {what}; the limit is {limit:.3g}",
    )


def unbiased(predicted: np.ndarray, expected: np.ndarray, allowed: float) -> None:
    require(
        abs(predicted.mean() - expected.mean()) <= allowed,
        f"predicts {predicted.mean():.4g} on average, for {expected.mean():.4g} ± {allowed:.3g}",
    )


def covers(
    inside: np.ndarray, level: float, *, at_least: bool = False, independent: float | None = None
) -> None:
    """The share of targets ``inside`` their intervals is within 5 points of ``level``.

    ``at_least`` is for targets with ties, where no interval may have just that share.
    ``independent`` is how many independent rows these are worth, if they are correlated.
    """
    slack = 0.05 + STANDARD_ERRORS * np.sqrt(level * (1 - level) / (independent or len(inside)))
    low, high = level - slack, 1 if at_least else level + slack
    require(
        low <= inside.mean() <= high,
        f"{level:.0%} intervals cover {inside.mean():.1%}, outside {low:.1%} to {min(high, 1):.1%}",
    )


def calibrated(confidence: np.ndarray, hits: np.ndarray, independent: float | None = None) -> None:
    """The expected calibration error, over three bins of equal size, is under 0.05."""
    bins = np.array_split(np.argsort(confidence, kind="stable"), 3)
    error = np.mean([abs(confidence[rows].mean() - hits[rows].mean()) for rows in bins])
    limit = 0.05 + STANDARD_ERRORS * hits.std() / np.sqrt(independent or len(hits))
    require(
        error <= limit,
        f"ECE {error:.3f}, with confidence {confidence.mean():.3f} and accuracy "
        f"{hits.mean():.3f}; the limit is {limit:.3f}",
    )


def refused(call: Callable[[], object]) -> str:
    """The message with which ``call`` is refused."""
    try:
        call()
    except REFUSALS as error:
        return str(error)
    raise OracleError("the call was accepted")
