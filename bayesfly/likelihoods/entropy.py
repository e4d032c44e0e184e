"""Split predictive entropy into what lies in the data and what lies in the weights."""

from typing import NamedTuple

import numpy as np


class Uncertainty(NamedTuple):
    """Entropies in nats, one a row, with ``total = aleatoric + epistemic``.

    Attributes:
        total: That of the mean prediction.
        aleatoric: The part that lies in the data.
        epistemic: The part that comes from not knowing the weights.
    """

    total: np.ndarray
    aleatoric: np.ndarray
    epistemic: np.ndarray


def decompose(
    logits: np.ndarray, shares: np.ndarray | None = None
) -> tuple[np.ndarray, Uncertainty]:
    """The mean probabilities (rows, classes), and their uncertainties.

    ``shares`` weights the samples, which otherwise count equally.
    """
    from bayesfly.kernels.softmax import summarise

    samples = len(logits)
    shares = np.ones(samples) if shares is None else shares
    shares = shares / shares.sum()
    probs, entropies = summarise(logits, shares)

    # Where all samples agree, rounding must leave no trace. Two equal entropies point to such rows.
    agreed = np.flatnonzero(entropies[:, 0] == entropies[:, -1])
    if len(agreed) and samples > 1:
        agreed = agreed[(logits[:, agreed] == logits[0, agreed]).all(axis=(0, 2))]
        probs[agreed] = summarise(logits[:1, agreed], np.ones(1))[0]

    np.minimum(probs, 1, out=probs)
    total = 0.0 - np.einsum("nc,nc->n", probs, np.log(np.maximum(probs, 1e-300)))
    epistemic = (total - np.einsum("ns,s->n", entropies, shares)).clip(0, total)
    epistemic[agreed] = 0
    aleatoric = total - epistemic
    return probs, Uncertainty(aleatoric + epistemic, aleatoric, epistemic)
