"""What goes wrong in a stream. A mishap alters a table of TRAIN rows and then the test rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from evaluation.trials.tables.streams import TRAIN, Rng, Table

Change = Callable[[Table, Rng], None]
Rows = slice | float  # which rows, or a share of the training rows at random

FIRST, LAST = slice(0, 1), slice(TRAIN - 1, TRAIN)
START, MIDDLE = slice(0, 600), slice(1500, 1800)
ONWARD, ALWAYS = slice(750, None), slice(None)


class Mishap(NamedTuple):
    """A change, and what it may cost.

    Attributes:
        columns: The kinds of columns that it is tried on.
        misleads: Its rows look like true ones, so it may cost what it costs a linear fit.
        drift: The same, but only for a head that does not forget.
        refusable: An error is a right answer too.
        dilutes: It brings inputs that tell nothing, which a head with few cells cannot afford.
    """

    change: Change
    columns: tuple[str, ...] = ("normal",)
    misleads: bool = False
    drift: bool = False
    refusable: bool = False
    dilutes: bool = False


def _chosen(rows: Rows, rng: Rng) -> slice | np.ndarray:
    return rows if isinstance(rows, slice) else np.flatnonzero(rng.random(TRAIN) < rows)


def put(value: Any, rows: Rows, *names: str) -> Change:
    def change(table: Table, rng: Rng) -> None:
        chosen = _chosen(rows, rng)
        for name in names or ["x0"]:
            if isinstance(value, str):
                table.columns[name] = table.columns[name].astype(object)
            table.columns[name][chosen] = value

    return change


def convert(rows: slice, factor: float = 1, shift: float = 0) -> Change:
    def change(table: Table, rng: Rng) -> None:
        table.columns["x0"][rows] = factor * table.columns["x0"][rows] + shift

    return change


def add(values: Callable[[Table, Rng], np.ndarray], count: int = 1) -> Change:
    """Further columns, which tell nothing new."""

    def change(table: Table, rng: Rng) -> None:
        table.columns |= {f"extra{i}": values(table, rng) for i in range(count)}

    return change


def repeat(source: Callable[[np.ndarray], np.ndarray], rows: slice) -> Change:
    """Each of these rows becomes a copy of the row that ``source`` gives for its number."""

    def change(table: Table, rng: Rng) -> None:
        for column in (*table.columns.values(), table.y):
            column[rows] = column[source(np.arange(len(table))[rows])]

    return change


def rename(name: Callable[[int, str], str], rows: slice) -> Change:
    def change(table: Table, rng: Rng) -> None:
        shops = table.columns["shop"]
        shops[rows] = [name(row, shop) for row, shop in enumerate(shops[rows])]

    return change


def put_target(value: float, rows: Rows) -> Change:
    def change(table: Table, rng: Rng) -> None:
        table.y[_chosen(rows, rng)] = value

    return change


def convert_target(rows: slice, factor: float = 1, shift: float = 0) -> Change:
    def change(table: Table, rng: Rng) -> None:
        for values in (table.y, table.expected):
            if values is not None:
                values[rows] = factor * values[rows] + shift

    return change


def _ids(table: Table, rng: Rng) -> np.ndarray:
    return np.array([f"order-{i:x}" for i in rng.integers(2**40, size=len(table))], object)


_SHAPES = ("normal", "skewed", "sparse")
_SHOPS, _TIMES = ("categories",), ("times",)
OF_COLUMNS = {
    "sentinel-first": Mishap(put(-9999, FIRST), ("normal", "skewed")),
    "sentinel-early-run": Mishap(put(-9999, slice(100, 110)), _SHAPES),
    "sentinel-late-run": Mishap(put(-9999, slice(1500, 1520)), ("normal", "mixed")),
    "sentinel-last-run": Mishap(put(-9999, slice(TRAIN - 10, TRAIN))),
    "sentinel-long-run": Mishap(put(-9999, slice(1000, 1200))),
    "sentinel-from-the-start": Mishap(put(-9999, slice(0, 100)), dilutes=True),
    "sentinel-scattered": Mishap(put(-200, 0.1), ("normal", "integers")),
    "sentinel-all-columns": Mishap(put(65535, slice(300, 320), "x0", "x1", "x2", "x3")),
    "huge-values": Mishap(put(3.4e38, 0.003)),
    "infinity": Mishap(put(np.inf, 0.003), refusable=True),
    "stray-text": Mishap(put("error", 0.005), refusable=True),
    "stray-text-first": Mishap(put("unknown", FIRST), refusable=True, dilutes=True),
    "level-shift": Mishap(convert(ONWARD, shift=1000)),
    "unit-shrinks": Mishap(convert(ONWARD, factor=0.001)),
    "unit-grows": Mishap(convert(ONWARD, factor=1000)),
    "unit-changes-back": Mishap(convert(slice(1000, 1300), factor=1000, shift=5000)),
    "sign-flips": Mishap(convert(ONWARD, factor=-1), drift=True),
    "far-from-zero": Mishap(convert(ALWAYS, shift=1.7e9)),
    "tiny-unit": Mishap(convert(ALWAYS, factor=1e-30)),
    "huge-unit": Mishap(convert(ALWAYS, factor=1e30)),
    "subnormal-unit": Mishap(convert(ALWAYS, factor=1e-310), refusable=True),
    "gap-at-the-start": Mishap(put(np.nan, START), dilutes=True),
    "gap-in-the-middle": Mishap(put(np.nan, MIDDLE)),
    "gaps-scattered": Mishap(put(np.nan, 0.1)),
    "blank-rows": Mishap(put(np.nan, slice(0, 50), "x0", "x1", "x2", "x3")),
    "zero-at-the-start": Mishap(put(0, START), misleads=True),
    "stuck-in-the-middle": Mishap(put(0.5, MIDDLE), misleads=True),
    "other-column-wakes": Mishap(put(0, slice(0, 2000), "x1")),
    "other-column-ends": Mishap(put(np.nan, slice(2000, None), "x1"), dilutes=True),
    "constant-columns": Mishap(add(lambda table, rng: np.full(len(table), 0.1), 3)),
    "empty-column": Mishap(add(lambda table, rng: np.full(len(table), np.nan))),
    "copied-column": Mishap(add(lambda table, rng: table.columns["x0"].copy(), 3)),
    "row-numbers": Mishap(add(lambda table, rng: np.arange(len(table)))),
    "identifiers": Mishap(add(_ids), dilutes=True),
    "first-row-repeats": Mishap(repeat(np.zeros_like, START)),
    "one-row-repeats": Mishap(repeat(lambda rows: np.full_like(rows, 1500), MIDDLE)),
    "every-row-thrice": Mishap(repeat(lambda rows: rows - rows % 3, slice(0, TRAIN))),
    "category-gap-at-the-start": Mishap(put(None, START, "shop"), _SHOPS),
    "category-starts-as-number": Mishap(put("12", slice(0, 20), "shop"), _SHOPS),
    "categories-renamed": Mishap(rename(lambda row, shop: shop.upper(), ONWARD), _SHOPS),
    "categories-used-once": Mishap(rename(lambda row, shop: f"stall {row}", START), _SHOPS),
    "time-gap-at-the-start": Mishap(put(np.datetime64("NaT"), START, "when"), _TIMES),
    "time-sentinel": Mishap(put(np.datetime64("1970-01-01"), 0.02, "when"), _TIMES),
}
OF_CLASSES = {
    "label-seen-once": Mishap(put_target(7, FIRST)),
    "labels-wrong": Mishap(put_target(1, 0.05), misleads=True),
    "first-labels-alike": Mishap(put_target(0, slice(0, 300)), misleads=True),
    "labels-swap": Mishap(convert_target(ONWARD, -1, 1), drift=True),
}
OF_TARGETS = {
    "stray-target-first": Mishap(put_target(1e6, FIRST)),
    "stray-target-early": Mishap(put_target(1e6, slice(100, 101))),
    "stray-target-late": Mishap(put_target(1e6, slice(2000, 2001)), ("normal", "categories")),
    "stray-target-last": Mishap(put_target(-1e6, LAST)),
    "first-targets-zero": Mishap(put_target(0, slice(0, 512)), drift=True),
    "target-level-jumps": Mishap(convert_target(slice(1500, None), shift=100), drift=True),
    "target-unit-grows": Mishap(convert_target(ONWARD, factor=1000), drift=True),
    "target-unit-shrinks": Mishap(convert_target(ONWARD, factor=0.01), drift=True),
    "target-far-from-zero": Mishap(convert_target(ALWAYS, shift=1.7e9)),
    "target-tiny-unit": Mishap(convert_target(ALWAYS, factor=1e-30)),
    "target-huge-unit": Mishap(convert_target(ALWAYS, factor=1e30)),
}
