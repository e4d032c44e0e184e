"""Split predictive entropy into what lies in the data and what lies in the weights."""

from typing import NamedTuple

import numpy as np


class Uncertainty(NamedTuple):
    """Entropies in nats, one a row, with ``total = aleatoric + epistemic``."""

    total: np.ndarray
    aleatoric: np.ndarray
    epistemic: np.ndarray


def decompose(
    logits: np.ndarray, shares: np.ndarray | None = None
) -> tuple[np.ndarray, Uncertainty]:
    """The mean probabilities (rows, classes), and their uncertainties.

    ``shares`` weights the samples, which otherwise count equally.
    """
    shares = np.ones(len(logits)) if shares is None else shares
    shares = shares / shares.sum()
    # Classes go first: NumPy reduces a short last axis slowly.
    wide = np.ascontiguousarray(np.moveaxis(logits, 2, 0), dtype=np.float64)
    probs = np.exp(wide - wide.max(axis=0))
    probs /= probs.sum(axis=0)
    # Averaging the differences from one sample makes the mean of identical samples exact.
    mean = (probs[:, :1] + np.einsum("s,csn->cn", shares, probs - probs[:, :1])[:, None]).clip(0, 1)
    entropies = _entropy(np.concatenate([mean, probs], axis=1))
    total = entropies[0]
    epistemic = np.einsum("s,sn->n", shares, total - entropies[1:]).clip(0, total)
    aleatoric = total - epistemic
    return mean[:, 0].T.copy(), Uncertainty(aleatoric + epistemic, aleatoric, epistemic)


def _entropy(probs: np.ndarray) -> np.ndarray:
    return 0.0 - (probs * np.log(np.maximum(probs, 1e-300))).sum(axis=0)
