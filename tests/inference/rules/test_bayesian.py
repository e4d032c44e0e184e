import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from bayesfly import Learner, fit_stream, models
from bayesfly.inference import FOOVB, MESU
from bayesfly.inference.rules import Synapses
from tests.helpers import assert_same, blobs, mlp


def numpy_gradients(layers, x, y, noises):
    """Backpropagation by hand, in float64, one draw at a time."""
    grads = [[np.zeros_like(mu), np.zeros_like(mu)] for mu, _ in layers]
    for draw in range(len(noises[0])):
        for row in range(len(y)):
            h, trail = x[row].astype(float), []
            for (mu, sigma), noise in zip(layers, noises, strict=True):
                deviation = np.sqrt(sigma**2 @ h**2 + 1e-16)
                z = mu @ h + deviation * noise[draw, row]
                trail.append((h, noise[draw, row] / deviation))
                h = np.maximum(z, 0)
            delta = (np.exp(z) / np.exp(z).sum() - np.eye(len(z))[y[row]]) / len(noises[0])
            for (mu, sigma), (h, ratio), pair in list(zip(layers, trail, grads, strict=True))[::-1]:
                pair[0] += np.outer(delta, h)
                pair[1] += np.outer(delta * ratio, h**2) * sigma
                delta = (mu.T @ delta + (sigma**2).T @ (delta * ratio) * h) * (h > 0)
    return grads


@pytest.mark.parametrize("batch", [1, 6])
@pytest.mark.parametrize("rule", ["mesu", "foo-vb"])
def test_a_step_matches_a_float64_oracle(rule, batch, engine, shared_noise):
    model, (x, y) = mlp(bias=False), blobs(batch)
    found = list(models.gaussians(model).values())
    layers = [(g.mu.double().detach().numpy(), g.sigma.double().detach().numpy()) for g in found]
    Learner(model, rule, samples=4, seed=3, engine=engine, max_step=math.inf).step(x, y)
    noises = shared_noise(3, 0, batch, 4, [11, 3])
    for g, (mu, sigma), (g_mu, g_sigma) in zip(
        found, layers, numpy_gradients(layers, x, y, noises), strict=True
    ):
        a = sigma * g_sigma / 2
        new_sigma = sigma * (1 - a) if rule == "mesu" else sigma * (np.sqrt(1 + a * a) - a)
        assert np.abs(new_sigma - sigma).max() > 1e-4
        np.testing.assert_allclose(g.mu.detach(), mu - sigma**2 * g_mu, atol=1e-6)
        np.testing.assert_allclose(g.sigma.detach(), new_sigma, atol=1e-6)


@given(st.floats(0.01, 3), st.floats(-2, 2), st.floats(0.1, 5), st.floats(0, 5), st.floats(0.1, 2))
def test_forgetting_solves_the_papers_differential_equation(sigma, mu, lr_mu, lr_sigma, prior):
    def drift(_, state):
        m, s = state
        return [
            lr_mu * s**2 * (0.3 - m) / (50 * prior**2),
            lr_sigma * s * (prior**2 - s**2) / (100 * prior**2),
        ]

    expected = solve_ivp(drift, (0, 40), [mu, sigma], method="LSODA", rtol=1e-10, atol=1e-12).y[
        :, -1
    ]
    rule = MESU(N=50, lr_mu=lr_mu, lr_sigma=lr_sigma)
    found = rule.forget(Synapses(mu=mu, sigma=sigma, mu_prior=0.3, sigma_prior=prior), 40)
    np.testing.assert_allclose([found["mu"], found["sigma"]], expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("engine", "window", "steps", "lr_sigma"),
    [
        ("fused", 300_000, 292_000, 1),
        ("fused", 100, 150, 3),
        ("autograd", 300_000, 1168, 1),
        ("autograd", 100, 150, 3),
    ],
)
def test_forgetting_in_float32_follows_its_closed_form(engine, window, steps, lr_sigma):
    layer = models.BayesianLinear(3, 2, bias=False, sigma=0.05, seed=0)
    g = layer.posterior.weight
    mu = g.mu.detach().double().numpy()
    silence = np.zeros((steps, 3)), np.zeros(steps)
    fit_stream(layer, silence, N=window, lr_sigma=lr_sigma, samples=1, engine=engine)
    kept = math.exp(-lr_sigma * steps / window)
    precision = 1 + (400 - 1) * kept
    change = mu * (400 * kept / precision) ** (1 / lr_sigma) - mu
    np.testing.assert_allclose(g.sigma.detach(), precision**-0.5, rtol=1e-4)
    np.testing.assert_allclose(g.mu.detach().double().numpy() - mu, change, rtol=0.03)


def test_many_short_calls_forget_as_much_as_one_long_call():
    x, y = blobs(30_000)
    whole, pieces = mlp(), mlp()
    fit_stream(whole, (x, y), N=20_000, seed=1)
    for at in range(0, len(y), 10):
        fit_stream(pieces, (x[at : at + 10], y[at : at + 10]), N=20_000, seed=1)
    assert_same(whole, pieces)


@pytest.mark.parametrize(("rule", "options"), [("mesu", {"N": math.inf}), ("foo-vb", {})])
def test_a_known_gaussian_posterior_is_recovered(rule, options, engine):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2000, 3)) * [1, 2, 0.5]
    y = x @ [0.5, -0.3, 0.8] + 2 * rng.standard_normal(2000)
    layer = models.BayesianLinear(3, 1, bias=False, sigma=0.5, seed=0)
    g = layer.posterior.weight
    precision = 4 * np.eye(3) + x.T @ x / 4
    mean = np.linalg.solve(precision, 4 * g.mu.detach().numpy()[0] + x.T @ y / 4)
    fit_stream(
        layer, (x, y), rule, likelihood="gaussian", noise=2, samples=100, engine=engine, **options
    )
    deviation = precision.diagonal() ** -0.5
    np.testing.assert_allclose(g.sigma.detach()[0], deviation, rtol=0.1)
    assert (np.abs(g.mu.detach().numpy()[0] - mean) < deviation).all()


@pytest.mark.parametrize("batch", [1, 32, 256])
@pytest.mark.parametrize("options", [{"N": 10}, {"N": 1e15}, {"N": 0.01}, {"rule": "foo-vb"}])
def test_sigma_stays_positive_and_finite(batch, options, engine, mnist):
    model = models.BayesianMLP([784, 20, 10], seed=0)
    rows = 100 if batch == 1 else 1500
    fit_stream(
        model,
        (mnist.train[0][:rows], mnist.train[1][:rows]),
        batch_size=batch,
        engine=engine,
        **options,
    )
    for g in models.gaussians(model).values():
        assert g.mu.isfinite().all() and g.sigma.isfinite().all() and (g.sigma > 0).all()


@pytest.mark.parametrize("window", [0, -5, math.nan, "300000", None])
def test_a_window_that_is_not_positive_is_refused(window):
    with pytest.raises(ValueError, match="N must be a positive"):
        Learner(mlp(), N=window)


def test_foo_vb_does_not_cancel_to_zero():
    one = torch.ones(1)
    p = Synapses(mu=one, sigma=one, grad_mu=one, grad_sigma=2e5 * one, batch_size=1)
    assert FOOVB(max_step=math.inf).update(p)["sigma"].item() == pytest.approx(5e-6, rel=1e-4)


def test_caps_and_bounds_hold(engine):
    model, start = mlp(), mlp()
    fit_stream(
        model,
        blobs(64),
        batch_size=64,
        lr_mu=1e4,
        lr_sigma=1e4,
        max_step=0.1,
        sigma_max=0.23,
        engine=engine,
    )
    new, old = model[0].posterior.weight, start[0].posterior.weight
    assert ((new.mu - old.mu).abs() / old.sigma).max().item() == pytest.approx(0.1, rel=1e-4)
    assert (new.sigma / old.sigma).min().item() == pytest.approx(0.9)
    assert new.sigma.max().item() == pytest.approx(0.23)


def test_forgetting_returns_to_each_weights_own_prior_unless_overridden(engine):
    silence = np.zeros((60, 9)), np.zeros(60)
    original = torch.nn.Linear(9, 2, bias=False)
    layer = models.bayesianize(original, sigma=0.1)
    layer.posterior.weight.mu.data += 1
    fit_stream(layer, silence, N=3, engine=engine)
    torch.testing.assert_close(layer.weight, original.weight)
    fit_stream(layer, silence, N=3, mu_prior=2.0, sigma_prior=0.3, engine=engine)
    torch.testing.assert_close(layer.weight, torch.full((2, 9), 2.0))
    torch.testing.assert_close(layer.posterior.weight.sigma, torch.full((2, 9), 0.3))
