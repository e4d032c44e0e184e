"""The step of all of a network's layers that have a matrix posterior."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from bayesfly.inference.backends.matrix.layer import Call, MatrixLayer
from bayesfly.inference.rules.matrix_mesu import MatrixMESU
from bayesfly.models.layer import GaussianLayer
from bayesfly.models.taps import set_tap

_DISTURBANCE = 0.01  # twice the nats that all hidden layers' draws may cost a familiar row
# Where classes lie far apart the loss is flat, and its curvature shows nothing of a draw's cost.
_LEAST_DISTURBANCE = 0.1
Calls = Mapping[MatrixLayer, list[Call]]


def matrix_layers(model: nn.Module, rule: MatrixMESU) -> list[MatrixLayer]:
    """Those that train, and share no weight with another layer."""
    uses = Counter(
        id(child) for module in model.modules() for child in module._modules.values()
    ) + Counter(id(t) for module in model.modules() for t in module._parameters.values())
    layers = [MatrixLayer(m, rule) for m in model.modules() if isinstance(m, GaussianLayer)]
    return [
        layer
        for layer in layers
        if layer.weight.mu.requires_grad
        and all(uses[id(g)] == uses[id(g.mu)] == 1 for g in layer.gaussians)
    ]


@contextmanager
def tapped(layers: Sequence[MatrixLayer]) -> Iterator[None]:
    """Tap the layers for one forward pass and its backward passes."""
    before = [set_tap(layer.module, layer.tap) for layer in layers]
    try:
        for layer in layers:
            layer.tap.outputs, layer.tap.calls, layer.tap.was_read = [], [], False
        yield
    finally:
        for layer, tap in zip(layers, before, strict=True):
            set_tap(layer.module, tap)
            layer.tap.outputs, layer.tap.calls = None, []


@torch.no_grad()
def step(
    calls: Calls, grads: dict[Tensor, Tensor], samples: int, rate: float, bounded: bool
) -> None:
    """Learn from one batch, given the gradients of its summed loss.

    Each layer steps as if the others stood still, and as if an image's patches or a text's tokens
    were independent. So the step is checked for overshooting, unless there is a row a sample and
    the loss's gradient is ``bounded``, as a classifier's is. Those do better with whole steps.
    """
    steps, unchecked = {}, bounded or len(calls) == 1
    for layer, own in calls.items():
        steps[layer] = layer.learn(layer.evidence(own, samples), grads, samples)
        unchecked &= layer.is_dense(sum(call.grad.numel() for call in own), samples)
    factor: Tensor | float = rate
    if not unchecked:  # go no further than the batch's least loss in this direction
        slopes = [layer.slope(steps[layer], own, grads) for layer, own in calls.items()]
        # A classifier's draw of the Fisher includes its gradient, and so counts about twice.
        slope = torch.stack(slopes).sum().abs() * (2 if bounded else 1)
        curvature = _curvature(calls, steps, samples)
        factor = rate * torch.where(slope < curvature, slope / curvature, 1)
    for layer, change in steps.items():
        layer.move(change, factor)
        layer.pass_time(samples)
    temper(calls.keys())


def temper(layers: Collection[MatrixLayer]) -> None:
    """Narrow the hidden layers' draws, until they cost a familiar row little.

    The posterior comes from a linearised network. Draws from its wide directions would leave the
    range in which that holds, and wreck the features. The last layer is linear, so it is exact.
    """
    *hidden, last = sorted(layers, key=lambda layer: layer.tap.latest)
    last.matrix.temperature = 1.0
    allowed = _DISTURBANCE / max(len(hidden), 1)
    for layer in hidden:
        layer.matrix.temperature = allowed / max(layer.matrix.disturbance, _LEAST_DISTURBANCE)


def _curvature(calls: Calls, steps: Mapping[MatrixLayer, Tensor], samples: int) -> Tensor:
    """The loss's second derivative along all the steps together, from the draw of the Fisher."""
    by_sample: list[Tensor] = []
    apart: list[Tensor] = []
    for layer, own in calls.items():
        for call in own:
            products = torch.atleast_2d(
                layer.change_of_outputs(call, steps[layer]).mul_(call.fisher)
            )
            along = products.sum(tuple(range(1, products.ndim))).to(steps[layer])
            (by_sample if len(along) == samples else apart).append(along)
    sums = [*apart, *([torch.stack(by_sample).sum(0)] if by_sample else [])]
    return torch.cat(sums).square().sum()
