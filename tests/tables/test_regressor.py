"""Raw targets, and intervals that mean what they say."""

import numpy as np
import pytest

from tests.tables.streams import regressor

RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, (3000, 2))
NOISE = RNG.normal(size=3000)
both_heads = pytest.mark.parametrize("head", ["adaptive", "full"])


@both_heads
@pytest.mark.parametrize(("unit", "level"), [(1, 0), (1e-9, 0), (1e6, 1e12)])
def test_targets_of_any_scale_are_learned_and_covered(head, unit, level):
    y = level + unit * (np.sin(2 * X[:, 0]) + X[:, 1] + 0.2 * NOISE)
    model = regressor(head).fit(X[:2000], y[:2000])
    mean, deviation = model.predict(X[2000:], return_std=True)
    low, high = model.predict_interval(X[2000:], 0.9)
    assert np.abs(mean - y[2000:]).mean() < 0.22 * unit and 0.15 < deviation.mean() / unit < 0.35
    assert 0.83 < np.mean((low < y[2000:]) & (y[2000:] < high)) < 0.96


def test_intervals_follow_the_input_and_nest():
    model = regressor().fit(X, X[:, 0] + np.where(X[:, 1] > 0, 1, 0.1) * NOISE)
    widths = [
        np.ptp(model.predict_interval([[0, -1.5], [0, 1.5]], p), axis=0)
        for p in (0.1, 0.6, 0.9, 0.999)
    ]
    assert widths[2][1] > 4 * widths[2][0] and (np.diff(widths, axis=0) > 0).all()


def test_coverage_holds_under_drift_and_heavy_tails():
    y = np.where(np.arange(3000) < 1500, X[:, 0], 50 - 9 * X[:, 0] + 5 * RNG.standard_t(2, 3000))
    model, covered = regressor().fit(X[:1600], y[:1600]), []
    for at in range(1600, 3000, 2):
        low, high = model.predict_interval(X[at : at + 1], 0.9)
        covered.append(low[0] < y[at] < high[0])
        model.partial_fit(X[at : at + 2], y[at : at + 2])
    assert 0.86 < np.mean(covered) < 0.94


@both_heads
def test_several_outputs_keep_their_own_units(head):
    y = np.c_[1000 * X[:, 0], 5 - 0.001 * X[:, 1]]
    model = regressor(head).fit(X[:800], y[:800])
    assert model.score(X[800:], y[800:]) > 0.98 and len(model.predict_one({0: 1, 1: 1})) == 2
    assert model.predict_interval(X[:3])[0].shape == model.uncertainty(X[:3]).total.shape == (3, 2)
    with pytest.raises(ValueError, match="1 columns, and had 2"):
        model.partial_fit(X[:1], [0])


@pytest.mark.parametrize("row", [0, 5, 500])
def test_one_wild_target_does_no_lasting_harm(row):
    y = np.where(np.arange(3000) == row, -9999, X[:, 0] + 0.1 * NOISE)
    assert regressor().fit(X[:1500], y[:1500]).score(X[1500:], y[1500:]) > 0.95


@both_heads
def test_a_constant_target_is_repeated_and_a_missing_one_refused(head):
    model = regressor(head).fit(X[:50], np.full(50, 7))
    np.testing.assert_allclose(model.predict_interval(X[:2]), 7, atol=0.5)
    for bad in (np.nan, None, "many", np.inf):
        with pytest.raises(ValueError, match="index 1\\) has the target"):
            model.partial_fit(X[:2], [1, bad])
    assert model.n_samples_seen_ == 50


def test_the_unit_of_the_weights_does_not_matter_to_the_adaptive_head():
    weights = RNG.uniform(0.5, 2, 200)
    models = (regressor().fit(X[:200], X[:200, 0], sample_weight=u * weights) for u in (1, 2**-10))
    np.testing.assert_array_equal(*(model.predict(X[:9]) for model in models))


def test_a_new_level_is_followed_within_ten_rows():
    y = X[:, 0] + 0.1 * NOISE + 1e4 * (np.arange(3000) >= 2000)
    assert regressor().fit(X[:2010], y[:2010]).predict(X[2010:2020]) == pytest.approx(1e4, rel=0.01)
