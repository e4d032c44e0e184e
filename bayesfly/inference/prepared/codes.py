"""Fly codes of clean rows, by the fastest route that the expansion's device allows."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from bayesfly.common.inputs import LARGEST_VALUE, Inputs
from bayesfly.inference.prepared import calling
from bayesfly.models.expansion import Code, FlyExpansion, search
from bayesfly.models.heads.base import CodeBlock


def has_fused_encoder(expansion: FlyExpansion) -> bool:
    gain = expansion.gain
    return gain.is_cpu and gain.dtype is torch.float32


def encode(expansion: FlyExpansion, x: Inputs, fused: bool = True) -> Code:
    assert isinstance(x, np.ndarray)
    if fused and has_fused_encoder(expansion):
        from bayesfly.inference.engines.fused.encoder import encoder_for

        return Code(*map(torch.from_numpy, encoder_for(expansion).encode(x)))
    gain = expansion.gain
    return Code(*expansion.encode(calling.to_device(x, gain.device, gain.dtype)))


class Coder:
    """One expansion's codes on the host. A row that is predicted, then learned, is encoded once."""

    def __init__(self, expansion: FlyExpansion) -> None:
        self.expansion = expansion
        self._latest: tuple[object, bytes, tuple[np.ndarray, np.ndarray]] | None = None

    def sparse(self, x: Inputs, fused: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The active cells and their activities."""
        assert isinstance(x, np.ndarray)
        if not fused or not has_fused_encoder(self.expansion):
            return encode(self.expansion, x, fused=False).on_host()
        from bayesfly.inference.engines.fused.encoder import encoder_for

        encoder = encoder_for(self.expansion)
        if len(x) != 1:
            return encoder.encode(x)
        row = x.tobytes()
        if self._latest is None or self._latest[:2] != (encoder, row):
            self._latest = encoder, row, encoder.encode(x)
        return self._latest[2]

    def block(self, x: Inputs, fused: bool = True, weights: np.ndarray | None = None) -> CodeBlock:
        """All that a head may read of these rows."""
        assert isinstance(x, np.ndarray)
        centre, gain = (t.numpy(force=True) for t in (self.expansion.centre, self.expansion.gain))
        cells, values = self.sparse(x, fused)
        if len(x) == 1:  # a head may write to what it is given
            cells, values = cells.copy(), values.copy()
        return CodeBlock(cells, values, (x - centre) * gain, weights)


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
