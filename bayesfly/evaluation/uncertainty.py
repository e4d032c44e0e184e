"""The three uncertainties, from logits that you have drawn yourself."""

from typing import Any

import numpy as np

from bayesfly.common import checks
from bayesfly.likelihoods.entropy import Uncertainty, decompose


def uncertainties(logits: Any) -> Uncertainty:
    """The three uncertainties, from sampled logits of shape (samples, rows, classes).

    Total is the entropy of the mean prediction, aleatoric the mean entropy of the samples, and
    epistemic their difference: the mutual information of the label and the weights. If you hold
    probabilities, pass their logarithm.

    >>> sure_but_opposed = [[[50.0, 0.0]], [[0.0, 50.0]]]
    >>> uncertainties(sure_but_opposed).epistemic.round(3)
    array([0.693])
    """
    logits = checks.as_array(logits)
    if logits.ndim != 3 or not logits.shape[0] or not logits.shape[2]:
        raise ValueError(f"logits must have the shape (samples, rows, classes), got {logits.shape}")
    if not np.isfinite(logits.max(axis=2)).all():
        raise ValueError("logits must not hold NaN or +infinity")
    return decompose(logits)[1]
