"""Functions drawn from a posterior."""

import numpy as np
import pytest
import torch
from torch import nn

from bayesfly import fit_stream, models, predict
from bayesfly.models.training_state import training_state
from tests.helpers import assert_same, blobs, fly, mlp, plain, weights

X, Y = blobs(80)
NEW = torch.tensor(np.r_[X[:3], -2 * X[:3]])


def outputs(model, x, draws):
    return np.array([models.draw(model, seed)(x).numpy() for seed in range(draws)])


def test_a_draw_is_one_function_with_the_posteriors_moments():
    layer, x = models.BayesianLinear(5, 2, bias=False, seed=0), NEW[:1]
    found = outputs(layer, torch.cat([x, -x]), 600)
    np.testing.assert_array_equal(found[:, 0], -found[:, 1])
    weight = layer.posterior.weight.requires_grad_(False)
    deviation = (x**2 @ weight.sigma.T**2).sqrt()[0]
    np.testing.assert_allclose(found[:, 0].std(0), deviation, rtol=0.1)
    np.testing.assert_allclose(found[:, 0].mean(0), (x @ weight.mu.T)[0], atol=0.15 * deviation[0])


def attention():
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    layers = nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Unflatten(1, (2, 4)), block, nn.Flatten()
    return models.bayesianize(nn.Sequential(*layers, nn.Linear(8, 3)))


@pytest.mark.parametrize(
    "build",
    [
        mlp,
        attention,
        fly,
        lambda: fly("full"),
        lambda: nn.Sequential(nn.Tanh(), fly("full")),
    ],
)
def test_draws_repeat_by_seed_and_leave_everything_alone(build):
    model = build()
    fit_stream(model, (X, Y), batch_size=8, seed=0)
    before, state = weights(model), torch.get_rng_state()
    function = models.draw(model, seed=1)
    found = function(NEW)
    assert torch.equal(found, function(NEW)) and torch.equal(found, models.draw(model, 1)(NEW))
    assert not torch.allclose(found, models.draw(model, 2)(NEW))
    torch.testing.assert_close(found[:2], function(NEW[:2]))
    np.testing.assert_array_equal(predict(function, NEW).labels, found.argmax(1))
    assert_same(model, before)
    assert torch.equal(state, torch.get_rng_state()) and model.training
    fit_stream(model, (X, (Y + 1) % 3), batch_size=8)
    assert torch.equal(found, function(NEW))


@pytest.mark.parametrize("options", [{}, {"N": 30, "noise": 0.2}])
def test_regression_draws_have_the_predicted_mean_and_epistemic_variance(options):
    model = fly("full", classes=2, kenyon_cells=60)
    fit_stream(model, (X, 50 + np.sin(2 * X[:, :2])), likelihood="gaussian", **options)
    training_state(model).sketch = None  # which would widen the far rows' bands
    found, expected = outputs(model, NEW, 800), predict(model, NEW)
    np.testing.assert_allclose(found.var(0), expected.epistemic, rtol=0.2)
    assert (abs(found.mean(0) - expected.mean) < 0.15 * np.sqrt(expected.epistemic)).all()


def test_class_draws_scatter_about_the_logits_as_the_novelty_says():
    model = fly("full", kenyon_cells=60)
    fit_stream(model, (X, Y))
    found, deviation = outputs(model, NEW, 500), np.sqrt(predict(model, NEW).novelty * np.pi**2 / 6)
    np.testing.assert_allclose(found.std(0).mean(1), deviation, rtol=0.08)
    assert (abs(found.mean(0) - model(NEW).numpy()) < 0.2 * deviation[:, None]).all()


def test_models_without_a_posterior_over_functions_are_refused():
    for model in (plain(), fit_stream(mlp(), (X, Y), "sgd").learner.model):
        with pytest.raises(ValueError, match="no posterior"):
            models.draw(model)
    with pytest.raises(ValueError, match="cannot draw a function"):
        models.draw(fly("dirichlet"))
