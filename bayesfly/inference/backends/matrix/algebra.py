"""Bayes' rule and forgetting on the root R of a covariance C = R R', block by block.

Roots are (blocks, size, size) and rows (blocks, rows, size). A root is only ever multiplied by an
invertible matrix, so C stays positive definite.
"""

import torch
from torch import Tensor

from bayesfly.common import checks


def condition(
    root: Tensor, rows: Tensor, grads: Tensor | None, gradient: Tensor | None
) -> tuple[Tensor, Tensor]:
    """``C <- (C^-1 + A' A)^-1`` in place. Returns a gradient times that, and the trace of A C A'.

    The gradient is ``G' A`` for the rows' own ``grads`` (rows, outputs), or else is given whole, in
    blocks. A block forgets its ties to the others, but the product takes account of them, since
    blocks that each stepped alone would overshoot together.

    With fewer rows than a block is wide, this is Andrews' square-root update::

        B = A R,   L L' = I + B B',   R <- R - R B' L'^-1 (L + I)^-1 B
    """
    whitened = rows @ root
    blocks, count, size = whitened.shape
    if blocks == 1 and count > size:
        inner = (wide := _wide(whitened)).mT @ wide
        _divide(root, _cholesky(inner.clone()).mT)
        gradient = gradient if grads is None else grads.T @ rows
        assert gradient is not None
        return gradient @ root @ root.mT, inner.diagonal(dim1=1, dim2=2).sum()
    wide = _wide(whitened)
    inner = wide @ wide.mT
    trace, shared = inner.diagonal(dim1=1, dim2=2).sum(), inner.sum(0) if blocks > 1 else None
    lower, spread = _cholesky(inner), whitened @ root.mT
    together = lower[0] if shared is None else _cholesky(shared)
    if grads is not None:
        step = torch.cholesky_solve(_wide(grads), together).T.to(root) @ spread
    else:
        assert gradient is not None
        along = gradient @ root
        explained = torch.cholesky_solve(_wide((whitened @ along.mT).sum(0)), together)
        step = (along - explained.T.to(root) @ whitened) @ root.mT
    identity = torch.eye(count, dtype=lower.dtype, device=lower.device)
    inverse = torch.linalg.solve_triangular(lower.mT, identity, upper=True)
    shrink = torch.linalg.solve_triangular(lower + identity, inverse, upper=False, left=False)
    root.baddbmm_(spread.mT, shrink.to(root) @ whitened, alpha=-1)
    return step, trace


def add_precision(root: Tensor, precision: Tensor) -> None:
    """``C <- (C^-1 + P)^-1`` in place, for blocks P that are positive semi-definite."""
    values, vectors = torch.linalg.eigh(_wide(root.mT @ precision @ root))
    root.copy_(root @ (vectors * (1 + values.clamp_min(0)).rsqrt()[:, None]).to(root))


def forget(root: Tensor, offsets: Tensor, kept: float, prior_variance: float) -> Tensor:
    """``C^-1 <- k C^-1 + (1 - k) I / p`` in place, a step back towards the prior.

    Returns what that takes off the rows of ``offsets``, the means less the prior's.
    """
    pull = (1 - kept) / prior_variance
    inner = (root.mT @ root).mul_(pull)
    inner.diagonal(dim1=1, dim2=2).add_(kept)
    upper = torch.linalg.cholesky_ex(inner, upper=True).L
    _divide(root, upper)
    return (offsets @ root @ root.mT).mul_(pull)


def output_root(fisher: Tensor, outputs: int) -> Tensor:
    """The root of ``U = ((S / mean(diag S) + I) / 2)^-1``."""
    mean = fisher.diagonal(dim1=1, dim2=2).sum() / outputs
    identity = torch.eye(fisher.shape[1], dtype=fisher.dtype, device=fisher.device)
    scaled = torch.where(mean > 0, fisher / mean, identity)
    upper = torch.linalg.cholesky_ex((scaled + identity) / 2, upper=True).L
    return torch.linalg.solve_triangular(upper, identity, upper=True).contiguous()


def _cholesky(gram: Tensor) -> Tensor:
    """Of ``I + gram``, which it writes over. The ridge outweighs a large product's rounding."""
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    diagonal.mul_(1 + 4 * gram.shape[-1] * torch.finfo(gram.dtype).eps).add_(1)
    return torch.linalg.cholesky_ex(gram).L


def _divide(root: Tensor, upper: Tensor) -> None:
    root.copy_(torch.linalg.solve_triangular(upper, root.to(upper), upper=True, left=False))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(checks.widest_float(tensor.device))
