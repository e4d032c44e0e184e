import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from bayesfly import Learner, data, fit_stream, models
from tests.helpers import FUSED_RULES, HEADS, RULES, assert_same, blobs, fly, mlp, plain


def on_both(build, stream, rule=None, tolerance=1e-4, **options):
    fused, autograd = (
        fit_stream(build(), stream, rule, engine=e, seed=5, **options)
        for e in ("fused", "autograd")
    )
    assert (fused.engine, autograd.engine) == ("fused", "autograd")
    assert_same(fused.learner.model, autograd.learner.model, tolerance)
    assert_same(fused.learner.state, autograd.learner.state, tolerance)
    np.testing.assert_allclose(fused.history.loss, autograd.history.loss, rtol=1e-3, atol=1e-4)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(
    sizes=st.lists(st.integers(2, 19), min_size=2, max_size=5),
    bias=st.booleans(),
    batch=st.sampled_from([1, 1, 2, 7]),
    samples=st.integers(1, 7),
    rule=st.sampled_from(FUSED_RULES),
)
def test_engines_agree_on_any_stack(shared_noise, sizes, bias, batch, samples, rule):
    tasks = data.Scenario([blobs(10, sizes[0], sizes[-1], seed) for seed in range(2)])
    options = RULES[rule] | ({"lr": 0.02} if "lr" in RULES[rule] else {})
    on_both(
        lambda: mlp(sizes, bias=bias), tasks, rule, batch_size=batch, samples=samples, **options
    )


@pytest.mark.parametrize("batch", [1, 3, 10])
@pytest.mark.parametrize("rule", FUSED_RULES)
def test_engines_agree_behind_an_expansion(shared_noise, rule, batch):
    def deep():
        return nn.Sequential(
            models.FlyExpansion(5, 101, 3, 0.1, unit_length=True, seed=0), *mlp((101, 9, 3))
        )

    for build in (fly, deep):
        on_both(
            build,
            data.Scenario([blobs(10), blobs(10, seed=1)]),
            rule,
            batch_size=batch,
            **RULES[rule],
        )


@pytest.mark.parametrize("options", [{"head": head} for head in HEADS[1:]])
def test_engines_agree_on_every_head(shared_noise, options):
    on_both(lambda: fly(**options), blobs(20), N=100, tolerance=1e-3)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("rule", ["mesu", "foo-vb", "sgd"])
def test_engines_agree_when_classes_are_ruled_out(shared_noise, rule, batch):
    def confident():
        model = fly(classes=19)
        with torch.no_grad():
            model.head.posterior.weight.mu[::2] = -100
        return model

    # The stream names the ruled-out classes too, and each must learn from its own rows.
    on_both(confident, blobs(38, classes=19), rule, 1e-5, batch_size=batch, **RULES[rule])


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("noise", [None, 0.5])
def test_engines_agree_in_regression(shared_noise, batch, noise):
    x, _ = blobs(20)
    on_both(mlp, (x, x[:, :3]), likelihood="gaussian", noise=noise, batch_size=batch)


def test_fused_noise_is_normal_and_independent(fused_noise):
    draws = np.array([fused_noise(1024, 7, step) for step in range(1024)], dtype=float)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.01
    assert abs(stats.kurtosis(draws.ravel())) < 0.02 and np.abs(draws).max() > 4.3
    other = np.array([fused_noise(1024, 8, step) for step in range(1024)])
    for moved in (np.roll(draws, 1, 0), np.roll(draws, 1, 1), np.roll(draws, 8, 1), other):
        for power in (1, 2):
            assert abs(np.corrcoef(draws.ravel() ** power, moved.ravel() ** power)[0, 1]) < 0.004


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: nn.Sequential(models.BayesianLinear(5, 3), nn.Tanh()), "Tanh"),
        (lambda: mlp(sampling="weights"), "sampling='weights'"),
        (lambda: mlp().double(), "float32"),
        (lambda: nn.Sequential(nn.Linear(5, 5), models.BayesianLinear(5, 3)), "mixes"),
        (lambda: nn.Sequential(mlp((5, 5)).requires_grad_(False), mlp()), "frozen"),
        (lambda: nn.Sequential(*[models.BayesianLinear(5, 5)] * 2), "share"),
    ],
)
def test_the_fused_engine_says_why_it_cannot_run(build, reason):
    with pytest.raises(ValueError, match=reason):
        Learner(build(), engine="fused")
    assert fit_stream(build(), blobs(4)).engine == "autograd"


def test_large_products_go_to_autograd():
    wide = models.BayesianMLP([784, 500, 500, 10])
    assert fit_stream(wide, blobs(256, 784), batch_size=256).engine == "autograd"
    assert fit_stream(wide, blobs(2, 784)).engine == "fused"


def test_kernels_follow_tensors_that_are_replaced():
    (x, y), model, twin = blobs(), plain(), plain()
    learner = Learner(model, lr=0.1)
    learner.fit((x[:20], y[:20]))
    model.double().float()
    learner.fit((x[20:40], y[20:40]))
    model[2] = nn.Sequential(nn.Linear(11, 3))
    fit_stream(twin, (x[:40], y[:40]), lr=0.1)
    twin[2] = nn.Sequential(nn.Linear(11, 3))
    twin[2].load_state_dict(model[2].state_dict())
    learner.fit((x[40:], y[40:]))
    fit_stream(twin, (x[40:], y[40:]), lr=0.1)
    assert_same(model, twin)


def test_a_sweep_compiles_once_and_leaves_the_process_as_it_was():
    from bayesfly.kernels.network import updates

    fit_stream(mlp(), blobs(3))
    compiled, threads = updates.task_for.cache_info().misses, torch.get_num_threads()
    fit_stream(mlp(), blobs(3), N=17, lr_mu=0.5, sigma_max=3)
    assert (updates.task_for.cache_info().misses, torch.get_num_threads()) == (compiled, threads)
    assert np.float32(1e-30) * np.float32(1e-10) > 0  # denormals are back
