"""Split predictive entropy into what lies in the data and what lies in the weights."""

from typing import NamedTuple

import numpy as np

_VALUES_AT_ONCE = 2**15  # so that the intermediate arrays stay in the cache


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
    samples, rows, classes = logits.shape
    shares = np.ones(samples) if shares is None else shares
    shares = shares / shares.sum()
    if logits.min(initial=0) == -np.inf:  # a class that is ruled out would give 0 x infinity
        logits = np.maximum(logits, -1e300, dtype=np.float64)
    probs, entropies = np.empty((rows, classes)), np.empty((rows, samples))
    size = max(_VALUES_AT_ONCE // max(samples * classes, 1), 8)
    for start in range(0, rows, size):
        part = slice(start, start + size)
        probs[part], entropies[part] = _softmax_summary(logits[:, part], shares)

    # Where all samples agree, rounding must leave no trace. Two equal entropies point to such rows.
    agreed = np.flatnonzero(entropies[:, 0] == entropies[:, -1])
    if len(agreed) and samples > 1:
        agreed = agreed[(logits[:, agreed] == logits[0, agreed]).all(axis=(0, 2))]
        probs[agreed] = _softmax_summary(logits[:1, agreed], np.ones(1))[0]

    np.minimum(probs, 1, out=probs)
    total = 0.0 - np.einsum("nc,nc->n", probs, np.log(np.maximum(probs, 1e-300)))
    epistemic = (total - np.einsum("ns,s->n", entropies, shares)).clip(0, total)
    epistemic[agreed] = 0
    aleatoric = total - epistemic
    return probs, Uncertainty(aleatoric + epistemic, aleatoric, epistemic)


def _softmax_summary(logits: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean probabilities (rows, classes), and each sample's entropy (rows, samples).

    With z the logits less their largest, and Z = sum exp(z), the entropy is
    ln Z - sum z exp(z) / Z. That takes one logarithm a sample, not one a class.
    """
    # Classes go first, (classes, rows, samples): NumPy reduces a short last axis slowly.
    shifted = np.array(logits.T, np.float64, order="C")
    shifted -= shifted.max(axis=0)
    odds = np.exp(shifted)
    # NumPy would add a lone column up pairwise, and so round it unlike a column among others.
    norm = odds.sum(axis=0) if odds.size > len(odds) else odds.cumsum(axis=0)[-1]
    entropies = np.log(norm) - np.einsum("cns,cns->ns", odds, shifted) / norm
    return np.einsum("cns,ns->nc", odds, shares / norm), entropies
