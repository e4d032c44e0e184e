"""Generated tables. A kind of columns gives a signal, from which a kind of target is drawn."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import signal as filters
from scipy import special, stats

TRAIN, TEST = 3000, 1000

Rng = np.random.Generator
Columns = dict[Any, np.ndarray]


@dataclass
class Table:
    """Rows with their targets. In regression, ``expected`` is each target without its noise."""

    columns: Columns
    y: np.ndarray
    expected: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        """A copy of these rows."""
        columns = {name: column[rows].copy() for name, column in self.columns.items()}
        expected = None if self.expected is None else self.expected[rows].copy()
        return replace(self, columns=columns, y=self.y[rows].copy(), expected=expected)

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.columns)

    def losses(self, predicted: np.ndarray) -> np.ndarray:
        """1 for a wrong class; or the squared distance from ``expected``, over y's variance."""
        if self.expected is None:
            return (predicted != self.y).astype(float)
        return ((predicted - self.expected) / (self.y.std() or 1)) ** 2


def _numbers(shape: Callable[[np.ndarray], np.ndarray], width: int = 4) -> "ColumnKind":
    """Columns x0, x1, ... that are ``shape`` of a normal value. The signal is x0's normal value."""

    def draw(rng: Rng, n: int) -> tuple[Columns, np.ndarray]:
        normal = rng.standard_normal((width, n))
        return {f"x{i}": shape(z) for i, z in enumerate(normal)}, normal[0]

    return draw


def _levels(rng: Rng, names: list[str], n: int) -> tuple[np.ndarray, np.ndarray]:
    """Categories, and their effects, which have no relation to their names."""
    drawn = rng.integers(len(names), size=n)
    effects = rng.permutation(stats.norm.ppf((np.arange(len(names)) + 0.5) / len(names)))
    return np.array(names, object)[drawn], effects[drawn]


def _sparse(rng: Rng, n: int) -> tuple[Columns, np.ndarray]:
    values = rng.uniform(1, 2, (8, n)) * (rng.random((8, n)) < 0.1)
    return {f"x{i}": column for i, column in enumerate(values)}, 2 * (values[0] - values[1])


def _flags(rng: Rng, n: int) -> tuple[Columns, np.ndarray]:
    flags = rng.random((4, n)) < 0.5
    return {f"x{i}": column for i, column in enumerate(flags)}, 2.0 * flags[0] - 1


def _categories(rng: Rng, n: int) -> tuple[Columns, np.ndarray]:
    shop, effect = _levels(rng, [f"shop {i}" for i in range(12)], n)
    colour, _ = _levels(rng, ["red", "green", "blue"], n)
    return {"shop": shop, "colour": colour, "x0": rng.standard_normal(n)}, effect


def _times(rng: Rng, n: int) -> tuple[Columns, np.ndarray]:
    seconds = rng.integers(2 * 365 * 86400, size=n)
    when = np.datetime64("2023-01-01", "s") + seconds
    daylight = -np.sqrt(2) * np.cos(2 * np.pi * seconds / 86400)
    return {"when": when, "x0": rng.standard_normal(n)}, daylight


def _mixed(rng: Rng, n: int) -> tuple[Columns, np.ndarray]:
    """Its numbers are exact in single precision and in text, and x1 has gaps."""
    x0, x1 = np.round(64 * rng.standard_normal((2, n))) / 64
    x1[rng.random(n) < 0.1] = np.nan
    shop, effect = _levels(rng, ["north", "south", "east", "west"], n)
    columns = {"x0": x0, "x1": x1, "count": rng.poisson(5, n), "shop": shop}
    return columns | {"when": _times(rng, n)[0]["when"]}, 0.8 * x0 + 0.6 * effect


ColumnKind = Callable[[Rng, int], tuple[Columns, np.ndarray]]
COLUMNS: dict[str, ColumnKind] = {
    "normal": _numbers(lambda z: z),
    "single": _numbers(lambda z: z, width=1),
    "skewed": _numbers(lambda z: np.exp(2 * z)),
    "heavy-tailed": _numbers(lambda z: stats.t.ppf(special.ndtr(z), 1.5)),
    "integers": _numbers(lambda z: np.round(500 + 150 * z).astype(np.int64)),
    "sparse": _sparse,
    "flags": _flags,
    "categories": _categories,
    "times": _times,
    "mixed": _mixed,
}

# A kind of target makes y from the signal, and in regression also y's expected value.
TargetKind = Callable[[Rng, np.ndarray], tuple[np.ndarray, np.ndarray | None]]


def _slow_noise(rng: Rng, n: int) -> np.ndarray:
    """Of variance 1, and with a correlation of 0.9 between one row and the next."""
    return filters.lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], rng.standard_normal(n))


def _plus(noise: Callable[[Rng, np.ndarray], np.ndarray]) -> TargetKind:
    return lambda rng, s: (10 + 3 * s + noise(rng, s), 10 + 3 * s)


def _claims(rng: Rng, s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return rng.gamma(2, 500, len(s)) * (rng.random(len(s)) < 0.1), np.full(len(s), 100.0)


CLASSES: dict[str, TargetKind] = {
    "sign": lambda rng, s: ((s > 0).astype(int), None),
    "noisy": lambda rng, s: ((rng.random(len(s)) < special.expit(1.5 * s)).astype(int), None),
    "unrelated": lambda rng, s: ((rng.random(len(s)) < 0.3).astype(int), None),
    "rare": lambda rng, s: ((s > 1.6).astype(int), None),
    "bands": lambda rng, s: (np.digitize(rng.normal(s, 0.5), [-0.8, 0, 0.8]), None),
    "sticky": lambda rng, s: ((0.5 * s + _slow_noise(rng, len(s)) > 0).astype(int), None),
    "constant": lambda rng, s: (np.ones(len(s), int), None),
}
TARGETS: dict[str, TargetKind] = {
    "linear": _plus(lambda rng, s: 0.3 * rng.standard_normal(len(s))),
    "noisy": _plus(lambda rng, s: 3 * rng.standard_normal(len(s))),
    "heavy-tailed": _plus(lambda rng, s: rng.standard_t(2.5, len(s))),
    "uneven-noise": _plus(lambda rng, s: np.exp(s / 2) * rng.standard_normal(len(s))),
    "sticky": _plus(lambda rng, s: 3 * _slow_noise(rng, len(s))),
    "skewed": lambda rng, s: (np.exp(s / 2 + rng.standard_normal(len(s))), np.exp(s / 2 + 0.5)),
    "counts": lambda rng, s: (1.0 * rng.poisson(np.exp(s / 2 - 1)), np.exp(s / 2 - 1)),
    "mostly-zero": _claims,
    "constant": lambda rng, s: (np.full(len(s), 7.0), np.full(len(s), 7.0)),
}


class Stream(NamedTuple):
    regression: bool
    columns: str = "normal"
    target: str = ""  # by default the one with the least noise

    def __str__(self) -> str:
        return f"{self.columns}-{self.target}" if self.target else self.columns

    def draw(self, seed: int, rows: int = TRAIN + TEST) -> Table:
        rng, kinds = np.random.default_rng(seed), TARGETS if self.regression else CLASSES
        columns, signal = COLUMNS[self.columns](rng, rows)
        return Table(columns, *kinds[self.target or next(iter(kinds))](rng, signal))

    def split(self, seed: int, train: int = TRAIN, test: int = TEST) -> tuple[Table, Table]:
        rows = self.draw(seed, train + test)
        return rows[:train], rows[train:]
