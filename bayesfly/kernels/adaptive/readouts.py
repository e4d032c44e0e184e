"""Run all readouts on a row, teach them, and keep rows for the copy that learns them late.

The stack must be judged on what the readouts said when a row was predicted, not on what they say
once all earlier labels are in. A kernel therefore has four modes:

- PREDICT answers each row.
- LEARN answers a row, judges the stack on that answer, and teaches the readouts. Under a delay
  the answer comes from the late copy.
- JUDGE does the first two for labels that came together, with the readouts held still.
- TEACH then does the third for the same rows.
"""

import numpy as np

from bayesfly.kernels.adaptive import kalman, mean_field
from bayesfly.kernels.adaptive.state import GROUPS, JUDGE, LEARN, TEACH, Rows, State, Work
from bayesfly.kernels.compiler.lean import part


@part
def lag(now: int, delay: int) -> int:
    """Of the late copy. It grows up to the delay, since a copy that knows nothing tells nothing."""
    return min(delay, now // 3)


@part
def plan(turn: int, mode: int, now: int, delay: int) -> tuple[int, int, bool, bool]:
    """For one of a row's three turns: the copy and its clock, whether it answers, and learns.

    In the last turn the late copy learns the oldest held row.
    """
    late, teaches = now - lag(now, delay), mode in (LEARN, TEACH)
    if turn == 0:
        return 1, late, mode == LEARN and delay > 0, False
    if turn == 1:
        return 0, now, mode != TEACH and not (mode == LEARN and delay > 0), teaches
    return 1, late, False, teaches and delay > 0 and lag(now + 1, delay) == lag(now, delay)


@part
def open_trust(state: State, mode: int, number: int, stacks: int, work: Work) -> int:
    """Put the trust that answers the row into ``work``. Returns where the latest one is."""
    now, ring = int(state.counters[0].rows), len(state.trust)
    then = now - lag(now, ring - 1) if mode == LEARN else now
    place = (now + (mode in (LEARN, TEACH))) % ring
    for stack in range(stacks):
        if mode != JUDGE or number == 0:
            work.trust[stack] = state.trust[then % ring, stack]
        state.trust[place, stack] = state.trust[now % ring, stack]
    return place


@part
def horizon(state: State, mode: int, rows: int) -> int:
    """How many labels were missing, on average, when a row was predicted."""
    return rows // 2 if mode == JUDGE else lag(int(state.counters[0].rows), len(state.trust) - 1)


@part
def groups_of(counters: np.ndarray, rows: Rows) -> int:
    """How many of the first slots belong to columns, each of which has one category a row."""
    return min(int(counters[0].groups), rows.categories.shape[1], GROUPS)


@part
def read(
    state: State, copy: int, now: int, rows: Rows, row: int, outputs: int, again: bool, work: Work
) -> int:
    """Returns the number of active units. ``again`` says that the row is the one read last."""
    if again and len(state.means) == 1 and work.latest[0] == now + 1:
        return int(work.latest[1])
    categories, forgetting = state.own.shape[1], state.counters[0].forgetting
    count = mean_field.gather(state.fired[copy], categories, now, forgetting, rows, row, work)
    mean_field.read(state.means[copy], state.variances[copy], count, work)
    groups = groups_of(state.counters, rows)
    kalman.featurise(state.projection, groups, rows, row, work.features[0])
    kalman.read(state.coefficients[copy], work.features[0], outputs, work.scores)
    work.latest[0], work.latest[1] = now + 1, count
    return count


@part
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


@part
def finish(state: State, mode: int, rows: Rows, row: int, held: Rows) -> None:
    """Count a row that the readouts have learned, and hold it for the late copy."""
    if mode in (LEARN, TEACH):
        if len(held.inputs):
            _hold(rows, row, held, int(state.counters[0].rows) % len(held.inputs))
        state.counters[0].rows += 1


@part
def _hold(rows: Rows, row: int, held: Rows, place: int) -> None:
    _copy(rows.inputs[row], held.inputs[place])
    _copy(rows.cells[row], held.cells[place])
    _copy(rows.values[row], held.values[place])
    _copy(rows.categories[row], held.categories[place])
    _copy(rows.amounts[row], held.amounts[place])
    _copy(rows.targets[row], held.targets[place])


@part
def _copy(source: np.ndarray, destination: np.ndarray) -> None:
    for i in range(len(destination)):
        destination[i] = source[i] if i < len(source) else 0
