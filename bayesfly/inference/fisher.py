"""The empirical Fisher: the mean of each sample's squared gradient, never a batch's squared."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from bayesfly.inference import calling, likelihoods
from bayesfly.models.expansion import Code
from bayesfly.models.passes import sampling
from bayesfly.models.stack import Tap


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
    with calling.evaluating(model), torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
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
