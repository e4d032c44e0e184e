import numpy as np
import pandas as pd
import pytest
import scipy

from tests.tables.streams import HEADS, classifier, regressor, shop


def additive(rows=4000):
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.standard_normal((rows, 3)), columns=["wave", "noise", "line"])
    x["$city"] = rng.choice(["a", "b", "c"], rows)
    terms = {"wave": 2 * np.sin(2 * x.wave), "line": 3 * x.line, "$city": 3.0 * (x["$city"] == "b")}
    return x, sum(terms.values()) + 0.3 * rng.standard_normal(rows), terms


def test_shares_follow_the_true_terms_in_any_order_of_columns():
    x, y, terms = additive()
    model = regressor().fit(x, y)
    found = model.explain(x[:200])
    for name, term in terms.items():
        assert np.corrcoef(found[name], term[:200])[0, 1] > 0.95
    assert np.abs(found["noise"]).sum() < 0.02 * np.abs(found.values).sum()
    np.testing.assert_array_equal(model.explain(x[:200].iloc[:, ::-1]), found)
    importances = dict(zip(model.feature_names_in_, model.feature_importances_, strict=True))
    assert sum(importances.values()) == pytest.approx(1)
    assert max(importances, key=importances.get) == "line" and importances["noise"] < 0.02


@pytest.mark.parametrize("head", ["adaptive", "full"])
@pytest.mark.parametrize("outputs", [(), (2,)])
def test_shares_and_base_sum_to_the_prediction(head, outputs):
    x, y = shop()
    model = regressor(head).fit(x, np.column_stack([y, -y]) if outputs else y)
    found = model.explain(x[:9])
    assert found.values.shape == (9, 7, *outputs) and found.columns == list(x)
    np.testing.assert_allclose(found.base + found.values.sum(1), model.predict(x[:9]), rtol=1e-5)


@pytest.mark.parametrize("head", HEADS)
def test_for_classes_they_sum_to_the_log_odds_and_change_nothing(head):
    x, y = shop()
    model = classifier(head).fit(x, np.digitize(y, [100, 140]))
    before, found = model.predict_proba(x), model.explain(x[:9])
    expected = scipy.special.logit(before[:9].max(1))
    np.testing.assert_allclose(found.base + found.values.sum(1), expected, atol=2e-3)
    np.testing.assert_array_equal(model.predict_proba(x), before)


def test_a_text_column_gets_the_credit_for_its_words():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=800)
    notes = [f"order {n} came {['fine', 'broken'][label]} as they say" for n, label in enumerate(y)]
    x = pd.DataFrame({"size": rng.random(800), "note": notes})
    found = classifier().fit(x, y).explain(x[:50])
    assert np.abs(found["note"]).mean() > 10 * np.abs(found["size"]).mean()


def test_the_plot_shows_names_as_text_and_no_rows_give_no_shares():
    x, y, _ = additive(300)
    model = regressor().fit(x.rename(columns={"line": "$a^$"}), y)
    found = model.explain(x[:5].rename(columns={"line": "$a^$"}))
    for ax in (found.plot(), found.plot(0)):
        ax.figure.canvas.draw()
        assert r"\$a^\$" in [label.get_text() for label in ax.get_yticklabels()]
    assert model.explain([]).values.shape == (0, 4)
    with pytest.raises(KeyError, match="none of the columns"):
        found["absent"]
