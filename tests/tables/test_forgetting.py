import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesfly
from tests.tables.streams import HEADS, answers, classifier, regressor, shop

X, Y = shop(400)
X = X.drop(columns=["rating", "when"])  # so that the first rows bring all categories


@pytest.mark.parametrize("make", [classifier, regressor])
@settings(max_examples=5)
@given(seed=st.integers(0, 99))
def test_answers_equal_those_of_a_model_that_never_saw_the_rows(make, seed):
    rng, y = np.random.default_rng(seed), Y if make is regressor else np.digitize(Y, [100, 140])
    bad, weights = (rng.random(400) < 0.2) & (np.arange(400) > 100), rng.uniform(0.5, 2, 400)
    spoiled = np.where(bad, rng.permutation(y), y)
    model = make("full").partial_fit(X, spoiled, sample_weight=weights)
    clean = make("full").partial_fit(X[~bad], y[~bad], sample_weight=weights[~bad])
    assert not np.allclose(answers(model, X), answers(clean, X), rtol=1e-3)
    model.forget(X[bad][::-1].iloc[:, ::-1], spoiled[bad][::-1], sample_weight=weights[bad][::-1])
    np.testing.assert_allclose(answers(model, X), answers(clean, X), rtol=1e-5, atol=1e-6)
    assert model.n_samples_seen_ == clean.n_samples_seen_


def test_a_row_of_the_warm_up_leaves_the_checkpoint(tmp_path):
    model = regressor("full", warm_up=512).partial_fit(X, Y)
    for is_held in (True, False):
        model.save(tmp_path / "file")
        assert (np.float64(X.price[77]).tobytes() in (tmp_path / "file").read_bytes()) == is_held
        model = bayesfly.load(tmp_path / "file")
        if is_held:
            model.forget(X[77:78], Y[77:78])
    assert model.n_samples_seen_ == 399


def test_a_stray_target_that_was_never_learned_is_not_subtracted():
    y = np.where(np.arange(400) == 300, 1e9, Y)
    model = regressor("full").partial_fit(X, y)
    before = model.predict(X)
    np.testing.assert_allclose(model.forget(X[300:301], y[300:301]).predict(X), before)


@pytest.mark.parametrize("warm_up", [32, 512])
def test_rows_that_were_not_learned_are_refused_and_nothing_changes(warm_up):
    model = classifier("full", warm_up=warm_up).partial_fit(X, Y > 120)
    before = model.forget(X[200:300], Y[200:300] > 120).predict_proba(X)
    with pytest.raises(ValueError, match="forgotten already"):
        model.forget(X[200:300], Y[200:300] > 120)
    with pytest.raises(ValueError, match="'other', which was never learned"):
        model.forget(X[:1], ["other"])
    with pytest.raises(ValueError, match="at least one must stay"):
        model.forget(X, Y > 120)
    np.testing.assert_array_equal(model.predict_proba(X), before)


@pytest.mark.parametrize("head", sorted(set(HEADS) - {"full"}))
def test_the_other_heads_name_the_one_that_can(head):
    with pytest.raises(ValueError, match="head='full' can"):
        classifier(head).fit(X, Y > 120).forget(X[:1], Y[:1] > 120)


def test_a_forgotten_batch_no_longer_widens_the_intervals_of_unusual_rows():
    rng = np.random.default_rng(0)
    x, far = rng.standard_normal((1300, 2)), [[6.0, 6.0], [-5.0, 7.0]]
    y = (20 + 3 * x[:, 0] + rng.standard_normal(1300)) * np.where(np.arange(1300) < 1000, 1, 60)
    model = regressor("full").partial_fit(x, y).forget(x[1000:], y[1000:])
    clean = regressor("full").partial_fit(x[:1000], y[:1000])
    widths = [np.subtract(*m.predict_interval(far)) for m in (model, clean)]
    np.testing.assert_allclose(*widths, rtol=0.5)
