"""Let a head correct its probabilities without changing its decisions."""

import numpy as np

_MARGIN = 1e-3  # a lead in logits that float32 can still tell


def keep_labels(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Where another class has overtaken a row's label, lift the label just above it, in place."""
    rows = np.flatnonzero(logits.astype(np.float32).argmax(axis=1) != labels)
    logits[rows, labels[rows]] = logits[rows].max(axis=1) + _MARGIN
    return logits
