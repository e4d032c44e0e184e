"""Each column's share of an answer: its Shapley value, estimated from some orders of the columns.

Starting from a row of the background, the columns take their true values one after another, and
each is credited with the change in the output. The changes sum to the whole in every order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesfly.common.batch import BadInputError, Batch, Categories
from bayesfly.evaluation._drawing import axes, bars
from bayesfly.tables.columns.layout import ParsedRows
from bayesfly.tables.columns.reader import SPARSE
from bayesfly.tables.encoding.encoder import TableEncoder
from bayesfly.tables.reports import background
from bayesfly.tables.reports.background import OwnedRows
from bayesfly.tables.reports.histograms import Histograms
from bayesfly.tables.reports.owners import Owners

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ORDERS, _STEPS = 16, 1024  # at most, and the predictions for a row within which they stay
_IMPORTANCE_ROWS, _IMPORTANCE_STEPS = 128, 40_000
_VALUES_AT_ONCE = 2**20


@dataclass(frozen=True, repr=False)
class Explanation:
    """``base + values.sum(axis=1)`` is ``output``. As an array it is ``values``.

    ``explanation["name"]`` gives one column. With several targets, all arrays have one more axis.

    Attributes:
        values: Each column's share, (rows, columns).
        columns: Their names.
        base: The output for a row of which nothing is known, (rows,).
        output: The predicted target, or the predicted class's log odds, (rows,).
    """

    values: np.ndarray
    columns: list[str]
    base: np.ndarray
    output: np.ndarray

    def plot(self, row: int | None = None, *, ax: "Axes | None" = None) -> "Axes":
        """The largest shares of one row, or by default their mean size over all rows."""
        shares = np.abs(self.values).mean(axis=0) if row is None else self.values[row]
        by_name = dict(zip(self.columns, shares.reshape(len(shares), -1).mean(axis=1), strict=True))
        ax = bars(axes(ax), by_name)
        if row is None:
            ax.set(xlabel="mean size of the share")
        else:
            ends = self.base[row].mean(), self.output[row].mean()
            ax.set(xlabel="share, from a base of {:.4g} to the output {:.4g}".format(*ends))
        return ax

    def __getitem__(self, name: Any) -> np.ndarray:
        if str(name) not in self.columns:
            raise KeyError(f"{name!r} is none of the columns {self.columns[:20]}")
        return self.values[:, self.columns.index(str(name))]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"Explanation({len(self)} rows by {len(self.columns)} columns)"


class Explainer:
    """Holds the background and the orders, which are the same for all rows.

    Args:
        answer: Gives a batch's probabilities or targets, (rows, outputs).
    """

    def __init__(
        self, encoder: TableEncoder, counts: Histograms, answer: Callable[[Batch], np.ndarray]
    ) -> None:
        if encoder.columns.source == SPARSE:
            raise BadInputError("a wide sparse matrix has no columns to explain an answer by")
        self._encoder, self._counts, self._answer = encoder, counts, answer
        self._owners, self._outputs = Owners(encoder), len(encoder.targets.centre)
        columns, rng = len(self._owners.names), np.random.default_rng(0)
        pairs = min(max(_STEPS // columns, 2), _ORDERS) // 2
        turns = np.array([rng.permutation(columns) for _ in range(pairs)])
        self._turns = np.vstack([turns, columns - 1 - turns])  # each order, and its reverse
        self._background = background.draw(counts, encoder, self._owners, 2 * pairs, seed=0)

    def explain(self, events: list[ParsedRows], flat: bool) -> Explanation:
        """``flat`` drops the axis of the outputs."""
        owners, parts = self._owners, []
        for block in events:
            x, _, _, categories, *_ = self._encoder.encode(block)
            assert categories is not None
            of_slots = owners.of_keys(block.keys)
            of_slots[:, : len(owners.slots)] = owners.slots
            parts.append(self._shares(OwnedRows(x, categories.units, categories.amounts, of_slots)))
        arrays = map(np.concatenate, zip(*parts, strict=True))
        values, base, output = (array[..., 0] if flat else array for array in arrays)
        return Explanation(values, owners.names, base, output)

    def importances(self) -> np.ndarray:
        """The mean size of each column's share, over rows from the histograms. They sum to 1."""
        count = min(max(_IMPORTANCE_STEPS // self._turns.size, 16), _IMPORTANCE_ROWS)
        rows = background.draw(self._counts, self._encoder, self._owners, count, seed=1)
        sizes = np.abs(self._shares(rows)[0]).mean(axis=0)[: len(self._encoder.columns.names)]
        sizes = sizes / np.maximum(sizes.sum(axis=0), 1e-300)
        return sizes.mean(axis=1)

    def _shares(self, rows: OwnedRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The values (rows, columns, outputs), the base and the output."""
        (orders, columns), outputs = self._turns.shape, max(self._outputs, 1)
        final, start = (self._answer(self._batch(*part[:3])) for part in (rows, self._background))
        chosen = final.argmax(axis=1)
        output = self._output(final, chosen)
        values, base = np.zeros((len(final), columns, outputs)), np.zeros_like(output)
        width = rows.x.shape[1] + rows.units.shape[1] + final.shape[1]
        size = max(_VALUES_AT_ONCE // (width * columns), 1)
        for first in range(0, len(final), size):
            part = slice(first, first + size)
            some = OwnedRows(*(array[part] for array in rows))
            for order, turns in enumerate(self._turns):
                begun = self._output(np.tile(start[order], (len(some.x), 1)), chosen[part])
                answers = self._answer(self._between(some, order)) if columns > 1 else final[:0]
                between = self._output(answers, chosen[part].repeat(columns - 1))
                between = between.reshape(len(some.x), columns - 1, outputs)
                path = np.concatenate([begun[:, None], between, output[part, None]], axis=1)
                values[part] += np.diff(path, axis=1)[:, turns] / orders
                base[part] += begun / orders
        return values, base, output

    def _between(self, rows: OwnedRows, order: int) -> Batch:
        """Each row with 1, 2, and up to all but one of its columns, and the others' stand-ins."""
        turns, slots = self._turns[order], len(self._owners.slots)
        other = OwnedRows(*(array[order] for array in self._background))
        steps = np.arange(1, len(turns))[:, None]
        x = np.where(turns[self._owners.inputs] < steps, rows.x[:, None], other.x)
        own = turns[rows.owners][:, None] < steps
        lent = np.broadcast_to(turns[other.owners] >= steps, (*own.shape[:2], len(other.units)))
        parts = []
        for given, stand_in in zip(rows[1:3], other[1:3], strict=True):
            mine, theirs = given[:, None] * own, stand_in * lent
            joined = mine[..., :slots] + theirs[..., :slots], mine[..., slots:], theirs[..., slots:]
            parts.append(np.concatenate(joined, axis=2))
        count = len(rows.x) * len(steps)
        return self._batch(*(array.reshape(count, array.shape[2]) for array in (x, *parts)))

    def _batch(self, x: np.ndarray, units: np.ndarray, amounts: np.ndarray) -> Batch:
        return Batch(x, categories=Categories(units, amounts, len(self._owners.slots)))

    def _output(self, answers: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """The targets, or the log odds of the ``chosen`` classes."""
        if self._outputs:
            return answers.astype(float)
        own = np.arange(answers.shape[1]) == chosen[:, None]
        sides = [np.log((answers * side).sum(axis=1, dtype=float) + 1e-30) for side in (own, ~own)]
        return (sides[0] - sides[1])[:, None]
