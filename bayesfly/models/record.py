"""What training leaves on a model, for the next ``fit_stream`` or ``predict`` to pick up."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

_ATTRIBUTE = "_bayesfly_record"


@dataclass(eq=False)
class Record:
    """A model's training record.

    Attributes:
        steps: The clock that times forgetting and keys the noise.
        likelihood: ``"categorical"`` or ``"gaussian"``.
        noise: Regression only: the rows that the noise estimate has seen (infinite when the
            noise was given), then each output's noise variance.
        columns: The names of the features, if the model has learned from a table.
        stateful_rule: The rule whose state the last ``fit_stream`` call held in its learner.
    """

    steps: int = 0
    likelihood: str = "categorical"
    noise: np.ndarray = field(default_factory=lambda: np.zeros(0))
    columns: list[str] | None = None
    stateful_rule: str | None = None


def record_of(model: nn.Module) -> Record:
    """The record of any module. It is a plain attribute, so a ``state_dict`` keeps its keys."""
    record: Record | None = vars(model).get(_ATTRIBUTE)
    if record is None:
        record = vars(model)[_ATTRIBUTE] = Record()
    return record


class Recorded(nn.Module):
    """Base of the package's own networks, whose ``state_dict`` carries clock and likelihood too."""

    def get_extra_state(self) -> Tensor:
        record = record_of(self)
        regression = record.likelihood == "gaussian"
        return torch.tensor([record.steps, regression, *record.noise], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        record = record_of(self)
        steps, regression, *noise = state.tolist()
        record.steps = int(steps)
        record.likelihood = "gaussian" if regression else "categorical"
        record.noise = np.array(noise, dtype=np.float64)
