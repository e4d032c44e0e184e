"""The one way in which a part is stored.

``part.state_dict()`` returns its arrays and plain data by name. The class method
``from_state_dict(state, ...)`` builds a new part from that, and from whatever else its constructor
needs. A part holds its own parts' states under a prefix each. It reads the present layout alone.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

State = dict[str, Any]

# What a network applies to a ``state_dict`` before it loads its own keys, those under the prefix.
# `bayesfly.inference.checkpoint.migrations`, which networks cannot import, adds its step here.
LOAD_HOOKS: list[Callable[[nn.Module, State, str], None]] = []


class CheckpointError(ValueError):
    """A file that is not a whole checkpoint which this release can read, or that does not fit."""


def prefixed(prefix: str, state: Mapping[str, Any]) -> State:
    return {prefix + name: value for name, value in state.items()}


def section(prefix: str, state: Mapping[str, Any]) -> State:
    """Undo `prefixed`, and leave out all other names."""
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}
