"""The noise that all rows of a prediction share."""

import functools

import numpy as np
import torch
from torch import Tensor

from bayesfly.likelihoods.prediction import Outputs
from bayesfly.models.heads.conjugate import Belief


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


def draw_logits(belief: Belief, samples: int, seed: int) -> Outputs:
    """Logits (samples, rows, classes) from a conjugate head's posterior."""
    noise = stratified_noise(samples, belief.logits.shape[1], seed, 0).numpy()
    return Outputs(belief.logits + belief.deviation * noise, belief.novelty)
