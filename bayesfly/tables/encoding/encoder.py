"""The one way from a table's rows to a model's, whatever its head."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from bayesfly.common.batch import Batch, Categories
from bayesfly.common.state import State, prefixed, section
from bayesfly.kernels.compiler import jit
from bayesfly.kernels.tables import scale
from bayesfly.models.meaning import Meaning
from bayesfly.tables.columns.layout import Layout, ParsedRows, stack
from bayesfly.tables.columns.reader import Columns, Input
from bayesfly.tables.columns.single_row import SingleRowReader
from bayesfly.tables.columns.text import TIME
from bayesfly.tables.encoding.targets import TargetScale
from bayesfly.tables.encoding.vocabulary import UNKNOWN, Vocabulary


class TableEncoder:
    """Standardises numbers, and gives each category a unit. A row's own values never scale it.

    Args:
        columns: What is known of the input.
        most_categories: Units for categories, beyond which they share.
        follows: Whether the scales move with the stream, which only a head that forgets can bear.
        outputs: Of a regression.
    """

    def __init__(self, columns: Columns, most_categories: int, follows: bool, outputs: int) -> None:
        self.columns, self.follows = columns, follows
        self.rows = 0  # learned from
        self.scales = np.zeros(0, scale.SCALE)
        self.vocabulary = Vocabulary(most_categories)
        self.targets = TargetScale(outputs)
        # After `encode_one`: whether scales are due, and whether it has learned a new category.
        self.scales_are_due = self.latest_was_new = False
        self._single: _SingleRow | None = None

    @property
    def width(self) -> int:
        """Of a batch's ``x``."""
        return max(len(self.scales), 1)

    def adopt(self, layout: Layout) -> None:
        """Take on the columns that further rows have brought."""
        if layout is not self.columns.layout:
            self.columns, self._single = self.columns.under(layout), None
            self.scales = scale.extended(self.scales, [c.kind == TIME for c in layout.owners])

    def blocks(self, X: Any, owner: str = "the estimator") -> Iterator[ParsedRows]:
        """The rows of any table, to predict from. It changes nothing."""
        return (events for _, events in Input(X, owner).blocks(self.columns, self.rows, False))

    def transform(self, X: Any) -> Batch:
        layout = self.columns.layout
        return self.encode(stack([layout.missing_rows(0), *self.blocks(X)]))

    def encode(self, events: ParsedRows) -> Batch:
        """It changes nothing."""
        return Batch(self.numbers(events.numbers), categories=self._categories(events, False))

    def learn(self, events: ParsedRows) -> Batch:
        """Encode rows, and count them. It stops early at a row after which `add_scales` is due."""
        x = np.zeros((len(events.numbers), self.width), np.float32)
        numbers = np.ascontiguousarray(events.numbers)
        done, _ = scale.standardise(self.scales, numbers, True, self.follows, x)
        return Batch(x[:done], categories=self._categories(events.rows(slice(done)), True))

    def encode_one(self, x: Any, y: float | None = None) -> Batch | None:
        """`encode` for a dict, or with a target `learn`, into arrays that the next call reuses.

        None if it is faulty, or would make anything grow. Ctrl-C may leave it at any point.
        """
        single, learning, has_new = self._single, y is not None, False
        if single is None or single.scales is not self.scales:
            regression = len(self.targets.centre) > 0
            single = self._single = _SingleRow(
                self.columns.layout, self.scales, self.width, regression
            )
        reader, (known, batch) = single.reader, single.latest
        if not reader.read(x, learning):
            return None
        if (keys := reader.keys) != known:
            vocabulary = self.vocabulary
            units = vocabulary.listed(keys, False)
            if (has_new := units.count(UNKNOWN) > keys.count(0)) and learning:
                if vocabulary.room_with(keys) > vocabulary.room:
                    return None
                units = vocabulary.listed(keys, True)
            amounts = np.array([[key != 0 for key in keys]], np.float32)
            categories = Categories(np.array([units], np.int32), amounts, single.layout.slots)
            batch = Batch(batch.x, batch.y, None, categories)
            single.latest = None if has_new else keys, batch  # a key keeps its unit for good
        outcome = single.standardise(self.scales, reader.numbers, learning, self.follows, batch.x)
        if y is not None:
            single.target[0], self.scales_are_due = y, outcome[1] == scale.WANTS_MORE
            self.latest_was_new = has_new
            if y < 0:
                self.targets.floor[0] = -np.inf
        return batch

    @property
    def latest_numbers(self) -> np.ndarray:
        """Those of the last `encode_one`, as they came."""
        assert self._single is not None
        return self._single.reader.numbers

    def add_scales(self, room: bool) -> None:
        """Those that new ranges and sentinels are due."""
        self.scales = scale.with_added(self.scales, room)

    def meaning(self, labels: list[Any]) -> Meaning:
        scales, targets, layout = self.scales, self.targets, self.columns.layout
        inputs = [layout.columns, scales[["kind", "source"]].tolist()]
        numbered = {
            "labels": labels,
            "columns": inputs,
            "categories": self.vocabulary.keys.tolist(),
        }
        centres = np.r_[scales["centre"], targets.centre]
        return Meaning(numbered, centres, np.r_[scales["spread"], targets.spread])

    def numbers(self, numbers: np.ndarray) -> np.ndarray:
        assert numbers.shape[1] == self.columns.layout.numbers
        x = np.zeros((len(numbers), self.width), np.float32)
        scale.standardise(self.scales, np.ascontiguousarray(numbers), False, False, x)
        return x

    def _categories(self, events: ParsedRows, learning: bool) -> Categories:
        units = self.vocabulary.cells(events.keys, learning)
        amounts = np.where((events.keys < 0) & (units == UNKNOWN), 0, events.amounts)
        return Categories(units, amounts, self.columns.layout.slots)

    def state_dict(self) -> State:
        state = {f"scale_{field}": self.scales[field] for field in scale.SCALE.names or ()}
        return state | self.vocabulary.state_dict() | prefixed("target_", self.targets.state_dict())

    @classmethod
    def from_state_dict(
        cls, state: State, columns: Columns, most_categories: int, follows: bool, outputs: int
    ) -> Self:
        new = cls(columns, most_categories, follows, outputs)
        new.vocabulary = Vocabulary.from_state_dict(state, most_categories)
        new.targets = TargetScale.from_state_dict(section("target_", state), outputs)
        new.scales = scales = np.zeros(len(state["scale_kind"]), scale.SCALE)
        for field in scale.SCALE.names or ():
            scales[field] = state[f"scale_{field}"]
        # The kernels index by these without a check.
        known = (scales["source"] >= 0) & (scales["source"] < columns.layout.numbers)
        if not (known & (scales["size"] >= 0) & (scales["size"] < scales["values"].shape[1])).all():
            raise ValueError("the scales do not fit the columns")
        return new

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_single": None}


class _SingleRow:
    """The arrays of `encode_one`, which last until the columns or the scales grow."""

    def __init__(self, layout: Layout, scales: np.ndarray, width: int, regression: bool) -> None:
        self.layout, self.scales, self.reader = layout, scales, SingleRowReader(layout)
        x, y = (
            np.zeros((1, width), np.float32),
            np.zeros((1, 1)) if regression else np.zeros(1, np.int64),
        )
        self.target: Any = y.reshape(1).data
        self.latest: tuple[list[int] | None, Batch] = None, Batch(x, y)  # with the keys that it has
        self.standardise = jit.specialised(
            scale.standardise, scales, self.reader.numbers, True, True, x
        )
