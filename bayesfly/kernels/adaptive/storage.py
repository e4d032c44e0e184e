"""Allocate the adaptive head's arrays, and carry what they hold over into larger ones."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from bayesfly.common.wiring import mixed_wiring
from bayesfly.kernels.adaptive import state as layout
from bayesfly.kernels.adaptive.state import (
    FILTERS,
    GROUPS,
    HIDDEN,
    KNOTS,
    READOUTS,
    WIDTH,
    Network,
    NetworkWork,
    Rows,
    State,
    Work,
)
from bayesfly.kernels.memory import aligned_zeros
from bayesfly.kernels.records import ALARM

MOST_OUTPUTS = 64  # in regression
# The names under which the fields of `Stored` are buffers, and so are stored.
_STORED_AS = {"stack_params": "trust", "unit_noise": "loudness"}
BUFFERS = (
    [_STORED_AS.get(field, field) for field in State._fields],
    [f"network_{field}" for field in Network._fields],
    [f"held_{field}" for field in Rows._fields],
)
RECORDS = {
    "past": layout.PAST,
    "trust": layout.STACK_PARAMS,
    "stacks": layout.STACK,
    "counters": layout.COUNTERS,
    "alarm": ALARM,
}
_UNIT_AXES = {
    "means": 1,
    "variances": 1,
    "fired": 1,
    "unit_noise": 0,
    "embeddings": 1,
    "embedding_variances": 1,
}

Stored = tuple[State, Network, Rows]  # with the held rows last


class Sizes(NamedTuple):
    """All that decides the arrays' shapes."""

    kenyon_cells: int
    outputs: int  # that there is room for
    inputs: int
    active_cells: int
    delay: int
    categories: int
    slots: int  # for the categories of a row that is held for the delay

    @property
    def linear(self) -> int:
        return min(self.inputs, layout.MOST_LINEAR)

    @property
    def features(self) -> int:
        """Of the first Kalman filter, padded with zeros to whole cache lines."""
        return -(-(HIDDEN + 1 + self.linear) // 16) * 16

    @property
    def stacks(self) -> int:
        return min(self.outputs, MOST_OUTPUTS)


def room_for(outputs: int) -> int:
    """Rounded up by at most a quarter, so that adding classes one by one copies little."""
    step = max(1, 1 << outputs.bit_length() >> 3)
    return -(-outputs // step) * step


def fresh(sizes: Sizes) -> Stored:
    """The state at its prior, and the empty ring of held rows."""
    cells, outputs, inputs, active, delay, categories, slots = sizes
    copies, units, features = 2 if delay else 1, 1 + cells + inputs + categories, sizes.features
    state = State(
        means=np.zeros((copies, units, READOUTS + 1, outputs), np.float32),
        variances=np.ones((copies, units, READOUTS, outputs), np.float32),
        fired=np.zeros((copies, units), np.int64),
        projection=_projection(sizes.linear),
        coefficients=np.zeros((copies, FILTERS, outputs, features), np.float32),
        covariances=aligned_zeros(copies, FILTERS, features, features),
        own=np.zeros((copies, categories, outputs, 2)),
        unit_noise=np.zeros((units, sizes.stacks, 2), np.float32),
        past=np.zeros((copies, outputs), layout.PAST),
        stack_params=np.zeros((delay + 1, sizes.stacks), layout.STACK_PARAMS),
        stacks=np.zeros(sizes.stacks, layout.STACK),
        counters=np.zeros(1, layout.COUNTERS),
        alarm=np.zeros(1, ALARM),
    )
    state.covariances[:] = np.eye(features)
    state.past["noise"] = state.stacks["noise"] = state.stack_params["slow_error"] = 1
    state.stacks["noise_covariance"] = 0.05 * np.eye(layout.NOISE_TERMS)
    network = fresh_network(copies, sizes.linear, categories, outputs)
    return state, network, blank_rows(delay, inputs, active, slots, sizes.stacks)


def fresh_network(copies: int, numbers: int, categories: int, outputs: int) -> Network:
    """It starts the same in every head. A weight's first value does not depend on the sizes."""
    inputs, units = -(-(1 + numbers) // 16) * 16, numbers * KNOTS + categories
    net = Network(
        first=aligned_zeros(copies, inputs, WIDTH),
        second=aligned_zeros(copies, WIDTH, WIDTH),
        last=aligned_zeros(copies, outputs, WIDTH),
        embeddings=aligned_zeros(copies, units, WIDTH),
        relevance=np.zeros((copies, 2, 1 + GROUPS + numbers)),
        input_covariance=aligned_zeros(copies, inputs, inputs),
        covariances=aligned_zeros(copies, 4, WIDTH, WIDTH),
        embedding_variances=np.ones((copies, units), np.float32),
        residuals=np.zeros((copies, outputs, 4)),
    )
    for seed, (layer, deviation) in enumerate(zip(net[:3], (0.21, 0.125, 0.09), strict=True)):
        layer[:] = deviation * np.random.default_rng(seed).standard_normal(layer.shape[1:])
    net.first[:, 0] *= 2  # the biases
    net.relevance[..., : 1 + GROUPS], net.relevance[..., 1 + GROUPS :] = (
        [[1], [0.13]],
        [[0.6], [0.5]],
    )
    net.input_covariance[:], net.covariances[:] = np.eye(inputs), np.eye(WIDTH)
    net.covariances[:, :2] /= 2
    return net


def start_stacks(state: State, regression: bool) -> None:
    """They begin with equal weight on the slowest readout and the network."""
    variances = np.full(layout.SCORES, layout.STACK_PRIOR)
    if not regression:  # scores between 0 and 1 need larger weights than log probabilities do
        variances[layout.FILTERED : layout.NETWORK] = variances[layout.LAST : layout.FURTHER] = 2.0
    state.stack_params["weights"][..., [0, layout.NETWORK]] = 0.5
    state.stacks["covariance"] = np.diag(variances)


def blank_rows(rows: int, inputs: int, active: int, slots: int, targets: int) -> Rows:
    widths = inputs, active, active, slots, slots, 1 + targets
    kinds = np.float32, np.int32, np.float32, np.int32, np.float32, np.float64
    return Rows(*(np.zeros((rows, w), kind) for w, kind in zip(widths, kinds, strict=True)))


def grown(stored: Stored, before: Sizes, after: Sizes) -> Stored:
    """Larger arrays that hold all that the old ones did."""
    larger, names = fresh(after), State._fields + Network._fields + Rows._fields
    for name, old, new in zip(names, chain(*stored), chain(*larger), strict=True):
        if name in _UNIT_AXES:  # new inputs push the categories back
            old, new = (np.moveaxis(array, _UNIT_AXES[name], 0) for array in (old, new))
            _fill_corner(new[-after.categories :], old[-before.categories :])
            old = old[: -before.categories]
        _fill_corner(new, old)
    return larger


def work_for(sizes: Sizes, slots: int) -> Work:
    active = 1 + sizes.active_cells + sizes.inputs + slots
    return Work(
        latest=np.zeros(2, np.int64),
        probs=np.zeros((READOUTS + 2, sizes.outputs)),
        units=np.zeros(active, np.uint32),
        activity=np.zeros((1 + READOUTS, active), np.float32),
        features=aligned_zeros(2, sizes.features),
        nonzero=np.zeros(sizes.features, np.int32),
        moments=np.zeros((4, READOUTS + 1, sizes.outputs), np.float32),
        scores=np.zeros((sizes.outputs, layout.SCORES)),
        target=np.zeros(sizes.outputs),
        stacked=np.zeros(sizes.outputs),
        terms=np.zeros((3, layout.SCORES + 1)),
        stack_params=np.zeros(sizes.stacks, layout.STACK_PARAMS),
    )


def network_work_for(net: Network, slots: int) -> NetworkWork:
    inputs, columns, outputs = net.first.shape[1], net.relevance.shape[2], net.last.shape[1]
    return NetworkWork(
        inputs=aligned_zeros(2, inputs),
        columns=aligned_zeros(columns, WIDTH),
        relevance=np.zeros((2, columns), np.float32),
        units=np.zeros(2 * inputs + slots, np.uint32),
        amounts=np.zeros(2 * inputs + slots, np.float32),
        active=np.zeros(1, np.int64),
        layers=aligned_zeros(10, WIDTH),
        outputs=np.zeros((2, outputs), np.float32),
        listed=np.zeros(max(WIDTH, columns, outputs), np.int32),
    )


def _fill_corner(new: np.ndarray, old: np.ndarray) -> None:
    new[tuple(map(slice, old.shape))] = old


def _projection(inputs: int) -> np.ndarray:
    """A row of offsets, and then each input's weights. They are the same for every head."""
    rng = np.random.default_rng(0)
    indices, strengths = mixed_wiring(rng, inputs, HIDDEN, min(inputs, max(4, inputs // 8)))
    projection = np.zeros((1 + inputs, HIDDEN), np.float32)
    np.add.at(projection, (1 + indices, np.arange(HIDDEN)[:, None]), strengths)
    projection[0] = rng.standard_normal(HIDDEN)
    return projection
