"""What a model says about each row, and how sure it is."""

from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bayesfly.common import checks
from bayesfly.likelihoods.entropy import decompose

Fields = dict[str, np.ndarray]


class Outputs(NamedTuple):
    """What a model puts out under draws from its posterior.

    Attributes:
        draws: (samples, rows, width).
        novelty: The model's own score for unfamiliar rows, if it has one.
        weights: For a mixture, the share of each part. The parts' draws follow one another.
    """

    draws: np.ndarray
    novelty: np.ndarray | None = None
    weights: np.ndarray | None = None


def summarise(found: Outputs, noise: np.ndarray | None, stochastic: bool) -> Fields:
    """The fields of a prediction. ``noise`` is each output's variance in regression, else None."""
    outputs, novelty, weights = found
    if noise is None:
        shares = None if weights is None else np.repeat(weights, len(outputs) // len(weights))
        probs, parts = decompose(outputs, shares)
        if novelty is None:
            novelty = parts.epistemic if stochastic else parts.total
        return {"probs": probs, "labels": probs.argmax(1), **parts._asdict(), "novelty": novelty}
    wide = outputs.astype(np.float64)
    epistemic = (wide - wide[0]).var(0, ddof=min(1, len(wide) - 1))
    aleatoric = np.broadcast_to(noise, epistemic.shape).copy()
    fields = {
        "mean": wide.mean(0),
        "total": aleatoric + epistemic,
        "aleatoric": aleatoric,
        "epistemic": epistemic,
    }
    if outputs.shape[2] == 1:
        fields = {name: values[:, 0] for name, values in fields.items()}
    return fields | {"novelty": epistemic.sum(1)}


class Prediction:
    """NumPy arrays with one row for each input row.

    In classification the uncertainties are entropies in nats. In regression they are variances,
    shaped like ``mean``. Either way ``total = aleatoric + epistemic``.
    """

    def __init__(self, fields: Fields) -> None:
        self._fields = fields

    def _get(self, name: str) -> np.ndarray:
        if name not in self._fields:
            raise AttributeError(f"this prediction has no {name}, only {', '.join(self._fields)}")
        return self._fields[name]

    @property
    def probs(self) -> np.ndarray:
        """Class probabilities, averaged over the posterior, (n, classes)."""
        return self._get("probs")

    @property
    def labels(self) -> np.ndarray:
        """The most probable class, (n,)."""
        return self._get("labels")

    @property
    def mean(self) -> np.ndarray:
        """Regression only: the predicted targets, (n,) for one output, else (n, outputs)."""
        return self._get("mean")

    @property
    def total(self) -> np.ndarray:
        """All of the uncertainty."""
        return self._get("total")

    @property
    def aleatoric(self) -> np.ndarray:
        """The part that lies in the data, which more data would not remove."""
        return self._get("aleatoric")

    @property
    def epistemic(self) -> np.ndarray:
        """The part that comes from not knowing the weights."""
        return self._get("epistemic")

    @property
    def novelty(self) -> np.ndarray:
        """The model's best score for unfamiliar input, (n,). Higher is less familiar."""
        return self._get("novelty")

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Regression only: the lower and upper ends of the central predictive interval."""
        if not 0 < checks.real("level", level) < 1:
            raise ValueError(f"level must lie between 0 and 1, got {level}")
        half = NormalDist().inv_cdf((1 + level) / 2) * np.sqrt(self.total)
        return self.mean - half, self.mean + half

    def __len__(self) -> int:
        return len(self.total)

    def __repr__(self) -> str:
        return f"Prediction({len(self)} rows: {', '.join(self._fields)})"


class DeferredPrediction(Prediction):
    """Summarised when first read: that costs as much as a step, and many callers never look."""

    def __init__(self, outputs: Outputs, noise: np.ndarray | None, stochastic: bool) -> None:
        self._arguments = (outputs, noise, stochastic)

    @cached_property
    def _fields(self) -> Fields:  # type: ignore[override]
        return summarise(*self._arguments)
