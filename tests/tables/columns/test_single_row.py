"""The single-row reader gives what the reader of dicts gives, or declines."""

import datetime

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesfly.tables.columns import dicts
from bayesfly.tables.columns.layout import Layout
from bayesfly.tables.columns.single_row import SingleRowReader

NUMBERS = st.sampled_from([0, 7, 2.5, True, np.float32(3), float("nan"), None])
COLUMNS = {
    "a": NUMBERS,
    "b": NUMBERS,
    "text": NUMBERS | st.sampled_from(["north", "south", "007", "7", ""]),
    "when": st.sampled_from([datetime.datetime(2025, 3, 1, 9), "2025-03-02 10:30", None]),
}
ROWS = st.fixed_dictionaries({}, optional=COLUMNS) | st.fixed_dictionaries(
    {"a": NUMBERS, "b": NUMBERS}
)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(ROWS, min_size=1, max_size=12))
def test_it_reads_exactly_the_rows_that_add_no_column(rows):
    reader = SingleRowReader(layout := Layout())
    for seen, x in enumerate(rows * 2):
        ((grown, expected),) = dicts.read([x], layout, (), first=not seen, grow=True)
        accepted = reader.read(x, learning=True)
        assert accepted == (grown is layout and x.keys() <= set(layout.names))
        if accepted:
            np.testing.assert_array_equal(reader.numbers, expected.numbers)
            assert reader.keys == expected.keys[0].tolist()
        if grown is not layout:
            reader = SingleRowReader(layout := grown)
