import numpy as np
import pandas as pd
import pytest

import bayesfly
from tests.tables.streams import HEADS, classifier, regressor


def table(rows, seed, shifted=False):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.standard_normal((rows, 3)), columns=list("abc"))
    x["shop"] = rng.choice(list("pqr"), rows)
    x["b"] += 4 * shifted * (-1) ** (np.arange(rows) // 75)  # one level would soon be familiar
    return x, (x.a + 0.5 * rng.standard_normal(rows)).to_numpy()


def feed(model, x, y, size):
    """Predict, then learn. Returns the losses."""
    losses, classes = [], y.dtype == bool
    for row, target in zip(x.to_dict("records"), y.tolist(), strict=True) if size == 1 else ():
        if classes:
            losses.append(-np.log(model.predict_proba_one(row).get(target, 1)))
        else:
            losses.append(abs((model.predict_one(row) or 0) - target))
        model.learn_one(row, target)
    for start in range(0, len(y) if size > 1 else 0, size):
        part, wanted = x[start : start + size], y[start : start + size]
        if start and classes:
            losses.extend(-np.log(model.predict_proba(part)[np.arange(size), 1 * wanted]))
        elif start:
            losses.extend(np.abs(model.predict(part) - wanted))
        model.partial_fit(part, wanted)
    return losses


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize(
    ("make", "head"), [*((classifier, h) for h in HEADS), *((regressor, h) for h in HEADS[:2])]
)
def test_it_reports_what_the_user_would_have_measured(make, head, size):
    (x, y), model = table(2500, 0), make(head)
    losses, found = feed(model, x, y > 0 if make is classifier else y, size), model.monitor()
    assert found.loss == pytest.approx(np.mean(losses[-1000:]), rel=0.15)
    assert 0.82 < found.coverage < 0.97 and found.flagged < 0.13
    assert max(found.moved.values()) < 0.15


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize("head", ["adaptive", "full"])
def test_it_names_the_columns_that_moved_and_survives_a_restart(head, size, tmp_path):
    model = regressor(head)
    feed(model, *table(2000, 0), size)
    x, y = table(300, 1, shifted=True)
    feed(model, x.assign(shop="p"), y, size)
    found = model.monitor()
    assert (
        set(list(found.moved)[:2]) == {"b", "shop"} and found.moved["shop"] > 3 * found.moved["a"]
    )
    assert np.nanmax(found.history["flagged"][-2:]) > 0.25
    model.save(tmp_path / "file")
    assert repr(bayesfly.load(tmp_path / "file").monitor()) == repr(found)
    found.plot().canvas.draw()


def test_one_row_is_enough_to_ask():
    model = classifier("full")
    model.learn_one({"a": 1.0}, "x")
    assert np.isnan(model.monitor().loss) and model.monitor().moved == {"a": 0}


@pytest.mark.parametrize("head", ["adaptive", "full"])
def test_the_clock_moving_on_raises_no_alarm(head, tmp_path):
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.standard_normal((4000, 3))).add_prefix("x")
    x["when"] = pd.date_range("2025-01-06", periods=len(x), freq="4min")
    model = bayesfly.FlyClassifier(head, kenyon_cells=200, random_state=0)
    model.partial_fit(x[:3000], x["x0"][:3000] > 0).save(tmp_path / "model")
    scores = model.ood_score(x[3000:])
    assert 0.01 < np.mean(scores > 0.95) < 0.1
    assert np.mean(model.ood_score(x[3000:].assign(x1=8.0)) > 0.95) > 0.9
    np.testing.assert_array_equal(bayesfly.load(tmp_path / "model").ood_score(x[3000:]), scores)
