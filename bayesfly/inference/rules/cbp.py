"""Continual backpropagation (Dohare et al., 2024)."""

from dataclasses import dataclass

from bayesfly.common import checks
from bayesfly.inference.rules.sgd import SGD


@dataclass(frozen=True, kw_only=True)
class ContinualBackprop(SGD):
    """SGD that keeps replacing its least useful hidden units with fresh ones.

    ::

        utility <- decay utility + (1 - decay) |activation| sum |outgoing weights|

    A replaced unit gets new incoming weights, drawn like the layer's initial ones, and outgoing
    weights of zero. Units are the outputs of a linear or convolutional layer that feed the next
    such layer to run. A model without any is trained by plain SGD.

    Args:
        replacement_rate: The fraction of mature units that is replaced at each step.
        maturity: Steps for which a new unit is safe.
        decay: What the utility keeps at each step.
    """

    name = "cbp"
    fusable = False

    replacement_rate: float = 1e-4
    maturity: int = 100
    decay: float = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.real("replacement_rate", self.replacement_rate, 0, 1)
        checks.count("maturity", self.maturity, minimum=0)
        checks.real("decay", self.decay, 0, 1)
