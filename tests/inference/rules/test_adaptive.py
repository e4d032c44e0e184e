"""The temperature, and the step that converted networks take."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bayesfly
from bayesfly import Learner, fit_stream, models
from bayesfly.inference import FOOVB, MESU, MESUOptimizer, step_seed
from bayesfly.inference.rules import Synapses
from tests.helpers import assert_same, blobs, differs, mlp

X, Y = blobs(48)


def converted(*more, **options):
    torch.manual_seed(0)
    layers = nn.Linear(5, 9), nn.ReLU(), *more, nn.Linear(9, 3)
    return models.bayesianize(nn.Sequential(*layers), **options)


@pytest.mark.parametrize("rule", ["mesu", "foo-vb"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_adaptive_step_is_adamax_in_units_of_sigma(rule, dtype, engine):
    """Without noise, torch's own AdaMax is an oracle. Only float32 has compiled forms."""
    if dtype == torch.float64 and engine == "fused":
        pytest.skip("the fused engine runs in float32")
    model = converted(sigma=0.05).to(dtype)
    oracle = models.to_deterministic(model)
    sigmas = [torch.full_like(tensor, 0.05) for tensor in oracle.parameters()]
    adamax = torch.optim.Adamax(oracle.parameters(), lr=1.0)
    for step, (x, y) in enumerate(zip(np.split(X, 6), np.split(Y, 6), strict=True), start=1):
        before = [tensor.detach().clone() for tensor in oracle.parameters()]
        adamax.zero_grad()
        logits = oracle(torch.tensor(x, dtype=dtype))
        nn.functional.cross_entropy(logits, torch.tensor(y), reduction="sum").backward()
        adamax.step()
        for tensor, old, sigma in zip(oracle.parameters(), before, sigmas, strict=True):
            pace = 0.8 * (8 / 32) ** 0.5 * (1 - 0.9**step)  # the mean's bias is left as a warm-up
            tensor.data = old + pace * sigma * (tensor.data - old)
            precision = sigma**-2
            peak = adamax.state[tensor]["exp_inf"]
            growth = 30 * tensor.grad**2 + 0.02 * (tensor.grad / peak / 0.05) ** 2
            sigma.copy_((precision + torch.minimum(growth, precision)) ** -0.5)
    fit_stream(model, (X, Y), rule, batch_size=8, temperature=0, engine=engine)
    assert_same(models.to_deterministic(model), oracle, 1e-4)
    found = [gaussian.sigma for gaussian in models.gaussians(model).values()]
    torch.testing.assert_close(found, sigmas, rtol=1e-3, atol=0)


@given(st.lists(st.floats(-1e18, 1e18), min_size=1, max_size=20), st.integers(1, 4096))
def test_no_gradient_moves_a_mean_by_much_more_than_its_sigma(grads, batch):
    rule, state = MESU(adaptive=True), {"mu": 0.0, "sigma": 0.1, "mean_grad": 0.0, "peak_grad": 0.0}
    for grad in grads:
        new = rule.update(Synapses(**state, grad_mu=grad, batch_size=batch, sigma_prior=0.1))
        assert abs(new["mu"] - state["mu"]) <= 1.01 * state["sigma"]
        assert 0.7 * state["sigma"] <= new["sigma"] <= state["sigma"]
        state = new


def test_only_converted_networks_take_it_and_the_papers_options_keep_the_papers_step():
    assert Learner(converted()).rule.adaptive and Learner(converted(), FOOVB()).rule.adaptive
    assert Learner(converted(), adaptive=True, lr_mu=2).rule.adaptive
    assert Learner(mlp()).rule == MESU()
    for options in ({"lr_mu": 5}, {"lr_sigma": 9}, {"max_step": 0.02}, {"adaptive": False}):
        assert not Learner(converted(), **options).rule.adaptive
    stored = {k: v[0] if "extra" in k else v for k, v in converted().state_dict().items()}
    (old := converted()).load_state_dict(stored)  # as it was stored before there was such a step
    assert not Learner(old).rule.adaptive
    for options in (
        {"temperature": -1},
        {"adaptive": "yes"},
        {"adaptive": True, "max_step": np.inf},
    ):
        with pytest.raises(ValueError, match=next(iter(options))):
            MESU(**options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("more", [(), (nn.LayerNorm(9),)])
def test_cuts_and_checkpoints_lose_no_moments(more, tmp_path):
    whole, cut, options = converted(*more), converted(*more), {"batch_size": 4, "seed": 0, "N": 40}
    fit_stream(whole, (X, Y), **options)
    fit_stream(cut, (X[:20], Y[:20]), **options).learner.save(tmp_path / "file")
    fit_stream(cut, (X[20:], Y[20:]), **options)
    loaded = bayesfly.load(tmp_path / "file", model=converted(*more))
    loaded.fit((X[20:], Y[20:]))
    assert_same(cut, whole)
    assert_same(loaded.model, whole)


@pytest.mark.parametrize("options", [{}, {"adaptive": False}, {"lr_plain": 0.1}])
@pytest.mark.parametrize("sampling", ["local", "weights"])
def test_a_users_loop_matches_the_learner_when_cooled(options, sampling):
    ours, theirs = (converted(nn.LayerNorm(9), sampling=sampling) for _ in range(2))
    options = options | {"batch_size": 4, "temperature": 0.2, "N": 100}
    fit_stream(ours, (X, Y), samples=1, seed=7, **options)
    optimizer = MESUOptimizer(theirs, reduction="mean", **options)
    for step, (x, y) in enumerate(zip(np.split(X, 12), np.split(Y, 12), strict=True)):
        torch.manual_seed(step_seed(7, step))
        optimizer.zero_grad()
        nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(y)).backward()
        optimizer.step()
    assert_same(ours, theirs, 1e-4)
    assert differs(ours[2], nn.LayerNorm(9))


def test_temperature_scales_the_training_noise_and_not_the_predictions(engine):
    x, y, spreads = np.ones((400, 4), np.float32), np.zeros((400, 1), np.float32), []
    for temperature in (1.0, 0.25):
        layer = models.BayesianLinear(4, 1, bias=False, sigma=0.5, seed=0)
        options = {"lr_mu": 0, "lr_sigma": 0, "noise": 1.0, "likelihood": "gaussian", "seed": 0}
        learner = Learner(layer, "foo-vb", temperature=temperature, engine=engine, **options)
        spreads.append([learner.step(x, y).epistemic.mean(), learner.predict(x).epistemic.mean()])
    assert spreads[1][0] == pytest.approx(0.25 * spreads[0][0], rel=1e-3)
    assert spreads[1][1] == spreads[0][1]


def test_without_noise_the_papers_step_is_sigma_squared_times_the_gradient(engine):
    model = mlp()
    start = copy.deepcopy(model).eval()
    nn.functional.cross_entropy(start(torch.tensor(X[:1])), torch.tensor(Y[:1])).backward()
    fit_stream(model, (X[:1], Y[:1]), temperature=0, max_step=np.inf, engine=engine)
    for new, old in zip(*(models.gaussians(m).values() for m in (model, start)), strict=True):
        torch.testing.assert_close(new.mu, old.mu - old.sigma**2 * old.mu.grad)


def test_a_converted_cnn_learns_as_well_as_adam(mnist):
    (x, y), (x_test, y_test) = ((x.reshape(-1, 1, 28, 28), y) for x, y in mnist)
    layers = nn.Conv2d(1, 4, 5, 2), nn.ReLU(), nn.Conv2d(4, 8, 3, 2), nn.ReLU(), nn.Flatten()
    plain, scores = nn.Sequential(*layers, nn.Linear(200, 10)), []
    for model, rule in ((models.bayesianize(plain), None), (plain, "adam")):
        fit_stream(model, (x[:3200], y[:3200]), rule, batch_size=32, seed=0)
        scores.append(np.mean(bayesfly.predict(model, x_test, 4).labels == y_test))
    assert scores[0] > max(scores[1], 0.8)
