"""What training leaves on a model, for the next ``fit_stream`` or ``predict`` to pick up."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from bayesfly.common.turns import Turns
from bayesfly.likelihoods import catalogue
from bayesfly.likelihoods.base import Likelihood
from bayesfly.likelihoods.categorical import Categorical

_ATTRIBUTE = "_bayesfly_record"
COLUMNS_KEY = "_columns"  # in a state_dict, and only if the model has learned from a table


@dataclass(eq=False)
class Record:
    """A model's training record.

    Attributes:
        steps: The clock that times forgetting and keys the noise.
        likelihood: The one under which it last learned.
        columns: The names of the features, if the model has learned from a table.
        stateful_rule: The rule whose state the last ``fit_stream`` call held in its learner.
        loads: How often a ``state_dict`` has replaced all this, so that learners can follow.
        turns: The lock that every call on the model takes.
    """

    steps: int = 0
    likelihood: Likelihood = field(default_factory=Categorical)
    columns: list[str] | None = None
    stateful_rule: str | None = None
    loads: int = 0
    turns: Turns = field(default_factory=Turns)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(state["likelihood"], str):  # pickled when a likelihood was only a name
            stored = {"name": state["likelihood"], "own": False, "state": state.pop("noise")}
            state["likelihood"] = catalogue.build(stored, None)
        vars(self).update(vars(Record()) | state)


def record_of(model: nn.Module) -> Record:
    """The record of any module. It is a plain attribute, so a ``state_dict`` keeps its keys.

    A module that only puts frozen layers around a fly model shares that model's record.
    """
    record: Record | None = vars(model).get(_ATTRIBUTE)
    if record is None:
        lender = _lender(model)
        record = vars(model).setdefault(_ATTRIBUTE, record_of(lender) if lender else Record())
    return record


def _lender(model: nn.Module) -> nn.Module | None:
    found = [m for m in model.modules() if isinstance(m, Recorded) and m.lends_record]
    if len(found) != 1 or isinstance(model, Recorded):
        return None
    inside = set(found[0].parameters())
    trained_outside = any(p.requires_grad and p not in inside for p in model.parameters())
    return None if inside and trained_outside else found[0]


class Recorded(nn.Module):
    """Base of the package's own networks, whose ``state_dict`` carries their record too."""

    lends_record = False
    optional_state: tuple[str, ...] = (COLUMNS_KEY,)  # how keys begin that may come and go

    def get_extra_state(self) -> Tensor:
        record = record_of(self)
        numbers = [record.steps, *catalogue.to_numbers(record.likelihood)]
        return torch.tensor(numbers, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        record, (steps, *numbers) = record_of(self), state.tolist()
        record.steps = int(steps)
        record.likelihood = catalogue.from_numbers(numbers, record.likelihood)
        record.loads += 1

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        columns = record_of(self).columns
        if columns and columns != list(map(str, range(len(columns)))):
            text = bytearray(json.dumps(columns), "ascii")
            state[prefix + COLUMNS_KEY] = torch.frombuffer(text, dtype=torch.uint8).clone()
        elif columns:  # a table without names gives the same tensors as an array
            getattr(state, "_metadata", {}).setdefault(prefix[:-1], {})[COLUMNS_KEY] = columns

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        if (text := state.pop(prefix + COLUMNS_KEY, None)) is not None:
            record_of(self).columns = json.loads(bytes(text.to(torch.uint8).tolist()))
        elif COLUMNS_KEY in metadata:
            record_of(self).columns = list(metadata[COLUMNS_KEY])
        super()._load_from_state_dict(state, prefix, metadata, *args)
