"""Run all readouts on a row, teach them, and keep rows for the copy that learns them late."""

import numpy as np

from bayesfly.common.lean import part
from bayesfly.models.heads.adaptive import kalman, mean_field
from bayesfly.models.heads.adaptive.state import GROUPS, Rows, State, Work

# A row is answered, taught to the live copy, and makes the late copy learn the oldest held row.
ANSWER, TEACH, TEACH_LATE = range(3)


@part
def passes(now: int, delay: int, learning: bool) -> int:
    """How many of those passes a row takes. With no delay, the first one also teaches."""
    if not learning or not delay:
        return ANSWER + 1
    return TEACH_LATE + 1 if now >= delay else TEACH + 1


@part
def plan(turn: int, now: int, delay: int, learning: bool, row: int) -> tuple[int, int, int]:
    """The copy that a pass uses, that copy's clock, and the row: for the late pass, in the ring."""
    if not learning or not delay or turn == TEACH:
        return 0, now, row
    return 1, max(now - delay, 0), now % delay if turn == TEACH_LATE else row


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
def hold(rows: Rows, row: int, held: Rows, place: int) -> None:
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
