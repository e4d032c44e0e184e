"""`fit_posterior`, on networks that Adam has trained."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import bayesfly
from bayesfly import data, fit_posterior, fit_stream, models, predict
from tests.helpers import assert_same, blobs, fly, plain


def adam(network, x, y, steps, loss=nn.functional.cross_entropy):
    optimizer, source = torch.optim.Adam(network.parameters(), 3e-3), torch.Generator()
    x, y, _ = torch.tensor(x), torch.tensor(y), source.manual_seed(0)
    for rows in torch.randint(len(y), (steps, 64), generator=source):
        optimizer.zero_grad()
        loss(network(x[rows]), y[rows]).backward()
        optimizer.step()
    return network


def accuracy(model, x, y):
    return np.mean(predict(model, x, 4, seed=0).labels == y)


@pytest.fixture(scope="module")
def network(mnist):
    return adam(nn.Sequential(nn.Flatten(), *plain((784, 40, 10))), *mnist.train, 300)


def test_the_means_stay_and_the_model_knows_what_is_unfamiliar(network, mnist, fashion):
    model = models.bayesianize(network)
    assert fit_posterior(model, mnist.train, seed=0).samples == 4000
    assert_same(
        dict(models.to_deterministic(model).named_parameters()), dict(network.named_parameters())
    )
    assert np.mean(predict(model, fashion).ood_score > 0.95) > 0.85
    assert 0.02 < np.mean(predict(model, mnist.test[0]).ood_score > 0.95) < 0.1


def test_a_later_task_spares_the_first_one(network, mnist, tmp_path):
    turned, model = data.rotated(mnist, [70.0])[0], models.bayesianize(network)
    fit_posterior(model, mnist.train, batch_size=32, seed=0).learner.save(tmp_path / "run")
    model, alone = bayesfly.load(tmp_path / "run").model, copy.deepcopy(model)
    fit_stream(model, turned.train)
    fit_stream(alone, turned.train, "mesu")
    baseline = adam(copy.deepcopy(network), *turned.train, 125)
    old = [accuracy(one, *mnist.test) for one in (model, alone, baseline)]
    assert old[0] > 0.85 and old[1] > old[2] + 0.1 and accuracy(model, *turned.test) > 0.7


def test_the_spread_follows_the_exact_gauss_newton_diagonal():
    x, y = blobs(6000)
    x = x * np.float32([0.1, 0.2, 0.3, 0.6, 1])
    model = models.bayesianize(adam(plain((5, 3)), x, y, 20))
    fit_posterior(model, (x, y), seed=0)
    weight = models.gaussians(model)["0.weight"]
    probs = models.to_deterministic(model)(torch.tensor(x)).softmax(1).detach().numpy()
    exact = (probs * (1 - probs)).T @ x**2
    found = ((weight.sigma_prior / weight.sigma) ** 2 - 1).detach().numpy()
    np.testing.assert_allclose(found / found.mean(), exact / exact.mean(), rtol=0.5)


@pytest.mark.parametrize("factor", [0.25, 6])
def test_a_plain_network_gets_its_temperature(factor):
    x, y = blobs(9000)
    x = (x + 2 * np.random.default_rng(0).standard_normal(x.shape)).astype(np.float32)
    network = adam(plain((5, 3)), x, y, 500)
    for tensor in network.parameters():
        tensor.data *= factor
    fit_posterior(network, (x[:6000], y[:6000]), seed=0)
    found = predict(network, x[6000:])
    assert found.probs.max(1).mean() == pytest.approx(np.mean(found.labels == y[6000:]), abs=0.04)


def test_a_regression_network_gets_its_noise_from_an_iterator():
    x = blobs(3000)[0]
    y = (x[:, :1] + 0.3 * np.random.default_rng(0).standard_normal((3000, 1))).astype(np.float32)
    model = models.bayesianize(adam(plain((5, 8, 1)), x, y, 400, nn.functional.mse_loss))
    batches = zip(np.split(x[:2000], 20), np.split(y[:2000], 20), strict=True)
    fit_posterior(model, batches, likelihood="gaussian", seed=0)
    low, high = predict(model, x[2000:]).interval(0.9)
    assert 0.85 < np.mean((low < y[2000:, 0]) & (y[2000:, 0] < high)) < 0.95


@pytest.mark.parametrize("head", ["mean-field", "full"])
def test_a_model_that_was_shipped_without_its_sketch_gets_one(head):
    model, shipped, (x, y) = fly(head), fly(head), blobs(2000)
    fit_stream(model, (x[:500], y[:500]), seed=0)
    shipped.load_state_dict({k: v for k, v in model.state_dict().items() if "_sketch" not in k})
    fit_posterior(shipped, (x[500:], y[500:]), seed=0)
    assert np.mean(predict(shipped, x[:500]).ood_score > 0.95) < 0.1
    assert predict(shipped, x[:50] + 3).ood_score.min() > 0.95


def test_bad_rows_leave_the_spread_as_it_was():
    model, (x, y) = models.bayesianize(plain()), blobs()
    before, x[50, 0] = copy.deepcopy(model), np.nan
    with pytest.raises(ValueError, match="51"):
        fit_posterior(model, (x, y))
    assert_same(model, before)
