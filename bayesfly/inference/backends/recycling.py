"""Continual backprop's work on whole units, which no elementwise update can express."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.inference.rules.base import Slots
from bayesfly.inference.rules.cbp import ContinualBackprop
from bayesfly.models.layer import GaussianLayer
from bayesfly.models.passes import sampling


class _Call(NamedTuple):
    name: str
    layer: Any
    x: Tensor


class Recycler:
    """Watches a forward pass to find the hidden units, then replaces the least useful."""

    def __init__(self, model: nn.Module, rule: ContinualBackprop, earlier: Slots) -> None:
        self._rule = rule
        self._calls: list[_Call] = []
        self._layers: dict[str, Any] = {}
        self.state: Slots = {}
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear | nn.Conv2d | GaussianLayer):
                with sampling(False):
                    weight = layer.weight
                if weight.requires_grad and getattr(layer, "groups", 1) == 1:
                    self._layers[name] = layer
                    self.state[f"{name}.units"] = _fresh(weight, earlier.get(f"{name}.units"))

    @contextmanager
    def watching(self) -> Iterator[None]:
        calls = self._calls = []
        handles = [
            layer.register_forward_pre_hook(
                lambda layer, x, name=name: calls.append(_Call(name, layer, x[0].detach()))
            )
            for name, layer in self._layers.items()
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def recycle(self, healthy: Tensor) -> None:
        with sampling(False):
            for before, after in pairwise(self._calls):
                units, inputs = len(before.layer.weight), after.layer.weight.shape[1]
                flattened = before.layer.weight.ndim > after.layer.weight.ndim
                # Layers that read the same tensor stand side by side, like attention's Q, K and V.
                beside = before.x.data_ptr() == after.x.data_ptr()
                if (inputs == units or (flattened and inputs % units == 0)) and not beside:
                    self._recycle(before, after, units, healthy)

    def _recycle(self, before: _Call, after: _Call, units: int, healthy: Tensor) -> None:
        rule, state = self._rule, self.state[f"{before.name}.units"]
        incoming, bias, weight = before.layer.weight, before.layer.bias, after.layer.weight
        outgoing = weight.view(len(weight), units, -1)
        x = after.x if weight.ndim > 2 else after.x.reshape(-1, weight.shape[1])
        activity = x.abs().reshape(len(x), units, -1).mean((0, 2))
        contribution = activity * outgoing.abs().sum((0, 2))
        utility = rule.decay * state["utility"] + (1 - rule.decay) * contribution
        age = state["age"] + 1
        mature = age > rule.maturity
        due = state["due"] + rule.replacement_rate * mature.sum(dtype=state["due"].dtype)
        # Masks in place of index lists keep an accelerator from synchronising.
        rank = torch.where(mature, utility, math.inf).argsort(stable=True).argsort()
        replaced = (rank < due.floor()) & mature & healthy
        new = {"utility": utility * ~replaced, "age": age * ~replaced, "due": due - due.floor()}
        for name, value in new.items():
            state[name].copy_(torch.where(healthy, value, state[name]))
        if replaced.is_cpu and not replaced.any():
            return
        fresh = (2 * torch.rand_like(incoming) - 1) * state["bound"]
        incoming.copy_(torch.where(replaced.view(-1, *[1] * (fresh.ndim - 1)), fresh, incoming))
        outgoing.mul_(~replaced[:, None])
        if bias is not None and bias.requires_grad:
            bias.mul_(~replaced)


def _fresh(weight: Tensor, earlier: dict[str, Tensor] | None) -> dict[str, Tensor]:
    weight = weight.detach()
    state = {
        "utility": weight.new_zeros(len(weight)),
        "age": weight.new_zeros(len(weight), dtype=torch.int64),
        # Replacements owed, a fraction.
        "due": weight.new_zeros((), dtype=checks.widest_float(weight.device)),
        "bound": (3 * weight.square().mean()).sqrt(),  # of uniform weights with the initial RMS
    }
    if earlier and earlier["age"].shape == state["age"].shape:
        return {name: earlier[name].to(value) for name, value in state.items()}
    return state
