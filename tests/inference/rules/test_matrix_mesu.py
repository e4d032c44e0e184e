"""The matrix posterior, through the public calls."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import bayesfly
from bayesfly import Learner, data, fit_posterior, fit_stream, models, predict
from bayesfly.inference import Likelihood, MatrixMESUOptimizer
from bayesfly.models.matrix import with_ones
from tests.helpers import assert_same, blobs, fly, mlp, plain, weights

RULE = "matrix-mesu"
X, Y = blobs(640)


def accuracy(model, x=X, y=Y, **options):
    return np.mean(predict(model, x, **options).labels == y)


def matrices(model):
    return [g._matrix for g in models.gaussians(model).values() if g._matrix]


def regression(size, **options):
    """A fitted line, and the posterior of Bayesian linear regression from the same prior."""
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((120, 4)) @ rng.standard_normal((4, 4))).astype(np.float32)
    y = x @ [1.0, -2.0, 0.0, 0.5] + 1 + 0.5 * rng.standard_normal(120)
    line = nn.Linear(4, 1)
    for tensor in line.parameters():
        nn.init.zeros_(tensor)
    model = models.bayesianize(line)
    options = {"N": np.inf, "sigma_prior": 0.7, "batch_size": size, "noise": 0.5} | options
    fit_stream(model, (x, y), RULE, likelihood="gaussian", **options)
    rows = np.c_[x, np.ones(120)]
    covariance = np.linalg.inv(np.eye(5) / 0.7**2 + rows.T @ rows / 0.5**2)
    return model, covariance @ rows.T @ y / 0.5**2, covariance


@pytest.mark.parametrize("size", [1, 3, 40])
def test_one_layer_is_bayesian_linear_regression(size):
    model, mean, covariance = regression(size)
    root = matrices(model)[0].input_root[0]
    found = torch.cat([model.weight[0], model.bias]).detach()
    np.testing.assert_allclose(found, mean, atol=2e-4)
    np.testing.assert_allclose(root @ root.T, covariance, atol=1e-3 * covariance.max())
    sigma = model.posterior.weight.sigma[0].detach()
    np.testing.assert_allclose(sigma**2, covariance.diagonal()[:4], rtol=2e-3)


def test_draws_and_predictions_have_the_whole_covariance():
    model, _, covariance = regression(8)
    x = np.random.default_rng(1).standard_normal((6, 4)).astype(np.float32)
    rows = with_ones(torch.tensor(x), 5).numpy()
    expected = np.einsum("ij,jk,ik->i", rows, covariance, rows)
    drawn = torch.stack([models.draw(model, seed)(torch.tensor(x))[:, 0] for seed in range(300)])
    np.testing.assert_allclose(drawn.var(0), expected, rtol=0.3)
    np.testing.assert_allclose(
        matrices(model)[0].deviation(torch.tensor(x))[:, 0] ** 2, expected, rtol=1e-2
    )
    # The marginals alone would be far off, along the direction that the data has fixed least.
    row = np.r_[3 * np.linalg.eigh(covariance[:4, :4])[1][:, -1], 1]
    assert row**2 @ covariance.diagonal() < 0.7 * row @ covariance @ row
    found = predict(model, row[None, :4], 400).epistemic
    np.testing.assert_allclose(found, row @ covariance @ row, rtol=0.15)


def test_a_short_window_follows_a_change():
    changed = (Y + 1) % 3
    stream = np.r_[X, X, X[:320]], np.r_[Y, Y, changed[:320]]
    short, endless = mlp((5, 3)), mlp((5, 3))
    fit_stream(short, stream, RULE, N=3, batch_size=16)
    fit_stream(endless, stream, RULE, N=np.inf, batch_size=16)
    assert accuracy(short, y=changed) > 0.95
    assert accuracy(short, y=changed) > accuracy(endless, y=changed) + 0.2


def test_arrays_take_batches_of_64_and_a_live_stream_single_rows():
    assert fit_stream(mlp(), (X, Y), RULE).steps == 10
    result = fit_stream(model := mlp(), zip(X[:100], Y[:100], strict=True), RULE)
    assert (result.steps, result.window_samples) == (100, 300_000)
    assert accuracy(model) > 0.95


class Awkward(nn.Module):
    """Work in place, a layer used twice, weights read directly, tied ones, and an idle layer."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.read = nn.Linear(5, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.tied, self.other, self.idle = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(2, 2)
        self.other.weight = self.tied.weight
        self.norm, self.out = nn.LayerNorm(8), nn.Linear(8, 3)

    def forward(self, x):
        x = self.first(x).relu_()
        x = x + self.twice(self.twice(x).tanh())
        x = x + nn.functional.linear(x, self.read.weight, self.read.bias)
        return self.out(self.norm(x + self.tied(x) + self.other(x)))


class Tokens(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.embed, self.out = nn.Linear(1, 8), nn.Linear(40, 3)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        if recurrent:
            self.block = nn.LSTM(8, 8, batch_first=True)

    def forward(self, x):
        found = self.block(self.embed(x[..., None]))
        return self.out((found[0] if isinstance(found, tuple) else found).flatten(1))


def cnn(**options):
    layers = nn.Linear(5, 72), nn.Unflatten(1, (2, 6, 6)), nn.Conv2d(2, 4, 3, **options)
    return nn.Sequential(
        *layers,
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 3),
    )


NETWORKS = {
    "awkward": Awkward,
    "transformer": lambda: Tokens(False),
    "lstm": lambda: Tokens(True),
    "cnn": cnn,
    "grouped cnn": lambda: cnn(groups=2, stride=2, padding=1, padding_mode="reflect", bias=False),
    "wide": lambda: nn.Sequential(nn.Linear(5, 2100), nn.ReLU(), nn.Linear(2100, 3)),
    "float64": lambda: plain().double(),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_any_network_learns_and_resumes_exactly(name, tmp_path):
    def new():
        torch.manual_seed(0)
        return models.bayesianize(NETWORKS[name]())

    whole, cut = (Learner(new(), RULE, batch_size=32, N=40, seed=0) for _ in range(2))
    whole.fit((X, Y))
    assert accuracy(whole.model, samples=2) > 0.9 and matrices(whole.model)
    cut.fit((X[:224], Y[:224]))
    cut.save(tmp_path / "run.safetensors")
    cut = bayesfly.load(tmp_path / "run.safetensors", model=new())
    cut.fit((X[224:], Y[224:]))
    assert_same(whole.model, cut.model)
    np.testing.assert_array_equal(whole.predict(X[:9], 2).probs, cut.predict(X[:9], 2).probs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": 2, "padding": 2, "dilation": 2},
        {"padding": "same", "padding_mode": "circular"},
    ],
)
def test_a_convolutions_rows_are_its_patches(options):
    layer, x = (
        models.bayesianize(nn.Conv2d(2, 3, (3, 2), bias=False, **options)),
        torch.randn(2, 2, 7, 6),
    )
    outputs = layer._output_rows(layer.eval()(x))
    patches = layer._input_rows(x, torch.arange(len(outputs)))
    torch.testing.assert_close(patches @ layer.posterior.weight.mu.flatten(1).T, outputs)


@pytest.mark.parametrize("build", [mlp, fly])
def test_our_own_models_load_without_a_model_and_from_a_state_dict(build, tmp_path):
    learner = fit_stream(build(), (X, Y), RULE).learner
    learner.save(tmp_path / "run.safetensors")
    assert_same(bayesfly.load(tmp_path / "run.safetensors").model, learner.model)
    (other := build()).load_state_dict(learner.model.state_dict())
    assert_same(other, learner.model)
    other.load_state_dict(build().state_dict())
    assert not matrices(other)


class Poisson(Likelihood):
    def distribution(self, outputs):
        return torch.distributions.Poisson(outputs.exp())


TARGETS = {
    "gaussian": (1, 300 + 20 * X[:, 0].astype(float)),
    Poisson: (1, np.random.default_rng(0).poisson(np.exp(1 + X[:, 0] / 2)).astype(float)),
    "bernoulli": (2, (X[:, :2] > 0).astype(np.float32)),
}


@pytest.mark.parametrize("likelihood", TARGETS)
def test_other_likelihoods(likelihood):
    outputs, y = TARGETS[likelihood]
    fit_stream(
        model := mlp((5, 30, outputs)), (X, y), RULE, likelihood=likelihood, batch_size=16, seed=0
    )
    found = predict(model, X)
    answers = found.probs if likelihood == "bernoulli" else found.mean
    assert np.mean(np.square(answers - y)) < 0.6 * y.var()


def test_with_replay_it_keeps_classes_that_stop_appearing():
    order = np.argsort(Y, kind="stable")
    fit_stream(model := mlp(), (X[order], Y[order]), RULE, replay="gaussian", batch_size=8)
    assert accuracy(model) > 0.95


def test_an_idle_head_neither_learns_nor_forgets():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(5, 30), nn.ReLU())
    model = models.bayesianize(models.MultiHead(body, [nn.Linear(30, 3) for _ in range(2)]))
    fit_stream(model, (X, Y), RULE, task=0, N=100)
    before = weights(model.heads[0])
    fit_stream(model, (X, (Y + 1) % 3), task=1)
    assert_same(model.heads[0], before)
    assert min(accuracy(model, task=0), accuracy(model, y=(Y + 1) % 3, task=1)) > 0.9


def test_a_trained_network_keeps_its_task_after_fit_posterior():
    first, second = data.permuted(data.load("mnist", sample=True), 2, seed=0)
    network = nn.Sequential(nn.Flatten(), *plain((784, 40, 10)))
    fit_stream(network, first.train, "adam", batch_size=32, epochs=2, seed=0)
    kept, lost = models.bayesianize(network), models.bayesianize(network)
    fit_posterior(kept, first.train, RULE, seed=0)
    assert_same(models.to_deterministic(kept), network)
    for model in (kept, lost):
        fit_stream(model, second.train, RULE, seed=0)
    assert accuracy(kept, *first.test) > max(accuracy(lost, *first.test) + 0.05, 0.8)
    assert accuracy(kept, *second.test) > 0.7


def test_only_an_untrained_layer_is_narrowed():
    fresh, trained = mlp((50, 30, 3)), mlp((50, 30, 3))
    x = np.tile(X, 10)
    fit_stream(trained, (x, Y), "sgd", lr=0.01)
    before = trained[0].posterior.weight.mu.clone()
    for model in (fresh, trained):
        fit_stream(model, (x[:4], Y[:4]), RULE, lr_mu=1e-9)
    assert 50 * fresh[0].posterior.weight.mu.square().mean().item() == pytest.approx(1, rel=1e-3)
    torch.testing.assert_close(trained[0].posterior.weight.mu, before)


def test_a_model_can_change_its_rule_both_ways():
    model = mlp()
    for rule in ("mesu", RULE, "mesu", RULE):
        fit_stream(model, (X[:128], Y[:128]), rule)
        assert accuracy(model) > 0.9 and bool(matrices(model)) == (rule == RULE)


class Exploding(nn.Module):
    factor = 1.0

    def forward(self, x):
        return self.factor * x


def test_a_row_that_overflows_changes_nothing():
    model = nn.Sequential(models.bayesianize(plain()), Exploding())
    learner = fit_stream(model, (X, Y), RULE).learner
    before, model[1].factor = weights(model), torch.inf
    with pytest.raises(ValueError, match="overflow"):
        learner.step(X[0], 0)
    assert_same(learner.model, before)


@pytest.mark.parametrize("name", ["awkward", "cnn", "transformer"])
def test_a_users_own_loop_learns_and_a_copy_goes_on_alike(name):
    def one_pass(model, optimizer):
        torch.manual_seed(1)
        for x, y in zip(torch.tensor(X).split(32), torch.tensor(Y).split(32), strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.train()(x), y).backward()
            optimizer.step()

    torch.manual_seed(0)
    model = models.bayesianize(NETWORKS[name]())
    one_pass(model, optimizer := MatrixMESUOptimizer(model, reduction="mean", batch_size=32))
    assert accuracy(model, samples=2) > 0.9 and matrices(model)
    other = copy.deepcopy((model, optimizer))
    one_pass(model, optimizer)
    one_pass(*other)
    assert_same(model, other[0])


def test_the_optimizer_needs_the_module():
    with pytest.raises(TypeError, match="the module itself"):
        MatrixMESUOptimizer(mlp().parameters(), reduction="sum", batch_size=1)
