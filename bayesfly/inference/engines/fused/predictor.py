"""Hand a stack of Gaussian layers to the prediction kernel, on torch's threads."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesfly.common import threads
from bayesfly.kernels.compiler.tracing import aligned_zeros
from bayesfly.kernels.network import prediction
from bayesfly.kernels.network.prediction import COLUMNS, UNITS, Entry
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.stack import Dense

# Standard normal noise (samples, 1, width), as a pure function of (samples, width, seed, layer).
Noise = Callable[[int, int, int, int], Tensor]

_WEIGHTS_A_MICROSECOND = 30_000  # for one column of a panel
_SPARSE_WEIGHTS_A_MICROSECOND = 400


class Memory(NamedTuple):
    """One thread's panels. A spread is a variance at first, and then a deviation.

    ``squares`` holds the weights' variances for the units at hand.
    """

    squares: np.ndarray
    hidden: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    row_mean: np.ndarray
    row_spread: np.ndarray


class Predictor:
    """Gaussian layers in contiguous float32. It is valid until a tensor is replaced."""

    def __init__(self, layers: Sequence[Dense], noise: Noise) -> None:
        self._noise = noise
        self._entries = list(map(_entry, layers))
        self._held = [t.detach() for layer in layers for t in layer.module.parameters()]
        self._widest = max(entry.n_out for entry in self._entries)
        self._later_weights = sum(entry.n_in * entry.n_out for entry in self._entries[1:])

    def draw(self, x: np.ndarray, cells: np.ndarray | None, samples: int, seed: int) -> np.ndarray:
        """Outputs (samples, rows, out_features).

        ``x`` holds clean rows if ``cells`` is None, and else the activities of those cells.
        """
        entries, x = self._entries, np.ascontiguousarray(x, np.float32)
        noises = [_repeating(self._noise, samples, e.n_out, seed, i) for i, e in enumerate(entries)]
        table = np.array(entries, np.int64)
        table[:, Entry._fields.index("noise")] = [noise.ctypes.data for noise in noises]
        out = np.empty((entries[-1].n_out, len(x), samples), np.float32)
        moments = COLUMNS * self._widest
        hidden = max(moments, COLUMNS * x.shape[1] if cells is None else 0)

        def run(rows: slice) -> None:
            panels = aligned_zeros(hidden + 4 * moments)
            squares = np.empty(hidden // COLUMNS * UNITS, np.float32)
            memory = Memory(squares, panels[:hidden], *panels[hidden:].reshape(4, -1))
            prediction.draw(table, memory, x, cells, rows.start, rows.stop, out)

        pace = _WEIGHTS_A_MICROSECOND if cells is None else _SPARSE_WEIGHTS_A_MICROSECOND
        first = x.shape[1] * entries[0].n_out / pace
        threads.share(run, len(x), first + samples * self._later_weights / _WEIGHTS_A_MICROSECOND)
        return out.T


def _entry(layer: Dense) -> Entry:
    addresses = []
    for weight in layer.weights:
        assert isinstance(weight, GaussianParameter)
        addresses += [weight.mu.data_ptr(), weight.sigma.data_ptr()]
    return Entry(layer.module.in_features, layer.module.out_features, layer.relu, 0, *addresses)


@functools.lru_cache(maxsize=32)
def _repeating(noise: Noise, samples: int, width: int, seed: int, layer: int) -> np.ndarray:
    """A layer's noise as `Entry` wants it."""
    draws = noise(samples, width, seed, layer)[:, 0].to(torch.float32).numpy()
    return np.ascontiguousarray(draws[np.arange(samples + COLUMNS) % samples].T)
