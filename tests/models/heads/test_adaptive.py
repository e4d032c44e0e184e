"""The adaptive head as a plain model, and its readouts against dense formulas."""

import numpy as np
import pytest
import torch

from bayesfly import Learner, fit_stream, predict
from bayesfly.kernels.adaptive.state import HIDDEN, WINDOWS
from bayesfly.models import FlyModel

RNG = np.random.default_rng(0)
X = RNG.standard_normal((4000, 5)).astype(np.float32)
BENT = 8 * np.arcsinh(X.astype(float) / 8)


def taught(y, rows=200, classes=3, **options):
    model = FlyModel(5, classes, head="adaptive", seed=0, **options)
    fit_stream(model, (X[:rows], y[:rows]))
    return model


def test_the_linear_filter_is_the_textbook_one():
    y = X[:, :3].argmax(1)
    weights, covariance = np.zeros((3, 6)), np.eye(6)
    for row, label in zip(BENT[:200], y, strict=False):
        f = 0.3 * np.r_[1, row]
        noise = max(abs(row).max() / 3.5, 1) ** 4  # a wild row counts less
        gain = covariance @ f / (noise + f @ covariance @ f)
        weights += np.outer(np.eye(3)[label] - weights @ f, gain)
        covariance -= np.outer(gain, f @ covariance)
        covariance += 2**-20 * (np.eye(6) - covariance)
        covariance += np.diag(1e-4 * (1 - np.diag(covariance)))
    found = taught(y).head.coefficients[0, 1, :, HIDDEN : HIDDEN + 6]
    np.testing.assert_allclose(found, weights, atol=2e-3)


# 11 has room for 12, and takes several vectors. 300 is read a unit at a time.
@pytest.mark.parametrize("classes", [2, 3, 11, 300])
def test_lazy_forgetting_is_forgetting_at_every_step(classes):
    y, prior = np.digitize(X[:, 0], np.linspace(-1, 1, classes - 1)), 300
    model = taught(y, classes=classes)
    codes = np.c_[
        np.full(200, 0.3), model.expansion(torch.tensor(X[:200])), BENT[:200] * 0.5 / 5**0.5
    ]
    mean, variance = np.zeros((codes.shape[1], classes)), np.full((codes.shape[1], classes), prior)
    for z, label in zip(codes, y, strict=False):
        keep = np.exp(-1 / WINDOWS[2])
        mean, variance = keep * mean, prior + (variance - prior) * keep**2
        p = torch.tensor(z @ mean).softmax(0).numpy()
        g = np.eye(classes)[label] - p
        h = p * (1 - p) + 0.6 / classes * g**2
        gain, damping = variance * z[:, None], 1 + z**2 @ variance * h
        mean, variance = mean + gain * g / damping, variance - gain**2 * h / damping
    active = np.flatnonzero(codes[-1])
    np.testing.assert_allclose(model.head.means[0, active, 2, :classes], mean[active], atol=0.01)


@pytest.mark.parametrize("regression", [False, True])
def test_under_a_delay_a_row_is_judged_on_the_answer_that_it_was_given(regression):
    y = X[:, 0] if regression else (X[:, 0] > 0) * 1
    model = FlyModel(5, 1 if regression else 2, head="adaptive", delay=9, seed=0)
    learner = Learner(model, likelihood="gaussian" if regression else None)
    learner.fit((X[:100], y[:100]))
    given = learner.predict(X[109])
    learner.fit((X[100:109], y[100:109]))
    judged, scores = [], model.head._scores
    model.head._scores = lambda answers, y: judged.append(answers[0, 0]) or scores(answers, y)
    learner.step(X[109], y[109])
    np.testing.assert_allclose(judged[0], given.mean if regression else given.probs[0], rtol=1e-9)


def test_it_says_which_window_predicts_best():
    steady = X[:, :3].argmax(1)
    turning = (steady + np.arange(4000) // 100) % 3
    shares = [taught(y, 4000).head._window_weights(np.inf)[WINDOWS[2]] for y in (steady, turning)]
    assert shares[0] < 0.1 < 0.5 < shares[1]


def test_a_rare_class_gets_its_rate():
    x = np.random.default_rng(1).standard_normal((20_000, 5))
    chance = 1 / (1 + np.exp(5.7 - 1.5 * x[:, 0]))
    y, model = (
        (np.random.default_rng(2).random(20_000) < chance) * 1,
        FlyModel(5, 2, head="adaptive", seed=0),
    )
    fit_stream(model, (x[:4000], y[:4000]))
    probs, y, rate = predict(model, x[4000:]).probs, y[4000:], chance.mean()
    constant = -np.mean(np.log(np.where(y, rate, 1 - rate)))
    assert 1 / 1.5 < probs[:, 1].mean() / rate < 1.5
    assert -np.log(probs[np.arange(len(y)), y]).mean() < constant


def test_wide_inputs_are_learned_and_calling_the_model_agrees_with_predict():
    y = RNG.integers(3, size=400)
    x = (0.3 * RNG.standard_normal((3, 784))[y] + RNG.standard_normal((400, 784))).astype("f4")
    model = FlyModel(784, 3, head="adaptive", seed=0)
    fit_stream(model, (x[:300], y[:300]))
    found = predict(model, x[300:])
    assert np.mean(found.labels == y[300:]) > 0.95
    np.testing.assert_allclose(model(torch.tensor(x[300:])).exp(), found.probs, atol=1e-4)
    with pytest.raises(ValueError, match="has not learned under"):
        Learner(model, likelihood="gaussian")
