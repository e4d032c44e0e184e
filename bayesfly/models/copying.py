"""Copy a user's network."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn

_Module = TypeVar("_Module", bound=nn.Module)
# The attribute under which a rule's state stays on a model. It is of no use to a changed copy.
RULE_STATE = "_bayesfly_rule_state"


def copy_of(module: _Module) -> _Module:
    """A deep copy, also of a network that holds tensors computed from its parameters.

    ``weight_norm``, ``spectral_norm`` and ``prune`` leave such a tensor on a layer, and torch
    refuses to copy it. Their hooks compute it anew at each call, so its values are enough.
    """
    copied: dict[int, Any] = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in (*vars(part).values(), *part.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    if RULE_STATE in vars(module):
        copied[id(vars(module)[RULE_STATE])] = {}
    return copy.deepcopy(module, copied)
