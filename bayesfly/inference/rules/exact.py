"""Bayes' rule itself, for the heads whose posterior has a closed form."""

import math
from dataclasses import dataclass

from bayesfly.common import checks
from bayesfly.inference.rules.base import Rule


@dataclass(frozen=True, kw_only=True)
class Exact(Rule):
    """Adds each sample to the sufficient statistics of a ``"full"`` or ``"dirichlet"`` head.

    Args:
        N: The memory window: statistics decay as exp(-steps / N). The default never forgets, and
            then the posterior does not depend on the order of the data.
    """

    name = "exact"
    bayesian = True

    N: float = math.inf

    def __post_init__(self) -> None:
        checks.positive("N", self.N, infinite=True)

    @property
    def window(self) -> float:
        return self.N
