"""How well a score tells unfamiliar inputs from familiar ones. Higher means less familiar."""

from typing import Any

import numpy as np

from bayesfly.common import checks
from bayesfly.evaluation._arrays import joined


def ood_auroc(known: Any, unknown: Any) -> float:
    """The chance that an unknown input scores above a known one, with ties counted half.

    Raw scores are ranked, so their range does not matter.

    >>> ood_auroc([0.1, 0.2], [0.2, 0.9])
    0.875
    """
    familiar, strange = np.sort(joined(known, "known")), joined(unknown, "unknown")
    twice = np.searchsorted(familiar, strange, "left") + np.searchsorted(familiar, strange, "right")
    return float(twice.sum() / (2 * len(familiar) * len(strange)))


def fpr_at_tpr(known: Any, unknown: Any, tpr: float = 0.95) -> float:
    """The fraction of unknown inputs that pass the lowest threshold which passes ``tpr`` of known.

    Known inputs are the positives here, as is usual for FPR at 95% TPR.

    >>> fpr_at_tpr(range(100), [50, 94, 95, 200])
    0.5
    """
    threshold = np.quantile(
        joined(known, "known"), checks.real("tpr", tpr, 0, 1), method="inverted_cdf"
    )
    return float(np.mean(joined(unknown, "unknown") <= threshold))
