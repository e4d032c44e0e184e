"""A checkpoint as one dict, in which each part has its arrays beside its plain data.

In the file, a part's arrays are the tensors ``<part>/<name>``, and all else is JSON.
"""

import numpy as np
import torch
from torch import Tensor, nn

from bayesfly.common.state import State, section
from bayesfly.inference.checkpoint import container, migrations, subclasses
from bayesfly.inference.checkpoint.files import FilePath

_OF_TENSORS, _OF_ARRAYS = ("model", "rule"), ("sketch", "replay", "estimator")


def write(path: FilePath, state: State, owner: object) -> None:
    """``owner`` is the learner or estimator whose state it is."""
    contents: State = state | {"subclass": subclasses.describe(type(owner))}
    tensors = {}
    for part in filter(state.get, _OF_TENSORS + _OF_ARRAYS):
        for name, value in contents.pop(part).items():
            if isinstance(value, np.ndarray):
                value = torch.from_numpy(np.array(value, order="C"))
            if isinstance(value, Tensor):
                tensors[f"{part}/{name}"] = value
            else:
                contents.setdefault(part, {})[name] = value
    container.write(path, contents, tensors)


def read(path: FilePath, model: nn.Module | None = None) -> State:
    """In the present format, with every part, if empty. ``model`` is the user's, if given."""
    state, tensors, version = container.read(path)
    migrations.upgrade(state, tensors, version, model)
    for part in _OF_TENSORS + _OF_ARRAYS:
        found = section(f"{part}/", tensors)
        if part in _OF_ARRAYS:
            found = {name: tensor.numpy() for name, tensor in found.items()}
        state[part] = (state.get(part) or {}) | found
    return state
