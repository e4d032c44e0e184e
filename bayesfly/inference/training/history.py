"""A record of predict-then-learn scores whose size is bounded, however long the stream."""

import numpy as np

MAX_BINS = 1024


class History:
    """Loss and accuracy of the predictions made before learning, in bins of equally many steps.

    When the bins run out, neighbours are merged. Every property has one entry a bin.
    """

    def __init__(self) -> None:
        self._sums = np.zeros((MAX_BINS, 4))  # steps, samples, loss, hits
        self._width = 1
        self._steps = 0

    def add(self, scores: np.ndarray, batch: int) -> None:
        """Append steps of ``batch`` samples, given the summed loss and hits of each."""
        while self._steps + len(scores) > MAX_BINS * self._width:
            merged = self._sums.reshape(-1, 2, 4).sum(axis=1)
            self._sums = np.concatenate([merged, np.zeros_like(merged)])
            self._width *= 2
        if len(scores) == 1:
            loss, hits = scores.tolist()[0]
            sums = self._sums[self._steps // self._width].data  # a memoryview is quicker to index
            for column, value in enumerate((1, batch, loss, hits)):
                sums[column] += value
        else:
            bins = np.arange(self._steps, self._steps + len(scores)) // self._width
            counts = np.broadcast_to((1, batch), scores.shape)
            np.add.at(self._sums, bins, np.hstack([counts, scores]))
        self._steps += len(scores)

    def __len__(self) -> int:
        return -(-self._steps // self._width)

    @property
    def step(self) -> np.ndarray:
        """Steps taken by the end of each bin."""
        return self._column(0).cumsum().astype(np.int64)

    @property
    def samples(self) -> np.ndarray:
        """Samples in each bin."""
        return self._column(1).astype(np.int64)

    @property
    def loss(self) -> np.ndarray:
        """Mean negative log-likelihood, in nats."""
        return self._column(2) / self._column(1)

    @property
    def accuracy(self) -> np.ndarray:
        """Fraction of samples classified correctly. NaN in regression."""
        return self._column(3) / self._column(1)

    def _column(self, index: int) -> np.ndarray:
        return self._sums[: len(self), index]
