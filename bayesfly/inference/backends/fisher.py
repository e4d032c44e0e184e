"""The empirical Fisher: the mean of each sample's squared gradient, never a batch's squared."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight
from torch.utils._pytree import tree_map

from bayesfly.common.batch import Batch, TaskKey
from bayesfly.inference.backends.backward import Differentiator
from bayesfly.inference.backends.binding import Binding
from bayesfly.inference.prepared import calling
from bayesfly.models.codes import compiled_search
from bayesfly.models.expansion import Code, FlyExpansion
from bayesfly.models.modes import evaluating
from bayesfly.models.multihead import MultiHead
from bayesfly.models.passes import sampling
from bayesfly.models.stack import LayerCall, Stack

Loss = Callable[[slice], Tensor]  # the mean over some rows of the batch
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, MultiHead)


def from_calls(calls: Sequence[LayerCall], deltas: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """For linear layers, whose gradient for one sample is an outer product, in one product each.

    ``deltas`` are the gradients of the batch's mean loss in the layers' outputs.
    """
    squares = {}
    with torch.no_grad():
        for (x, _, weight, bias), delta in zip(calls, deltas, strict=True):
            x, rows = x.dense(weight.shape[1]) if isinstance(x, Code) else x, delta.shape[-2]
            if delta.ndim == 3:  # several draws, whose sum is one sample's gradient
                total = torch.zeros_like(weight)
                for row in range(rows):
                    total += (delta[:, row].T @ x[:, row]).square() * rows
                squares[weight], delta = total, delta.sum(0)
            else:
                squares[weight] = (delta * delta * rows).T @ (x * x)
            if bias is not None:
                squares[bias] = (delta * delta * rows).sum(0)
    return squares


def of_module(
    binding: Binding,
    leaves: Sequence[Tensor],
    x: calling.Tensors,
    y: Tensor,
    task: TaskKey,
) -> dict[Tensor, Tensor]:
    """For any module. Evaluation mode keeps the samples independent."""
    model, likelihood = binding.trained, binding.likelihood

    def loss(rows: slice) -> Tensor:
        with sampling(False), compiled_search():
            outputs = calling.call(model, tree_map(lambda t: t[rows].clone(), x), task)
        return likelihood.nll(binding.model.logits(outputs, task, likelihood)[None], y[rows]).mean()

    with evaluating(model), calling.recurrent_backward(model), torch.enable_grad():
        if _is_transparent(model) and (found := _layer_by_layer(model, loss, len(y))) is not None:
            return found
        return _row_by_row(leaves, loss, len(y))


def _is_transparent(model: nn.Module) -> bool:
    """Whether each trainable tensor is known to act through one call of its own layer alone."""
    trained = [p for _, p in model.named_parameters(remove_duplicate=False) if p.requires_grad]

    def known(module: Any) -> bool:
        kind = type(module)
        if module._forward_hooks or module._forward_pre_hooks:
            return False
        if kind is nn.Conv2d:
            return module.padding_mode == "zeros" and not isinstance(module.padding, str)
        if kind is nn.Linear or kind in _CONTAINERS:
            return True
        own = kind is FlyExpansion or kind.__module__.startswith("torch.nn.")
        return own and not any(p.requires_grad for p in module.parameters())

    return len(set(trained)) == len(trained) and all(map(known, model.modules()))


def _layer_by_layer(model: nn.Module, loss: Loss, count: int) -> dict[Tensor, Tensor] | None:
    """In one pass. None if some layer does not see one vector or one image a sample."""
    calls: list[tuple[Any, Tensor, Tensor]] = []

    def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if any(p.requires_grad for p in layer.parameters()):
            calls.append((layer, inputs[0].detach(), output))
        return output.clone()  # the next layer may work in place

    layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    hooks = [layer.register_forward_hook(record) for layer in layers]
    try:
        mean = loss(slice(None))
    finally:
        for hook in hooks:
            hook.remove()
    if not calls or any(x.ndim != m.weight.ndim or len(x) != count for m, x, _ in calls):
        return None
    squares: dict[Tensor, Tensor] = {}
    deltas = torch.autograd.grad(mean, [output for _, _, output in calls])
    for (layer, x, output), delta in zip(calls, deltas, strict=True):
        x, delta = x.to(layer.weight.dtype), delta.to(layer.weight.dtype)  # after any autocast
        if isinstance(layer, nn.Linear):
            squares |= from_calls([LayerCall(x, output, layer.weight, layer.bias)], [delta])
        else:
            squares |= _of_convolution(layer, x, delta)
    return squares


def _of_convolution(layer: Any, x: Tensor, delta: Tensor) -> dict[Tensor, Tensor]:
    total, geometry = torch.zeros_like(layer.weight), (layer.stride, layer.padding, layer.dilation)
    for image, error in zip(x.split(1), delta.split(1), strict=True):
        grad = conv2d_weight(image, total.shape, error, *geometry, layer.groups)
        total.addcmul_(grad, grad, value=len(x))
    squares = {layer.weight: total}
    if layer.bias is not None:
        squares[layer.bias] = delta.sum((2, 3)).square().sum(0) * len(x)
    return squares


def _row_by_row(leaves: Sequence[Tensor], loss: Loss, count: int) -> dict[Tensor, Tensor]:
    squares: dict[Tensor, Tensor] = {}
    differentiate = Differentiator()
    for index in range(count):
        grads = differentiate(loss(slice(index, index + 1)), leaves)
        for leaf, grad in zip(leaves, grads, strict=True):
            if grad is not None:
                if leaf not in squares:
                    squares[leaf] = torch.zeros_like(leaf)
                dense = grad.to_dense()
                squares[leaf].addcmul_(dense, dense, value=1 / count)
    return squares


def second_pass(binding: Binding, batches: Iterable[Batch], task: TaskKey) -> dict[Tensor, Tensor]:
    """The Fisher of a whole data set at the present weights. The model is left as it was."""
    binding.mark_sampling()
    leaves = [leaf for weights in binding.weights for leaf in weights.leaves]
    likelihood, stack = binding.likelihood, binding.model.structure.stack
    totals: dict[Tensor, Tensor] = {}
    rows = 0
    for batch in batches:
        x, y = (
            calling.to_device(part, binding.model.caller.device, binding.model.caller.dtype)
            for part in (batch.x, batch.y)
        )
        if isinstance(stack, Stack):
            calls: list[LayerCall] = []
            with torch.enable_grad():
                loss = likelihood.nll(stack.sample(x, torch.zeros_like, calls), y).mean()
                squares = from_calls(
                    calls, torch.autograd.grad(loss, [call.output for call in calls])
                )
        else:
            squares = of_module(binding, leaves, x, y, task)
        for leaf, square in squares.items():
            totals[leaf] = totals.get(leaf, 0) + square * len(y)
        rows += len(y)
    return {leaf: total / rows for leaf, total in totals.items()}
