"""Take gradients without leaving any on the user's tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node


class Differentiator:
    """Takes the gradients of one network's losses. It looks at the first loss to see how."""

    def __init__(self, leaves: Sequence[Tensor] = ()) -> None:
        """``leaves`` are the network's trainable tensors, if a call may want only some."""
        self._leaves = leaves
        self._reentrant: bool | None = None

    def __call__(
        self, loss: Tensor, wanted: Sequence[Tensor], again: bool = False
    ) -> Sequence[Tensor | None]:
        """None stands for a tensor that the loss does not depend on. ``again`` keeps the graph."""
        if self._reentrant is None:
            self._reentrant = _has_reentrant_checkpoint(loss.grad_fn)
        if not self._reentrant:
            return torch.autograd.grad(loss, wanted, allow_unused=True, retain_graph=again)
        leaves = [tensor for tensor in (*wanted, *self._leaves) if tensor.is_leaf]
        before = [tensor.grad for tensor in leaves]
        try:
            for tensor in leaves:
                tensor.grad = None
            loss.backward(retain_graph=again)
            return [tensor.grad if tensor.is_leaf else None for tensor in wanted]
        finally:
            for tensor, grad in zip(leaves, before, strict=True):
                tensor.grad = grad


def _has_reentrant_checkpoint(root: Node | None) -> bool:
    """That kind of activation checkpoint works under ``backward`` alone."""
    due, seen = [root], set()
    while due:
        node = due.pop()
        if node is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            due += [parent for parent, _ in node.next_functions]
    return False
