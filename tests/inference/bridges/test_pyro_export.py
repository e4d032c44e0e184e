import numpy as np
import pyro
import pytest
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO

from bayesfly import fit_stream, models, predict
from bayesfly.inference import to_pyro
from tests.helpers import assert_same, blobs, differs, mlp, weights

X, Y = map(torch.tensor, blobs(30))


def train(export, x=X, y=Y, steps=20, lr=0.05):
    svi = SVI(*export, pyro.optim.ClippedAdam({"lr": lr, "lrd": 0.05 ** (1 / steps)}), Trace_ELBO())
    for _ in range(steps):
        svi.step(x, y)


def test_predictive_agrees_with_predict():
    model = mlp()
    fit_stream(model, (X, Y))
    pyro_model, guide = to_pyro(model)
    logits = Predictive(pyro_model, guide=guide, num_samples=500)(X)["output"].reshape(500, 30, 3)
    np.testing.assert_allclose(logits.softmax(2).mean(0), predict(model, X, 500).probs, atol=0.04)


def test_the_posterior_as_the_prior_gives_bayes_rule():
    layer = models.BayesianLinear(1, 1, bias=False, seed=0)
    fit_stream(layer, (np.ones((10, 1)), np.ones(10)), likelihood="gaussian", noise=1.0)
    g = layer.posterior.weight
    precision = g.sigma.item() ** -2
    mean = (g.mu.item() * precision - 20) / (precision + 20)
    export = to_pyro(layer, prior="posterior")
    train(export, torch.ones(20, 1), -torch.ones(20), steps=1200)
    export.guide.write_to(layer)
    assert g.mu.item() == pytest.approx(mean, abs=0.06)
    assert g.sigma.item() == pytest.approx((precision + 20) ** -0.5, rel=0.2)


def test_exports_touch_neither_each_other_nor_the_parameter_store():
    with pyro.get_param_store().scope():
        pyro.param("0.weight.mu", torch.tensor(5.0))
        model = mlp()
        before, first, second = weights(model), to_pyro(model), to_pyro(model)
        train(first)
        assert {name: value.item() for name, value in pyro.get_param_store().items()} == {
            "0.weight.mu": 5
        }
    second.guide.write_to(model)
    assert_same(model, before, 1e-6)
    first.guide.write_to(model)
    assert differs(model, mlp())
