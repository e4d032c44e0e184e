"""Copy a user's network."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn

from bayesfly.models.training_state import training_states

_Module = TypeVar("_Module", bound=nn.Module)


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
    # A rule's state and a replay's memory are of no use to a copy that is about to be changed.
    copied |= {id(training.learner): None for training in training_states(module)}
    return copy.deepcopy(module, copied)
