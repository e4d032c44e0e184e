"""The columns that a stream has shown, and the place of each in a row of numbers and keys."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bayesfly.common.batch import BadInputError
from bayesfly.tables.columns import calendar, values, words
from bayesfly.tables.columns.fields import CATEGORY, TEXT, Column, Field
from bayesfly.tables.columns.text import NUMBER, TIME

MOST_COLUMNS = 30_000
_SPARSE_NORM = 2.5  # of a row's sparse features together, where a category has 1


class ParsedRows(NamedTuple):
    """Rows as the models take them.

    A key names a category, or a flag, or a word, or a sparse feature: an entry of a wide sparse
    matrix, or of a dict with more keys than there is room for columns. A key of 0 is an empty slot.
    A negative one names a category that counts only if it recurs.
    """

    numbers: np.ndarray  # (n, numbers) float64, with NaN for a missing one
    keys: np.ndarray  # (n, slots) int64: categories, flags, words, then sparse features
    amounts: np.ndarray  # (n, slots) float32

    def rows(self, chosen: Any) -> "ParsedRows":
        return ParsedRows(self.numbers[chosen], self.keys[chosen], self.amounts[chosen])

    def with_sparse(self, keys: np.ndarray, entries: np.ndarray) -> "ParsedRows":
        """Append sparse features, (n, features), squashed and then scaled to one norm a row."""
        if not keys.size:
            return self
        squashed = np.arcsinh(entries)
        # A running sum, which padding with zeros cannot change.
        norm = np.sqrt(np.cumsum(squashed**2, axis=1)[:, -1:])
        scaled = (_SPARSE_NORM * squashed / np.maximum(norm, 1e-300)).astype(np.float32)
        keys = np.hstack([self.keys, keys * (scaled != 0)])
        return ParsedRows(self.numbers, keys, np.hstack([self.amounts, scaled]))


class Place(NamedTuple):
    field: Field
    at: int = 0
    time_slot: int = 0
    slot: int = 0

    def write(self, value: Any, numbers: np.ndarray, keys: np.ndarray, order: str = "") -> None:
        """Put one value into a row that was blank."""
        field, at, time_slot, slot = self
        quantity, key = field.read(value, order)
        if key:
            keys[slot] = key
        if field.quantity is None or math.isnan(quantity):
            return
        if field.quantity.kind == TIME:
            calendar.write(field.name, int(quantity), numbers[at:], keys[time_slot:])
        else:
            numbers[at] = quantity


class Layout:
    """An unchanging list of columns. A layout that has grown keeps the places of the older ones.

    Attributes:
        places: For each name: its field, the first place of its quantity among the numbers and
            among the keys, and the place of its category.
        numbers: Numbers in a row.
        slots: Keys that the columns of categories and of times fill.
        owners: The column of each number.
        texts: The names of the columns of words.
        late: For each number, whether the stream's first row lacked it.
        flags: For each number, the key of its flag, or 0.
        missing_keys: For each slot, the key that stands for a missing category, or 0.
    """

    def __init__(self, columns: Iterable[Column] = ()) -> None:
        self.columns = tuple(columns)
        if len(self.columns) > MOST_COLUMNS:
            raise BadInputError(
                f"X has {len(self.columns):,} columns, past the limit of {MOST_COLUMNS:,}. "
                "A SciPy sparse matrix may have any number"
            )
        self.places: dict[str, Place] = {}
        self.owners: list[Column] = []
        self.slots = 0
        for column in self.columns:
            place = self.places.get(column.name) or Place(Field(column.name))
            if column.kind == TEXT:
                self.places[column.name] = place._replace(field=place.field._replace(text=column))
                continue
            if column.kind == CATEGORY:
                field = place.field._replace(category=column)
                self.places[column.name] = place._replace(field=field, slot=self.slots)
            else:
                field = place.field._replace(quantity=column)
                self.places[column.name] = Place(field, len(self.owners), self.slots, place.slot)
            self.owners += [column] * {CATEGORY: 0, TIME: calendar.NUMBERS}.get(column.kind, 1)
            self.slots += {CATEGORY: 1, TIME: calendar.CATEGORIES}.get(column.kind, 0)
        self.numbers = len(self.owners)
        self.names = list(self.places)
        self.texts = [column.name for column in self.columns if column.kind == TEXT]
        self.only_numbers = all(column.kind == NUMBER for column in self.columns)
        self.late = np.array([column.late for column in self.owners], bool)
        firsts = [place.at for place in self.places.values() if place.field.quantity]
        self.flags = np.zeros(self.numbers, np.int64)
        self.flags[firsts] = [values.key(self.owners[at].name) for at in firsts]
        self.missing_keys = np.zeros(self.slots, np.int64)
        for field, _, _, slot in self.places.values():
            if field.category and not field.category.late:
                self.missing_keys[slot] = values.key(field.name)

    def field(self, name: str) -> Field:
        return self.places[name].field if name in self.places else Field(name)

    def grown(self, fields: Sequence[Field]) -> "Layout":
        """With these fields' columns. New ones are sorted, so that their order cannot matter."""
        if not fields:
            return self
        columns = {(column.name, column.kind): column for column in self.columns}
        for field in sorted(fields, key=natural_order):
            columns |= {(c.name, c.kind): c for c in field[1:] if c}
        return Layout(columns.values())

    def blank(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """The numbers and keys of rows in which all is missing."""
        return np.full((rows, self.numbers), np.nan), np.zeros((rows, self.slots), np.int64)

    def missing_rows(self, rows: int) -> ParsedRows:
        return self.with_flags(*self.blank(rows))

    def with_flags(self, numbers: np.ndarray, keys: np.ndarray) -> ParsedRows:
        """Mark what is missing.

        A column that the first row had is flagged where it is missing. A later one is flagged
        where it is present, so that it changes nothing in the rows that lack it.
        """
        flagged = np.isnan(numbers) != self.late
        if self.slots:
            keys = np.where(keys == 0, self.missing_keys, keys)
        if flagged.any():
            used = flagged.any(axis=0) & (self.flags != 0)
            keys = np.concatenate([keys, flagged[:, used] * self.flags[used]], axis=1)
        return ParsedRows(numbers, keys, (keys != 0).astype(np.float32))

    def with_words(self, rows: ParsedRows, column: Callable[[str], list[Any]]) -> ParsedRows:
        """``column`` gives the rows' values under a name."""
        for name in self.texts:
            rows = rows.with_sparse(*words.of_column(name, column(name)))
        return rows


def natural_order(column: Column | Field) -> tuple[list[Any], str]:
    """By name, with x2 before x10."""
    parts = re.split(r"([0-9]{1,18})", column.name)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], column.name


def stack(blocks: Sequence[ParsedRows]) -> ParsedRows:
    """One block after another. Narrower ones are padded with missing numbers and empty slots."""
    if len(blocks) == 1:
        return blocks[0]
    parts = zip(*blocks, strict=True)
    return ParsedRows(*(padded(p, fill) for p, fill in zip(parts, (np.nan, 0, 0), strict=True)))


def padded(blocks: Sequence[np.ndarray], fill: float) -> np.ndarray:
    shape = sum(map(len, blocks)), max(block.shape[1] for block in blocks)
    whole, start = np.full(shape, fill, blocks[0].dtype), 0
    for block in blocks:
        whole[start : start + len(block), : block.shape[1]] = block
        start += len(block)
    return whole
