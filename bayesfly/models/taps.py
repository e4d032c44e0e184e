"""Let a rule see what goes into a Gaussian layer, and the gradient of what comes out."""

import itertools
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

# Outside the layers, so that a copy of a model is not tapped. A tap ends with its owner.
_taps: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Tap]]" = weakref.WeakKeyDictionary()
_calls = itertools.count()


@dataclass(eq=False)
class Tap:
    """While a layer is tapped, a pass that tracks gradients uses its means.

    Attributes:
        outputs: Those of each call, if the list is there to take them.
        calls: The input, and the gradient at the output, of each call in each backward pass.
        was_read: Whether other code has used the layer's weights without calling it.
        latest: Orders the layers by their latest calls.
    """

    outputs: list[Tensor] | None = None
    calls: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    was_read: bool = False
    latest: int = 0

    def watch(self, x: Tensor, output: Tensor) -> Tensor:
        """Returns a copy of the output, since the next layer may work in place."""
        if output.requires_grad:
            x, calls, self.latest = x.detach(), self.calls, next(_calls)
            output.register_hook(lambda grad: None if grad is None else calls.append((x, grad)))
            if self.outputs is not None:
                self.outputs.append(output)
        return output.clone()


def set_tap(layer: nn.Module, tap: Tap | None) -> Tap | None:
    """Returns the one that it replaces."""
    before = _taps.pop(layer, None)
    if tap is not None:
        _taps[layer] = weakref.ref(tap)
    return None if before is None else before()


def tap_of(layer: nn.Module) -> Tap | None:
    found = _taps.get(layer) if _taps and torch.is_grad_enabled() else None
    return None if found is None else found()
