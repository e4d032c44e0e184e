"""The empirical Fisher: the mean of each sample's squared gradient, never a batch's squared."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from bayesfly._inputs import Inputs
from bayesfly.inference import calling, likelihoods
from bayesfly.inference.binding import Binding
from bayesfly.models.expansion import Code
from bayesfly.models.modes import evaluating
from bayesfly.models.passes import sampling
from bayesfly.models.stack import Stack, Tap


def from_taps(taps: Sequence[Tap], deltas: Sequence[Tensor | None]) -> dict[Tensor, Tensor]:
    """For linear layers, whose gradient for one sample is an outer product, in one product each.

    ``deltas`` are the gradients of the batch's mean loss in the tapped outputs.
    """
    squares = {}
    with torch.no_grad():
        for (x, _, weight, bias), delta in zip(taps, deltas, strict=True):
            assert delta is not None
            x = x.dense(weight.shape[1]) if isinstance(x, Code) else x
            weighted = delta * delta * len(delta)
            squares[weight] = weighted.T @ (x * x)
            if bias is not None:
                squares[bias] = weighted.sum(0)
    return squares


def row_by_row(
    model: nn.Module,
    leaves: Sequence[Tensor],
    x: calling.Tensors,
    y: Tensor,
    likelihood: likelihoods.OnDevice,
    task: int | str | None,
) -> dict[Tensor, Tensor]:
    """For any module, by one pass a sample. Evaluation mode keeps the samples independent."""
    squares: dict[Tensor, Tensor] = {}
    # cuDNN's recurrent layers refuse a backward pass in evaluation mode.
    with evaluating(model), torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
        for index in range(len(y)):
            rows = slice(index, index + 1)
            with sampling(False):
                outputs = calling.call(model, tree_map(lambda t, rows=rows: t[rows], x), task)
            loss = likelihood.nll(outputs[None], y[rows]).sum()
            grads = torch.autograd.grad(loss, leaves, allow_unused=True)
            for leaf, grad in zip(leaves, grads, strict=True):
                if grad is not None:
                    if leaf not in squares:
                        squares[leaf] = torch.zeros_like(leaf)
                    dense = grad.to_dense()
                    squares[leaf].addcmul_(dense, dense, value=1 / len(y))
    return squares


def second_pass(
    binding: Binding, blocks: Iterable[tuple[Inputs, np.ndarray]], task: int | str | None
) -> dict[Tensor, Tensor]:
    """The Fisher of a whole data set at the present weights. The model is left as it was."""
    binding.mark_sampling()
    leaves = [leaf for weights in binding.weights for leaf in weights.leaves]
    likelihood = likelihoods.on_device(binding.record, binding.device)
    totals: dict[Tensor, Tensor] = {}
    rows = 0
    for block in blocks:
        x, y = (calling.to_device(part, binding.device, binding.dtype) for part in block)
        if isinstance(binding.stack, Stack):
            taps: list[Tap] = []
            with torch.enable_grad():
                loss = likelihood.nll(binding.stack.sample(x, torch.zeros_like, taps), y).mean()
                squares = from_taps(taps, torch.autograd.grad(loss, [tap.output for tap in taps]))
        else:
            squares = row_by_row(binding.model, leaves, x, y, likelihood, task)
        for leaf, square in squares.items():
            totals[leaf] = totals.get(leaf, 0) + square * len(y)
        rows += len(y)
    return {leaf: total / rows for leaf, total in totals.items()}
