"""The package's own networks take inputs and targets of any scale, and windows of any length."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bayesfly
from bayesfly import fit_stream, models, predict
from tests.helpers import assert_same, blobs, fly, mlp

UNITS = np.array([1e-3, 1, 1e4, 30, 1], np.float32)
CHANGES = {
    "offset": lambda x: 0.3 * x + 4,
    "tiny": lambda x: 1e-5 * x,
    "units": lambda x: UNITS * (x + np.float32([0, 100, 3, 0, 0])),
}
MODELS = {
    "mlp": mlp,
    "drawn weights": lambda: mlp(sampling="weights"),
    "nested": lambda: nn.Sequential(nn.Flatten(), mlp()),
    "fly": fly,
    "full": lambda: fly("full"),
}


def accuracy(model, x, y):
    return np.mean(predict(model, x, seed=0).labels == y)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_any_scale_is_learned_and_the_model_itself_applies_it(build, change):
    (x, y), (test, labels), model = blobs(800), blobs(500, seed=1), build()
    fit_stream(model, (change(x), y), seed=0, batch_size=4)
    assert accuracy(model, change(test), labels) > 0.97
    assert np.mean(predict(model, change(test)).ood_score > 0.95) < 0.1
    assert np.mean(predict(model, change(test + 3)).ood_score > 0.95) > 0.9
    plain = models.to_deterministic(model).eval()
    assert np.mean(plain(torch.tensor(change(test))).argmax(1).numpy() == labels) > 0.97


@pytest.mark.parametrize(
    "change", [CHANGES["offset"], lambda x: 78 * x + 33], ids=["offset", "raw"]
)
def test_pixels_are_learned_as_well_as_standardised_ones(mnist, change):
    (x, y), (test, labels) = mnist
    scaled, standard = (models.BayesianMLP([784, 50, 10], seed=0) for _ in range(2))
    fit_stream(scaled, (change(x), y), seed=0)
    fit_stream(standard, (x, y), seed=0)
    assert accuracy(scaled, change(test), labels) > accuracy(standard, test, labels) - 0.02
    assert not any(key.endswith("input_scale") for key in standard.state_dict())


def test_an_outlier_sets_no_scale_and_a_change_of_unit_is_followed():
    (x, y), model = blobs(9000), mlp()
    x[100:110, 0] = -9999
    fit_stream(model, (x[:3000], y[:3000]), seed=0)
    assert "0.input_scale" not in model.state_dict()
    fit_stream(model, (1e4 * x[3000:8500], y[3000:8500]))
    assert accuracy(model, 1e4 * x[8500:], y[8500:]) > 0.97


@given(cuts=st.lists(st.integers(1, 999), max_size=3, unique=True), live=st.integers(0, 3))
def test_the_scale_does_not_depend_on_cuts(cuts, live):
    (x, y), whole, parts = blobs(1000), mlp(), mlp()
    x = CHANGES["units"](x)
    fit_stream(whole, (x, y), seed=0)
    for index, rows in enumerate(np.split(np.arange(1000), sorted(cuts))):
        stream = zip(x[rows], y[rows], strict=True) if index == live else (x[rows], y[rows])
        fit_stream(parts, stream, seed=0)
    assert_same(whole, parts)


@pytest.mark.parametrize("engine", ["fused", "autograd"])
@pytest.mark.parametrize("build", [lambda: mlp((5, 20, 1)), lambda: fly(classes=1)])
def test_targets_of_any_scale_are_learned_and_stored(build, engine, tmp_path):
    x, model = 50 * blobs(3000)[0], build()
    y = 2e5 + 100 * x[:, 0] + 1000 * np.random.default_rng(0).standard_normal(3000)
    options = {"likelihood": "gaussian", "engine": engine, "batch_size": 10, "seed": 0}
    result = fit_stream(model, (x[:2000], y[:2000]), **options)
    found = predict(model, x[2000:], seed=0)
    low, high = found.interval(0.9)
    assert np.std(found.mean - y[2000:]) < 1500 and 8 < result.history.loss[-1] < 10
    assert 0.85 < np.mean((low < y[2000:]) & (y[2000:] < high)) < 0.96

    result.learner.save(tmp_path / "run")
    loaded = bayesfly.load(tmp_path / "run").model
    for one in (model, loaded):
        fit_stream(one, (x[2000:2600], y[2000:2600]))
    assert_same(model, loaded)
    loaded.load_state_dict(build().state_dict())
    assert_same(loaded, build())


def test_a_model_from_your_own_loop_keeps_the_scale_that_it_knows():
    (x, y), model = blobs(), mlp()
    nn.functional.cross_entropy(model(torch.tensor(100 * x)), torch.tensor(y)).backward()
    with pytest.warns(UserWarning, match="root mean square"):
        fit_stream(model, (100 * x, y))
    assert "0.input_scale" not in model.state_dict()


def test_a_step_that_fails_leaves_the_scale_as_it_was():
    learner = bayesfly.Learner(mlp(), "sgd")
    learner.step(np.ones(5), 0)
    learner.model[2].posterior.weight.mu.data.fill_(np.inf)
    before = copy.deepcopy(learner.model.state_dict())
    with pytest.raises(ValueError, match="overflow"):
        learner.step(np.full(5, 1e6), 1)
    after = learner.model.state_dict()
    assert before.keys() == after.keys()
    assert_same(*({k: v for k, v in s.items() if "_sketch" not in k} for s in (before, after)))


def test_a_short_window_learns_what_it_allows(mnist):
    anchored, chosen = (models.BayesianMLP([784, 50, 10], seed=0) for _ in range(2))
    fit_stream(anchored, mnist.train, N=300, seed=0)
    fit_stream(chosen, mnist.train, N=300, sigma_prior=1.0, seed=0)
    assert accuracy(anchored, *mnist.test) > 0.6 and accuracy(chosen, *mnist.test) < 0.3
