"""Numbers, times and codes as files and logs spell them, and columns that come and go."""

import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesfly.tables.columns import text
from tests.tables.streams import HEADS, classifier

RNG = np.random.default_rng(0)
WHOLE = RNG.integers(-500, 500, 300)
TIMES = pd.Timestamp("2024") + pd.to_timedelta(RNG.integers(500_000, size=300), unit="min")
every_head = pytest.mark.parametrize("head", HEADS)
quick = settings(max_examples=100, deadline=None, derandomize=True)


def probs(head, values, y, **options):
    rows = [{"a": value} for value in values]
    return classifier(head, **options).fit(rows, y).predict_proba(pd.DataFrame(rows))


@every_head
@pytest.mark.parametrize("first", ["", "NA", " nan "])
def test_numbers_in_text_are_numbers(head, first):
    found = probs(head, [first, *map(str, WHOLE[1:])], WHOLE > 0)
    np.testing.assert_array_equal(found, probs(head, [None, *WHOLE[1:]], WHOLE > 0))


@pytest.mark.parametrize("row", [0, 100])
@pytest.mark.parametrize("word", ["unknown", "E12"])
def test_a_word_among_numbers_decides_nothing(row, word):
    values = [word if at == row else value for at, value in enumerate(WHOLE.tolist())]
    assert np.mean(probs("full", values, WHOLE > 0).argmax(1) == (WHOLE > 0)) > 0.95


@pytest.mark.parametrize("head", HEADS[:2])
@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y/%m/%d %H:%M",
        "%d.%m.%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d %b %Y %H:%M",
    ],
)
def test_times_in_text_are_times(head, spelling):
    y = TIMES.hour >= 12
    found = probs(head, TIMES.strftime(spelling), y)
    np.testing.assert_array_equal(found, probs(head, TIMES, y))


@quick
@given(st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2300, 1, 1)))
def test_any_time_is_read_as_strftime_wrote_it(time):
    seconds = np.datetime64(time, "s").astype(float)
    assert text.interpret(time.isoformat()) == (text.TIME, seconds)
    assert text.interpret(time.strftime("%d/%m/%Y %H:%M:%S"))[1][0] == seconds
    assert text.interpret(time.strftime("%m/%d/%Y %H:%M:%S"))[1][1] == seconds
    assert text.interpret(time.strftime("%H.%M.%S")) == (text.CLOCK, seconds % 86_400)


@quick
@given(st.text("0123456789-/.:+, eTZamMay", max_size=24) | st.text(max_size=8))
def test_no_text_is_refused(spelled):
    model = classifier().partial_fit([{"a": "word"}], [0])
    assert model.predict_one({"a": spelled}) == 0


@pytest.mark.parametrize("values", [["01/02/2024", "01/03/2024"], ["1,5", "2,5"]])
def test_ambiguous_text_is_named(values):
    with pytest.warns(UserWarning, match="Column 'a' has text that is ambiguous"):
        assert probs("full", values, [0, 1]).argmax(1).tolist() == [0, 1]


@pytest.mark.parametrize("first", ["", "NA", None])
def test_dicts_and_frames_agree_on_dates_whose_first_value_is_missing(first):
    rows = [{"a": day, "b": 1.0} for day in [first, *TIMES[1:].strftime("%d/%m/%Y")]]
    found = [
        classifier("full").fit(form(rows), WHOLE > 0).predict_proba(rows)
        for form in (list, pd.DataFrame)
    ]
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize("form", [list, pd.DataFrame])
def test_rows_to_predict_settle_the_order_of_their_own_dates(form):
    model = classifier().fit([{"a": time} for time in TIMES], TIMES.month > 2)
    dates = [datetime.date(2024, 4, 1), datetime.date(2024, 4, 13)]
    expected = model.predict_proba([{"a": date} for date in dates])
    for spelling in ("%d/%m/%Y", "%m/%d/%Y"):
        found = model.predict_proba(form([{"a": date.strftime(spelling)} for date in dates]))
        np.testing.assert_array_equal(found, expected)


def test_single_rows_settle_the_order_of_day_and_month():
    model = classifier()
    with pytest.warns(UserWarning, match="ambiguous"):
        model.learn_one({"a": "12/03/2024"}, 0)
    model.learn_one({"a": "13/03/2024"}, 1)
    found = model.encode([{"a": "01/04/2024"}, {"a": datetime.date(2024, 4, 1)}]).x
    assert found.any() and (found[0] == found[1]).all()


@every_head
@pytest.mark.parametrize("categorical", [None, ["a"]])
def test_a_postcode_is_one_category_with_or_without_its_zero(head, categorical):
    codes = 1000 + 10 * (WHOLE % 8)
    rows = [{"a": f"{code:05}"} for code in codes]
    model = classifier(head, categorical=categorical).fit(rows, codes % 20)
    plain = pd.DataFrame({"a": codes})
    np.testing.assert_array_equal(model.predict_proba(plain), model.predict_proba(rows))
    assert model.score(plain, codes % 20) > 0.95


@every_head
def test_a_code_is_one_category_as_float32_and_as_float64(head):
    codes = (WHOLE[:, None] % 8) / 10
    model = classifier(head, categorical=[0]).fit(codes.astype(np.float32), WHOLE % 2)
    assert model.score(codes, WHOLE % 2) > 0.95


@every_head
@pytest.mark.parametrize("form", [list, pd.DataFrame])
def test_names_that_cannot_be_meant_are_refused(head, form):
    rows = [{"size": value, "age": 1} for value in WHOLE.tolist()]
    model = classifier(head).fit(form(rows), WHOLE > 0)
    before = model.predict_proba(rows)
    for row, message in [
        ({"Size": 1, "Age": 2}, r"\['Size', 'Age'\].*\['size', 'age'\]"),
        ({"size": 1, "AGE": 2}, "do not match"),
        ({"weight": 1}, "do not match"),
        ({"size": 1, 1: 2, "1": 3}, "two columns have the name '1'"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(form([row]), [True])
        with pytest.raises(ValueError, match=message):
            model.predict_one(row)
    np.testing.assert_array_equal(model.predict_proba(rows), before)


@every_head
def test_frames_gain_and_lose_columns_as_dicts_do(head):
    frame, found = pd.DataFrame({"a": WHOLE, "b": WHOLE % 7, "c": TIMES.day_name()}), []
    for form in (lambda part: part, lambda part: part.to_dict("records")):
        model = classifier(head)
        for start, names in [(0, ["a", "b"]), (100, ["c", "b", "a"]), (200, ["a", "c"])]:
            model.partial_fit(form(frame[names][start : start + 100]), WHOLE[:100] > 0)
        found.append(model.predict_proba(form(frame[["b", "c"]])))
    np.testing.assert_array_equal(*found)
