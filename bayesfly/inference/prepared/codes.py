"""Fly codes of clean rows, by the fastest route that the expansion's device allows."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from bayesfly.common.inputs import LARGEST_VALUE, Inputs
from bayesfly.inference.prepared import calling
from bayesfly.models.expansion import Code, FlyExpansion, search


def has_fused_encoder(expansion: FlyExpansion) -> bool:
    return expansion.gain.device.type == "cpu" and expansion.gain.dtype == torch.float32


def encode(expansion: FlyExpansion, x: Inputs, fused: bool = True) -> Code:
    assert isinstance(x, np.ndarray)
    if fused and has_fused_encoder(expansion):
        from bayesfly.inference.engines.fused.encoder import encoder_for

        return Code(*map(torch.from_numpy, encoder_for(expansion).encode(x)))
    gain = expansion.gain
    return Code(*expansion.encode(calling.to_device(x, gain.device, gain.dtype)))


@contextmanager
def fused_search() -> Iterator[None]:
    """Let every expansion that is called, however deep in a model, use the fused encoder."""
    token = search.set(_search)
    try:
        yield
    finally:
        search.reset(token)


def _search(expansion: FlyExpansion, rows: torch.Tensor) -> Code | None:
    if not has_fused_encoder(expansion) or rows.dtype != torch.float32:
        return None
    if not (rows.abs() <= LARGEST_VALUE).all():  # earlier layers may have diverged
        return None
    from bayesfly.inference.engines.fused.encoder import encoder_for

    cells, values = encoder_for(expansion).encode(rows.detach().contiguous().numpy(), raw=True)
    return Code(torch.from_numpy(cells).long(), torch.from_numpy(values))
