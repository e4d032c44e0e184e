"""Let activation checkpointing repeat a part of a forward pass with the noise that it had.

``torch.utils.checkpoint`` runs that part again during the backward pass, when the first pass has
ended. All that it brings back is the state of torch's generator. So a read of a Gaussian parameter
that may be repeated stores its settings under that state, where the repetition finds them.
"""

import threading
from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from bayesfly.models.gaussian import GaussianParameter

_KEPT = 2**14  # settings, of which the oldest are dropped
_tracker = ModuleTracker()
_lock = threading.Lock()


class Settings(NamedTuple):
    """Those of a pass, and the generator's state at an earlier draw in it, if any."""

    sample: bool
    local: bool
    temperature: float | None
    rng_state: Tensor | None


_stored: OrderedDict[tuple[int, int], Settings] = OrderedDict()


def in_backward() -> bool:
    return bool(_tracker.is_bw)


def may_repeat() -> bool:
    """Whether the code that is running may be inside a checkpoint of either kind."""
    return not torch.is_grad_enabled() or saved_tensors_are_hooked()


def saved_tensors_are_hooked() -> bool:
    """True inside a non-reentrant checkpoint. A reentrant one turns gradients off instead."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("a probe"):
            return False
    except RuntimeError:
        return True


def random_state(device: torch.device) -> Tensor:
    """The state of the generator that torch draws from on a device."""
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def remember(parameter: GaussianParameter, settings: Settings) -> None:
    key = _key(parameter)
    with _lock:
        _stored[key] = settings
        _stored.move_to_end(key)
        if len(_stored) > _KEPT:
            _stored.popitem(last=False)


def recall(parameter: GaussianParameter) -> Settings | None:
    return _stored.get(_key(parameter))


def _key(parameter: GaussianParameter) -> tuple[int, int]:
    return id(parameter), hash(random_state(parameter.mu.device).numpy().tobytes())
