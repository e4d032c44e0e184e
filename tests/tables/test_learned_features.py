"""What the adaptive head's network and free text add."""

import numpy as np
import pandas as pd
import pytest

import bayesfly
from tests.tables.streams import HEADS, classifier, regressor


def test_a_number_times_a_category_is_learned_whatever_useless_columns_stand_beside():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"size": rng.standard_normal(6000), "kind": rng.choice(list("abcd"), 6000)})
    signal = x["size"] * x["kind"].map({"a": 2, "b": -2, "c": 1, "d": -1})
    y = signal + 0.3 * rng.standard_normal(6000)

    def error(table):
        found = regressor().fit(table[:5000], y[:5000]).predict(table[5000:])
        return np.sqrt(np.mean((found - y[5000:]) ** 2))

    noise = {f"noise {n}": rng.standard_normal(6000) for n in range(20)}
    clean = error(x)
    assert clean < 0.36  # the noise is 0.3, and an additive model's error 1.6
    assert error(x.assign(**noise)) < 1.2 * clean
    assert error(x.assign(id=[f"x{n}" for n in range(6000)])) < 1.1 * clean


def messages(rows, seed):
    rng, fillers = np.random.default_rng(seed), [f"word{n}" for n in range(40)]
    y = rng.choice(["refund", "delivery", "password"], rows)
    texts = [" ".join(rng.permutation([*rng.choice(fillers, 4), topic])) for topic in y]
    return pd.DataFrame({"text": texts}), y


@pytest.mark.parametrize("head", HEADS)
def test_unseen_messages_are_read_by_their_words_in_any_case(head, tmp_path):
    (x, y), (asked, wanted) = messages(900, 0), messages(100, 1)
    model = classifier(head).fit(x, y)
    assert model.score(asked, wanted) > 0.85
    found = model.predict_proba(asked)
    np.testing.assert_allclose(model.predict_proba(asked.map(str.upper) + "!"), found, atol=1e-6)
    one = model.predict_proba_one(asked.iloc[0].to_dict())
    assert [one[label] for label in model.classes_] == pytest.approx(found[0], abs=1e-6)
    model.save(tmp_path / "file")
    assert b"word1" not in (tmp_path / "file").read_bytes()
    np.testing.assert_allclose(bayesfly.load(tmp_path / "file").predict_proba(asked), found)


def test_names_of_several_words_stay_categories_too():
    names = ["bank of the west", "west of the bank"]
    x = pd.DataFrame({"name": np.random.default_rng(0).choice(names, 600)})
    assert classifier().fit(x, x["name"]).score(x, x["name"]) == 1
