"""Choose the centre and scale of a fly model's inputs from a sample."""

import numpy as np


def centre_and_gain(x: np.ndarray, may_share: bool) -> tuple[np.ndarray, np.ndarray]:
    """The mean of each feature, and the inverse of its scale.

    Where ``may_share`` allows it and the features look like measurements in one unit, as pixels
    and embeddings do, they get one scale. Scaling them apart would blow up those that rarely vary.
    """
    centre, extent = x.mean(axis=0), np.ptp(x, axis=0)
    varies = extent > 1e-12 * np.abs(centre)  # by more than rounding
    if not varies.any():
        return centre, 1 / np.where(np.abs(centre) > 1e-12, np.abs(centre), 1)
    deviation = x.std(axis=0)
    if may_share and extent.max() < 10 * np.median(extent[varies]):
        scale = np.full_like(centre, np.sqrt(np.mean(deviation**2)))
    else:
        # The range guards against rare spikes. A constant feature has shown no scale, so it gets a
        # large one, which keeps it from swamping the others if it starts to move.
        scale = np.maximum(deviation, extent / 8)
        scale = np.where(varies, scale, np.maximum(scale.max(), np.abs(centre)))
    return centre, 1 / np.maximum(scale, 1e-20)
