"""The sigma at which a converted layer starts. It sets both its noise and the size of its steps."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_FRESH_LAYERS, _TRAINED_LAYERS = 8, 6  # beyond this many converted layers, each gets less


def default_sigma(layer: nn.Module, layers: int, fresh_network: bool) -> float:
    """Wide enough for an untrained layer to learn, or narrow enough to spare a trained one.

    ::

        untrained   min(0.25 / sqrt(fan_in), 0.45 rms) * min(1, sqrt(8 / layers))
        trained     min(0.02, 0.1 rms) * min(1, 6 / layers)

    Here rms is that of the layer's first weight matrix. The noise and the steps of all converted
    ``layers`` add up in the output, so a deep network needs less of both in each.
    """
    tensors = list(layer.parameters(recurse=False))
    weight = next((tensor for tensor in tensors if tensor.ndim > 1), tensors[0]).detach()
    rms = root_mean_square(weight) or math.inf  # zeros say nothing about the scale
    unit = 1 / math.sqrt(weight[0].numel() if weight.ndim > 1 else weight.numel())
    biases = [tensor for tensor in tensors if tensor.ndim == 1]
    if fresh_network or _all_equal(biases, 0) or _as_initialised(weight, unit, rms):
        return min(0.25 * unit, 0.45 * rms) * min(1, math.sqrt(_FRESH_LAYERS / layers))
    return min(0.02, 0.1 * rms) * depth_factor(layers)


def depth_factor(layers: int) -> float:
    """The share of a shallow network's step that each of this many trained layers can take."""
    return _TRAINED_LAYERS / max(layers, _TRAINED_LAYERS)


def root_mean_square(tensor: Tensor) -> float:
    return float(tensor.detach().float().square().mean().sqrt())


def is_fresh(network: nn.Module) -> bool:
    """Whether its normalisation layers show that it has never been trained."""
    counters = [getattr(module, "num_batches_tracked", None) for module in network.modules()]
    if any(counter is not None and counter > 0 for counter in counters):
        return False
    gains: list[Any] = [
        module.weight
        for module in network.modules()
        if "Norm" in type(module).__name__
        and isinstance(getattr(module, "weight", None), nn.Parameter)
    ]
    # Residual networks start some gains at zero.
    return bool(gains) and all(_all_equal([gain], 1) or _all_equal([gain], 0) for gain in gains)


def _all_equal(tensors: Iterable[Tensor], value: float) -> bool:
    """False without a tensor."""
    verdicts = [bool(torch.all(tensor == value)) for tensor in tensors]
    return bool(verdicts) and all(verdicts)


def _as_initialised(weight: Tensor, unit: float, rms: float) -> bool:
    """Whether the weights are zero or uniform. Training soon carries some past the bound.

    Uniform weights have an RMS of 0.58 of their bound, which in torch's own layers is ``unit``.
    Any other bound is only recognised in a layer large enough to measure that ratio.
    """
    largest = float(weight.abs().max())
    within_torchs_bound = largest <= unit and rms > 0.45 * unit
    return within_torchs_bound or (weight.numel() >= 256 and rms > 0.55 * largest)
