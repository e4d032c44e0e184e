"""Rows drawn from the columns' histograms, to stand in for a column whose value is not given."""

from typing import NamedTuple

import numpy as np

from bayesfly.tables.columns import calendar
from bayesfly.tables.columns.text import TIME
from bayesfly.tables.encoding.encoder import TableEncoder
from bayesfly.tables.reports.histograms import AMOUNTS, BINS, EARLIER, RECENT, Histograms
from bayesfly.tables.reports.owners import Owners

_PRIOR = 1e-9 * np.exp(-(BINS**2) / 2)  # for a model that was stored without histograms


class OwnedRows(NamedTuple):
    """Encoded rows, with the column that each slot's unit came from."""

    x: np.ndarray
    units: np.ndarray
    amounts: np.ndarray
    owners: np.ndarray


def draw(
    counts: Histograms, encoder: TableEncoder, owners: Owners, rows: int, seed: int
) -> OwnedRows:
    """The columns are independent, and each is spread evenly over its quantiles."""
    rng, keys = np.random.default_rng(seed), np.r_[0, encoder.vocabulary.keys]
    counts.make_room(encoder.width, len(keys))

    def choose(weights: np.ndarray) -> np.ndarray:
        ends = weights.cumsum()
        return np.searchsorted(ends, ends[-1] * (rng.permutation(rows) + 0.5) / rows)

    x = np.column_stack([BINS[choose(own + _PRIOR)] for own in counts.numbers.sum(axis=0)])
    seen, layout = counts.units[RECENT] + counts.units[EARLIER], encoder.columns.layout
    units = np.zeros((rows, layout.slots), np.int32)
    for slot in range(layout.slots):
        units[:, slot] = choose(seen * (counts.slots == slot))
    for name, (field, at, slot, _) in layout.places.items():
        if field.quantity and field.quantity.kind == TIME:  # whose parts must agree
            inputs = np.flatnonzero(
                np.isin(encoder.scales["source"], at + np.arange(calendar.NUMBERS))
            )
            numbers, own = x[:, inputs], keys[units[:, slot : slot + calendar.CATEGORIES]]
            calendar.write(name, calendar.nearest_times(name, numbers, own), numbers, own)
            x[:, inputs] = numbers
            units[:, slot : slot + calendar.CATEGORIES] = encoder.vocabulary.cells(own, False)

    loose = np.flatnonzero((counts.slots < 0) & (seen > 0))  # flags and words
    present = rng.random((rows, len(loose))) < seen[loose] / max(counts.rows.sum(), 1)
    first = np.argsort(~present, axis=1, kind="stable")[:, : present.sum(axis=1).max()]
    extra = loose[first] * np.take_along_axis(present, first, axis=1)
    amounts = (extra > 0) * counts.units[AMOUNTS, extra] / (seen[extra] + 1e-300)
    return OwnedRows(
        x.astype(np.float32),
        np.hstack([units, extra]).astype(np.int32),
        np.hstack([units > 0, amounts]).astype(np.float32),
        np.hstack([np.tile(owners.slots, (rows, 1)), owners.of_keys(keys[extra])]),
    )
