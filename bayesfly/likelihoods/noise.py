"""The noise that all rows of a prediction share."""

import functools

import numpy as np
import torch
from torch import Tensor

from bayesfly.likelihoods.outputs import Belief, Outputs

SAMPLES = 32  # the draws of a prediction, by default


@functools.lru_cache(maxsize=32)
def stratified_noise(samples: int, width: int, seed: int, layer: int) -> Tensor:
    """Standard normal noise (samples, 1, width), with one draw from each quantile band of a unit.

    All rows share these draws, so a lopsided set would bias them all in the same direction.
    """
    rng = np.random.default_rng([seed, layer])
    bands = rng.permuted(np.broadcast_to(np.arange(samples)[:, None], (samples, width)), axis=0)
    half = rng.uniform(1e-6, 1 - 1e-6, ((samples + 1) // 2, width))
    within = np.concatenate([half, 1 - half[: samples // 2][::-1]])  # mirrored about the median
    levels = (bands + np.take_along_axis(within, bands, axis=0)) / samples
    return torch.special.ndtri(torch.from_numpy(levels))[:, None]


@functools.lru_cache(maxsize=32)
def stratified_array(samples: int, width: int, seed: int) -> np.ndarray:
    """The same for a head, in NumPy."""
    return stratified_noise(samples, width, seed, 0).numpy()


def draw_from(belief: Belief, samples: int, seed: int) -> Outputs:
    """Outputs (samples, rows, width) from a head's belief."""
    noise = stratified_array(samples, belief.mean.shape[1], seed)
    return Outputs(belief.mean + belief.deviation * noise, belief=belief)
