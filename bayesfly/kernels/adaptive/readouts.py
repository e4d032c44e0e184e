"""Run all readouts on a row, teach them, and keep rows for the copy that learns them late.

The stack must be judged on what the readouts said when a row was predicted, not on what they say
once all earlier labels are in. A kernel therefore has five modes:

- PREDICT answers each row.
- LEARN answers a row, judges the stack on that answer, and teaches the readouts. Under a delay
  the answer comes from the late copy.
- FIT_STACK does the first two for labels that came together, with the readouts held still.
- FIT_READOUTS then does the third for the same rows.
- REVISIT teaches them to the network once more. It alone gains from a second pass.
"""

import numpy as np

from bayesfly.kernels.adaptive import kalman, mean_field, network
from bayesfly.kernels.adaptive.state import (
    FIT_READOUTS,
    FIT_STACK,
    GROUPS,
    LEARN,
    Network,
    NetworkWork,
    Rows,
    State,
    Work,
)
from bayesfly.kernels.compiler.jit import subroutine


@subroutine
def lag(now: int, delay: int) -> int:
    """Of the late copy. It grows up to the delay, since a copy that knows nothing tells nothing."""
    return min(delay, now // 3)


@subroutine
def plan(phase: int, mode: int, now: int, delay: int) -> tuple[int, int, bool, bool]:
    """For one of a row's three phases: the copy and its clock, whether it answers, and learns.

    In the last phase the late copy learns the oldest held row.
    """
    late, learns = now - lag(now, delay), mode in (LEARN, FIT_READOUTS)
    if phase == 0:
        return 1, late, mode == LEARN and delay > 0, False
    if phase == 1:
        return 0, now, mode != FIT_READOUTS and not (mode == LEARN and delay > 0), learns
    return 1, late, False, learns and delay > 0 and lag(now + 1, delay) == lag(now, delay)


@subroutine
def select_params(state: State, mode: int, number: int, stacks: int, work: Work) -> int:
    """Put the stacking weights that answer the row into ``work``. Returns the latest's place."""
    now, ring = int(state.counters[0].rows), len(state.stack_params)
    then = now - lag(now, ring - 1) if mode == LEARN else now
    place = (now + (mode in (LEARN, FIT_READOUTS))) % ring
    for stack in range(stacks):
        if mode != FIT_STACK or number == 0:
            work.stack_params[stack] = state.stack_params[then % ring, stack]
        state.stack_params[place, stack] = state.stack_params[now % ring, stack]
    return place


@subroutine
def horizon(state: State, mode: int, rows: int) -> int:
    """How many labels were missing, on average, when a row was predicted."""
    delay = len(state.stack_params) - 1
    return rows // 2 if mode == FIT_STACK else lag(int(state.counters[0].rows), delay)


@subroutine
def groups_of(counters: np.ndarray, rows: Rows) -> int:
    """How many of the first slots belong to columns, each of which has one category a row."""
    return min(int(counters[0].groups), rows.categories.shape[1], GROUPS)


@subroutine
def has_read(state: State, now: int, work: Work) -> bool:
    """Whether nothing has been learned since the last `read`, and there is no other copy."""
    return bool(len(state.means) == 1 and work.latest[0] == now + 1)


@subroutine
def read(
    state: State,
    net: Network,
    copy: int,
    now: int,
    rows: Rows,
    row: int,
    outputs: int,
    work: Work,
    net_work: NetworkWork,
) -> None:
    categories, forgetting = state.own.shape[1], state.counters[0].forgetting
    count = mean_field.gather(state.fired[copy], categories, now, forgetting, rows, row, work)
    mean_field.read((state.means[copy], state.variances[copy]), work, count)
    groups = groups_of(state.counters, rows)
    kalman.featurise(state.projection, groups, rows, row, work.features[0])
    kalman.read(state.coefficients[copy], work.features[0], outputs, work.scores)
    network.read(net, copy, groups, rows, row, outputs, net_work)
    work.latest[0], work.latest[1] = now + 1, count


@subroutine
def step(
    state: State, copy: int, now: int, weight: float, count: int, outputs: int, work: Work
) -> None:
    mean_field.step(state.means[copy], state.variances[copy], count, work)
    forgetting = state.counters[0].forgetting
    kalman.step(
        state.coefficients[copy], state.covariances[copy], weight, forgetting, outputs, work
    )
    for i in range(count):
        state.fired[copy, work.units[i]] = now


@subroutine
def finish(state: State, mode: int, rows: Rows, row: int, held: Rows) -> None:
    """Count a row that the readouts have learned, and hold it for the late copy."""
    if mode in (LEARN, FIT_READOUTS):
        if len(held.inputs):
            _hold(rows, row, held, int(state.counters[0].rows) % len(held.inputs))
        state.counters[0].rows += 1


@subroutine
def _hold(rows: Rows, row: int, held: Rows, place: int) -> None:
    _copy(rows.inputs[row], held.inputs[place])
    _copy(rows.cells[row], held.cells[place])
    _copy(rows.values[row], held.values[place])
    _copy(rows.categories[row], held.categories[place])
    _copy(rows.amounts[row], held.amounts[place])
    _copy(rows.targets[row], held.targets[place])


@subroutine
def _copy(source: np.ndarray, destination: np.ndarray) -> None:
    for i in range(len(destination)):
        destination[i] = source[i] if i < len(source) else 0
