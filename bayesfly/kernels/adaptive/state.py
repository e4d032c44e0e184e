"""What the adaptive head keeps, and the arrays that its kernels work on.

With a delay there are two copies of the readouts: the live one, and one that learns each row
``delay`` rows later, and so stands as the live one did when the present row was predicted.
"""

from typing import NamedTuple

import numpy as np

from bayesfly.kernels.records import LARGEST_KEPT, record

WINDOWS = (1e6, 3000.0, 100.0)  # of the mean-field readouts, in rows
READOUTS = FILTERS = 3
SETTLED = READOUTS  # a fourth set of means: the first readout's, averaged over the last window
HIDDEN = 112  # rectified random features, which the first Kalman filter reads
MOST_LINEAR = 256  # inputs of the Kalman filters. More are summed into this many.
GROUPS = 32  # columns of categories that each have a relevance, and compete for OWN_LAST
WIDTH = 64  # of the network's hidden layers
KNOTS = 17  # embeddings along each of its numbers
FIRST_TARGETS = 20  # from which the scale is taken about their median
NOISE_TERMS = 5
LEVELS = (0.2, 0.5, 0.8, 0.9, 0.95, 0.99)  # of the intervals whose coverage is tracked
STACK_PRIOR = 0.3  # the variance of the stack's weights

# The stack's scores: four sets of means, three filters, the network, and what the past says.
FILTERED = READOUTS + 1
NETWORK = FILTERED + FILTERS
LAST, SMOOTH, OWN_LAST, OWN_SECOND, FURTHER = range(NETWORK + 1, NETWORK + 6)
SCORES = FURTHER + 4
# What a kernel is asked to do with its rows: see `readouts`.
PREDICT, LEARN, FIT_STACK, FIT_READOUTS, REVISIT = range(5)
# The rows of `Work.moments`, and those of an answer.
MEANS, VARIANCES, GRADIENTS, CURVATURES = range(4)
MEAN, LOW, HIGH, EPISTEMIC, NOISE, ANSWERS = range(6)  # LOW and HIGH end the 90% interval
NETWORK_OUTPUTS, NETWORK_GRADIENTS = range(2)

# The recent past of one output, in the targets' own units.
PAST = record(
    weight=(),  # of all rows so far
    centre=(),  # the running mean; for a class, its frequency
    variance=(),
    first=FIRST_TARGETS,  # sorted, and erased once the scale has been taken from them
    far=(),  # targets in a row that lay far from the centre
    last=(),
    before_last=(),
    smooth=(),  # the mean of about five targets
    said=3,  # what three readouts predicted for the last target
    noise=READOUTS,  # each mean-field readout's squared error, in standard units
    given=(),  # the last target, before it was clipped
    level=(),  # the latest far targets that lay close together
    largest=LARGEST_KEPT,
)
# The stacking weights, with all else that a prediction needs, for each of the last delay + 1 rows.
STACK_PARAMS = record(
    weights=SCORES,
    group=(),  # the column of categories whose own last targets have predicted best
    own_is_better=(),  # whether they have beaten the last target of all
    fallback=(),  # the share of the prediction that goes to a plain guess
    fast_error=(),
    slow_error=(),
    noise_weights=NOISE_TERMS,
    widths=len(LEVELS),  # the log of each level's interval over a Gaussian's
)
# What the stack needs only to learn.
STACK = record(
    covariance=(SCORES, SCORES),
    noise=(),
    spreads=SCORES,  # each score's squared error
    noise_covariance=(NOISE_TERMS, NOISE_TERMS),
    group_gains=GROUPS,  # how much better than a plain guess each column's last targets have been
    lag=(),  # the log odds that a plain guess is better than the stack
    readout_losses=READOUTS,
    skew=(),  # the mean of what clipping takes off the errors, in deviations
    errors=(SCORES + 1, SCORES + 1),  # see `convex`
)
COUNTERS = record(rows=(), regression=(), groups=(), forgetting=())  # the last is 1 / N


class Rows(NamedTuple):
    """A block of rows, as the kernels take it."""

    inputs: np.ndarray  # (n, inputs) float32, standardised
    cells: np.ndarray  # (n, k) int32
    values: np.ndarray  # (n, k) float32
    categories: np.ndarray  # (n, slots) int32, where 0 is any category that was never learned
    amounts: np.ndarray  # (n, slots) float32. A slot with 0 is empty.
    targets: np.ndarray  # (n, 1 + targets) float64: the row's weight, then its class or targets


class State(NamedTuple):
    """Views of the head's buffers. Units are the bias, the Kenyon cells, inputs and categories."""

    means: np.ndarray  # (copies, units, READOUTS + 1, outputs)
    variances: np.ndarray  # (copies, units, READOUTS, outputs), as shares of the prior's
    fired: np.ndarray  # (copies, units): the row at which each was last brought up to date
    projection: np.ndarray  # (1 + linear inputs, HIDDEN)
    coefficients: np.ndarray  # (copies, FILTERS, outputs, features)
    covariances: np.ndarray  # (copies, FILTERS, features, features), as shares of the prior's
    own: np.ndarray  # (copies, categories, outputs, 2): each one's OWN_LAST and OWN_SECOND
    unit_noise: np.ndarray  # (units, stacks, 2): a unit's term in the log of the noise; its count
    past: np.ndarray  # (copies, outputs)
    stack_params: np.ndarray  # (delay + 1, stacks)
    stacks: np.ndarray  # (stacks,): one for all classes, or one for each regression output
    counters: np.ndarray  # (1,)
    alarm: np.ndarray  # (1,)


class Network(NamedTuple):
    """More views of the buffers. Variances are shares of the prior's, except a relevance's."""

    first: np.ndarray  # (copies, inputs, WIDTH): the bias, then the linear inputs, then padding
    second: np.ndarray  # (copies, WIDTH, WIDTH)
    last: np.ndarray  # (copies, outputs, WIDTH)
    embeddings: np.ndarray  # (copies, units, WIDTH): each linear input's knots, then categories
    relevance: np.ndarray  # (copies, 2, 1 + GROUPS + linear inputs): means, and variances
    input_covariance: np.ndarray  # (copies, inputs, inputs)
    covariances: np.ndarray  # (copies, 4, WIDTH, WIDTH): U of two layers, then C of two
    embedding_variances: np.ndarray  # (copies, units)
    residuals: np.ndarray  # (copies, outputs, 4): of a regression. See `network_targets`.


class NetworkWork(NamedTuple):
    """What the network computes for one row."""

    inputs: np.ndarray  # (2, inputs): times their relevance, and then C times that
    columns: np.ndarray  # (relevances, WIDTH): what each column adds, before its relevance
    relevance: np.ndarray  # (2, relevances): 0 where unused, and then each column's effect
    units: np.ndarray  # of the active embeddings
    amounts: np.ndarray  # theirs, times the relevance
    active: np.ndarray  # (1,): how many they are
    layers: np.ndarray  # (10, WIDTH)
    outputs: np.ndarray  # (2, outputs)
    listed: np.ndarray  # scratch


class Work(NamedTuple):
    """What is computed for one row."""

    latest: np.ndarray  # one more than the clock at which it was read, and the number of its units
    probs: (
        np.ndarray
    )  # (READOUTS + 2, outputs): the softmax of each set of means, and the network's
    units: np.ndarray  # the active units
    activity: np.ndarray  # (1 + READOUTS, active): their values, and each readout's decay
    features: np.ndarray  # (2, features): those of the Kalman filters, and a filter's gain
    nonzero: np.ndarray  # (features,): the positions of a filter's features that are not 0
    moments: np.ndarray  # (4, READOUTS + 1, outputs) float32
    scores: np.ndarray  # (outputs, SCORES)
    target: np.ndarray  # (outputs,): one-hot, or standardised
    stacked: np.ndarray  # (outputs,): the stack's prediction
    terms: np.ndarray  # (3, SCORES + 1): scratch for the stack's filters
    stack_params: np.ndarray  # (stacks,): as they were when the row was predicted
