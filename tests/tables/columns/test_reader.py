"""Data as users hold it gives the same result as clean data, or a message that names the cause."""

import datetime
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from tests.tables.streams import HEADS, classifier, four_blobs, shop

FRAME, AMOUNT = shop()
LABELS = AMOUNT > 120
X, Y = four_blobs()
every_head = pytest.mark.parametrize("head", HEADS)


def without_gaps(frame):
    return [{k: v for k, v in row.items() if not pd.isna(v)} for row in frame.to_dict("records")]


CONTAINERS = {
    "polars": pl.from_pandas,
    "pyarrow": pa.Table.from_pandas,
    "dicts": lambda frame: frame.to_dict("records"),
    "dicts without the missing": without_gaps,
    "reversed columns": lambda frame: frame.iloc[:, ::-1],
    "nullable types": lambda frame: frame.convert_dtypes(),
    "arrow types": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda frame: frame.astype(object),
    "categories": lambda frame: frame.astype({"city": "category"}),
    "seconds": lambda frame: frame.astype({"when": "M8[s]", "wait": "m8[ms]"}),
    "zoned": lambda f: f.assign(when=f.when.dt.tz_localize("UTC").dt.tz_convert("Europe/Oslo")),
}


@pytest.mark.parametrize("head", HEADS[:2])
@pytest.mark.parametrize("convert", CONTAINERS.values(), ids=CONTAINERS)
def test_every_container_gives_the_same_result(head, convert):
    plain = classifier(head).partial_fit(FRAME[:70], LABELS[:70])
    expected = plain.partial_fit(FRAME[70:], LABELS[70:]).predict_proba(FRAME)
    other = classifier(head).partial_fit(convert(FRAME[:70]), LABELS[:70])
    other.partial_fit(convert(FRAME[70:]), LABELS[70:])
    np.testing.assert_array_equal(other.predict_proba(convert(FRAME)), expected)
    np.testing.assert_array_equal(other.predict_proba(FRAME), expected)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.datetimes(datetime.datetime(1800, 1, 1), datetime.datetime(2200, 1, 1)),
    st.integers(-720, 720),
)
def test_the_same_instant_gives_the_same_answer(instant, minutes):
    model = classifier().fit(FRAME[["when"]], LABELS)
    zone = datetime.timezone(datetime.timedelta(minutes=minutes))
    zoned = instant.replace(tzinfo=datetime.UTC).astimezone(zone)
    expected = model.predict_proba(pl.DataFrame({"when": [instant]}))
    for value in (instant, zoned, np.datetime64(instant, "ns"), pd.Timestamp(zoned)):
        np.testing.assert_array_equal(model.predict_proba([{"when": value}]), expected)
    assert (
        model.predict_proba([{"when": instant + datetime.timedelta(hours=7)}]) != expected
    ).all()


@every_head
def test_categories_calendars_and_gaps_are_learned(head):
    rng, n = np.random.default_rng(0), 900
    code, gap = rng.integers(12, size=n), rng.random(n) < 0.5
    when = pd.Timestamp("2024") + pd.to_timedelta(rng.integers(24 * 60, size=n), unit="h")
    for frame, y, options in [
        (pd.DataFrame({"name": [f"shop {c}" for c in code]}), code % 3, {}),
        (pd.DataFrame({"code": code * 1001}), code % 3, {"categorical": ["code"]}),
        (pd.DataFrame({"when": when}), when.day_of_week >= 5, {}),
        (np.where(gap, np.nan, rng.normal(size=n))[:, None], gap, {}),
    ]:
        assert (
            classifier(head, **options).fit(frame[:700], y[:700]).score(frame[700:], y[700:]) > 0.9
        )


@pytest.mark.parametrize("head", ["adaptive", "full", "mean-field"])
def test_a_key_that_comes_late_is_learned_and_one_that_goes_is_missed(head):
    model, rng = classifier(head), np.random.default_rng(0)
    model.fit([{"old": value, "all": 1} for value in rng.normal(size=40)], rng.integers(2, size=40))
    new = rng.normal(5000, 100, 500)
    rows = [{"new": value, "all": 1} for value in new]
    assert (
        model.partial_fit(rows[:400], new[:400] > 5000).score(rows[400:], new[400:] > 5000) > 0.85
    )
    assert model.feature_names_in_.tolist() == ["old", "all", "new"]


def test_a_bag_of_words_outgrows_the_columns_and_is_still_learned():
    rng, y = np.random.default_rng(0), np.arange(700) % 2
    rows = [{f"noise {w}": 1 for w in rng.integers(9999, size=8)} for _ in y]
    for row, label in zip(rows[50:], y[50:], strict=True):
        row[f"word {2 * rng.integers(10) + label}"] = 1
    order = rng.permutation(np.arange(50, 700))
    model = classifier().fit(rows[:50], y[:50])
    model.partial_fit([rows[at] for at in order[:550]], y[order[:550]])
    assert model.score([rows[at] for at in order[550:]], y[order[550:]]) > 0.9
    assert model.n_features_in_ <= 8 + 128


@pytest.mark.parametrize("head", HEADS[:2])
def test_sparse_matrices_equal_dense_ones_and_wide_ones_stay_sparse(head):
    thin = np.where(X[:100] > 0, X[:100], 0)
    dense = classifier(head).fit(thin, Y[:100]).predict_proba(thin)
    found = classifier(head).fit(sparse.csc_matrix(thin), Y[:100])
    np.testing.assert_array_equal(found.predict_proba(sparse.coo_array(thin)), dense)

    rng, y = np.random.default_rng(0), Y[:500]
    words = np.c_[rng.integers(2**24, size=500), 4 * rng.integers(5, size=500) + y]
    rows = np.repeat(np.arange(500), 2)
    wide = sparse.csr_array((np.ones(1000), (rows, words.ravel())), shape=(500, 2**24))
    tracemalloc.start()
    score = classifier(head).fit(wide[:400], y[:400]).score(wide[400:], y[400:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert score > 0.9 and peak < 2**26  # one dense row would take twice that


def test_masked_features_are_missing_and_masked_labels_refused():
    mask = np.random.default_rng(0).random((100, 8)) < 0.2
    masked, gaps = (
        np.ma.array(np.where(mask, 1e9, X[:100]), mask=mask),
        np.where(mask, np.nan, X[:100]),
    )
    expected = classifier().fit(gaps, Y[:100]).predict_proba(gaps)
    np.testing.assert_array_equal(classifier().fit(masked, Y[:100]).predict_proba(masked), expected)
    with pytest.raises(ValueError, match="index 7.* no label"):
        classifier().fit(gaps, np.ma.array(Y[:100], mask=np.arange(100) == 7))


@pytest.mark.parametrize("as_dicts", [False, True])
@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("price", -np.inf, "an infinity"),
        ("price", 10**400, "past the limit"),
        ("when", 7, "not a time"),
        ("when", "10/03/2024", "either order"),
        ("wait", 3.0, "not a duration"),
        ("city", ["Oslo"], "must be a string"),
    ],
    ids=["infinity", "huge", "time", "date", "duration", "list"],
)
def test_a_bad_value_is_named_and_nothing_is_lost(column, value, message, as_dicts):
    model, rows = classifier().fit(FRAME, LABELS), FRAME.to_dict("records")
    before = model.predict_proba(FRAME)
    rows[90][column] = value
    with pytest.raises(ValueError, match=f"index 90\\) has .*{message}.*'{column}'"):
        model.partial_fit(
            rows if as_dicts else pd.DataFrame(rows, dtype=object), ["new"] * len(rows)
        )
    np.testing.assert_array_equal(model.predict_proba(FRAME), before)


def test_limits_and_misnamed_columns_are_refused():
    for model, x, y, message in [
        (classifier(), np.zeros((1, 30_001)), [0], "limit of 30,000"),
        (classifier(), np.zeros((50_001, 1)), np.arange(50_001), "limit of 50,000"),
        (classifier(categorical="town"), FRAME, LABELS, "'town', which is not a column"),
        (classifier().fit(X[:9], Y[:9]), [{"a": 1.0}], [0], "learned from arrays"),
        (classifier("full", delay=5), X, Y, "delay= needs head='adaptive'"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(x, y)
