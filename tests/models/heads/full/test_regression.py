"""The full head under a Gaussian likelihood."""

import numpy as np
import pytest
import torch

import bayesfly
from bayesfly import Learner, fit_stream, models, predict
from tests.helpers import assert_same, blobs, fly

X, LABELS = blobs(120)
NEW = 1.5 * blobs(9, seed=1)[0]
Y = np.column_stack([np.sin(X[:, 0]), X[:, 1] * X[:, 2]]) + np.random.default_rng(0).normal(
    0, 0.1, (120, 2)
)


def fitted(x=X, y=Y, **options):
    model = fly("full", classes=y.shape[1], prior=0.3)
    fit_stream(model, (x, y), likelihood="gaussian", **options)
    return model


def assert_alike(a, b):
    for name in ("mean", "aleatoric", "epistemic", "novelty"):
        np.testing.assert_allclose(getattr(a, name), getattr(b, name), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("noise", [None, 0.05])
def test_it_is_ridge_regression_with_an_intercept_and_mackays_variances(noise):
    model = fitted(noise=noise)
    z, test = (
        np.c_[model.expansion(torch.tensor(x)).double().numpy(), np.ones(len(x))] for x in (X, NEW)
    )
    penalty = np.diag([0.3] * 200 + [0])
    covariance = np.linalg.inv(penalty + z.T @ z)
    weights, used = covariance @ z.T @ Y, np.trace(z @ covariance @ z.T)
    variance = noise**2 if noise else ((Y - z @ weights) ** 2).sum(0) / (120 - used)
    prior = ((weights[:-1] ** 2).sum(0) + Y.var(0)) / used
    # A prediction's error: the training noise that it takes in, and the weights that it misses.
    from_noise = ((test @ covariance @ z.T) ** 2).sum(1, keepdims=True)
    from_prior = ((test @ covariance @ penalty) ** 2).sum(1, keepdims=True)
    found = predict(model, NEW)
    np.testing.assert_allclose(found.mean, test @ weights, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(found.aleatoric, np.broadcast_to(variance, (9, 2)), rtol=1e-3)
    expected = from_noise * variance + from_prior * np.maximum(prior, variance / 0.3)
    np.testing.assert_allclose(found.epistemic, expected, rtol=1e-3)


@pytest.mark.parametrize(("level", "scale"), [(1e9, 1.0), (0, 1e-12), (-3e14, 1e10)])
def test_targets_may_have_any_level_and_scale(level, scale, recwarn):
    found, expected = predict(fitted(y=level + scale * Y), NEW), predict(fitted(), NEW)
    np.testing.assert_allclose((found.mean - level) / scale, expected.mean, atol=1e-5)
    np.testing.assert_allclose(found.total / scale**2, expected.total, rtol=1e-4)
    assert not recwarn


def test_order_shards_and_alternating_steps_give_one_posterior():
    expected, order = predict(fitted(), NEW), np.argsort(Y[:, 1])
    assert_alike(predict(fitted(X[order], Y[order], batch_size=7), NEW), expected)
    merged, *others = (fitted(X[rows], Y[rows]) for rows in np.array_split(order, 3))
    for other in others:
        merged.merge(other)
    assert_alike(predict(merged, NEW), expected)
    learner = Learner(fly("full", classes=2, prior=0.3), likelihood="gaussian")
    for row, target in zip(X, Y, strict=True):
        low, high = learner.step(row, target).interval()
        assert np.isfinite([low, high]).all() and (low < high).all()
    assert_alike(learner.predict(NEW), expected)
    assert_same(learner.model, fitted())


def test_a_window_forgets_an_old_level_and_its_digits():
    x = np.tile(X, (40, 1))
    y, jump = np.tile(Y[:, :1], (40, 1)), 1e9 * (np.arange(4800) < 100)[:, None]
    found, expected = predict(fitted(x, y + jump, N=20), X), predict(fitted(x, y, N=20), X)
    np.testing.assert_allclose(found.mean, expected.mean, atol=1e-3)
    np.testing.assert_allclose(found.total, expected.total, rtol=1e-2)


def test_it_is_saved_and_resumed_exactly(tmp_path):
    learner = fit_stream(fly("full", 2), (X[:70], Y[:70]), likelihood="gaussian", N=50).learner
    learner.save(tmp_path / "file")
    resumed, copied = bayesfly.load(tmp_path / "file"), fly("full", 2)
    copied.load_state_dict(learner.model.state_dict())
    np.testing.assert_array_equal(predict(copied, NEW).total, learner.predict(NEW).total)
    for one in (learner, resumed):
        one.fit((X[70:], Y[70:]))
    assert_same(learner.model, resumed.model)
    classifier = fit_stream(fly("full", 2), (X, LABELS % 2)).learner.model
    copied.load_state_dict(classifier.state_dict())  # which leaves nothing of the regression
    np.testing.assert_array_equal(predict(copied, NEW).probs, predict(classifier, NEW).probs)


def test_the_band_widens_in_a_gap_and_covers_it():
    ratios, covered = [], []
    for seed in range(5):
        rng, model = np.random.default_rng(seed), models.FlyModel(1, 1, head="full", seed=seed)
        x = rng.uniform(1, 2, (300, 1)) * rng.choice([-1, 1], (300, 1))
        x = np.r_[x, rng.uniform(-1, 1, (100, 1))]
        y = np.sin(2 * x[:, 0]) + rng.normal(0, 0.1, 400)
        learner = Learner(model, likelihood="gaussian")
        learner.predict(x[0])
        learner.fit((x[:200], y[:200]))
        found = learner.predict(x[200:])
        (low, high), deviation = found.interval(0.9), np.sqrt(found.epistemic)
        ratios.append(deviation[100:].mean() / deviation[:100].mean())
        covered.append(((low < y[200:]) & (y[200:] < high)).reshape(2, 100).mean(1))
    on_data, in_gap = np.mean(covered, axis=0)
    assert min(ratios) > 3 and in_gap > 0.8 and 0.85 < on_data < 0.96


def test_equal_targets_leave_some_uncertainty():
    found = predict(fitted(y=np.full((120, 1), 7.0)), NEW)
    np.testing.assert_array_equal(found.mean, 7)
    assert (found.epistemic > 0).all() and (found.aleatoric < 1e-3).all()


def test_classes_and_real_targets_do_not_mix():
    regressor, classifier = fitted(), fit_stream(fly("full", 2), (X, LABELS % 2)).learner.model
    before = predict(regressor, NEW)
    for call, message in [
        (lambda: fit_stream(classifier, (X, Y), likelihood="gaussian"), "has learned classes"),
        (lambda: fit_stream(regressor, (X, LABELS % 2), likelihood="categorical"), "real targets"),
        (lambda: classifier.merge(regressor), "has learned classes"),
        (lambda: regressor.merge(classifier), "has learned real targets"),
        (lambda: regressor.merge(fitted(y=Y[:, :1])), "2 and 1 real targets"),
        (lambda: regressor.add_classes(1), "cannot gain outputs"),
        (lambda: Learner(fly("full", balanced=True), likelihood="gaussian"), "balanced=True"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert_alike(predict(regressor, NEW), before)
