"""Where the kernels find each number. Plain integers, which compile faster than enumerations."""

import numpy as np

# A cluster's row of statistics.
MASS = 0  # the rows that it stands for, as of AGE
AGE = 1  # the clock's age at its latest row
SEEN = 2  # the clock's rows at its latest row
PICKED = 3  # the rows that it has learned from, as of AGE
SKIP = 4  # in a class's first cluster: the share of that class's rows that is passed over
LATELY = 5  # about how many of its class's latest few rows it took
TOTAL = 6  # the mean squared distance from its mean
REST = 7  # the part of TOTAL that lies outside its directions
VARIANCES = 8  # from here on, the variance along each direction

# A row's measures.
SIZE = 0  # log Mahalanobis distance from the nearest cluster
ANGLE = 1  # log of the share of its squared length that the best cluster cannot rebuild
MARGIN = 2  # log of that residual over the second best cluster's
ERROR_PROB = 3  # 1 less the largest probability that the model itself predicted
BEST = 4  # the cluster that leaves the least residual
MISS = 4  # in a history instead: 1 if that cluster was not of the row's class
MEASURES = 5
# Finite, so that two equal state dicts compare as equal.
UNKNOWN = -1.0  # the ERROR_PROB of a head that does not predict while it learns
FAR = 1e100  # the distance from no cluster at all
VOID = 230.0  # a SIZE from which on a history's entry does not count. It is about log(FAR).

# The clock.
ROWS = 0
WINDOWS = 1

LIFETIME = 3.0  # windows without a row, after which a cluster is forgotten


def masses(stats: np.ndarray, clock: np.ndarray) -> np.ndarray:
    """The rows that each cluster stands for now."""
    idle = clock[WINDOWS] - stats[:, AGE]
    return stats[:, MASS] * np.exp(-idle) * (idle <= LIFETIME)
