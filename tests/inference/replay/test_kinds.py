"""Each kind of replay against its own formula."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import bayesfly
from bayesfly import inference
from tests.helpers import assert_same, blobs, mlp, plain


def drawn(replay, count=4000):
    return replay.draw(count, np.random.default_rng(0))


def remembered(replay, x, y, **options):
    sizes = (x.shape[1], int(y.max()) + 1)
    return bayesfly.fit_stream(mlp(sizes), (x, y), replay=replay, seed=0, **options).learner.replay


def test_gaussian_rows_have_each_class_s_mean_covariance_and_share():
    rng = np.random.default_rng(0)
    y, mixing = (rng.random(6000) < 0.2).astype(int), rng.standard_normal((2, 4, 4)) / 2
    x = np.einsum("nd,nde->ne", rng.standard_normal((6000, 4)), mixing[y]) + 2 * y[:, None]
    rows, labels = drawn(remembered("gaussian", x, y), 20_000)
    assert labels.mean() == pytest.approx(0.2, abs=0.02)
    for c in (0, 1):
        truth = mixing[c].T @ mixing[c]
        np.testing.assert_allclose(rows[labels == c].mean(0), 2 * c, atol=0.2)
        assert np.linalg.norm(np.cov(rows[labels == c].T) - truth) < 0.2 * np.linalg.norm(truth)


def test_few_directions_are_the_leading_ones_and_carry_the_whole_variance():
    scales = np.array([3, 2] + [0.5] * 18) / 2
    x = np.random.default_rng(0).standard_normal((4000, 20)) * scales
    rows, _ = drawn(remembered(inference.GaussianReplay(rank=2), x, np.arange(4000) % 2))
    assert rows.var(0).sum() == pytest.approx((scales**2).sum(), rel=0.1)
    assert rows.var(0)[:2].sum() > 0.95 * rows.var(0).sum()


@pytest.mark.parametrize(("window", "kept"), [(100, False), (math.inf, True)])
def test_gaussian_replay_forgets_with_the_window(window, kept):
    x, _ = blobs(1500)
    _, labels = drawn(remembered("gaussian", x, (np.arange(1500) >= 500).astype(int), N=window))
    assert np.mean(labels == 0) == pytest.approx(1 / 3 if kept else 0, abs=0.02)


def test_gaussian_replay_stores_no_row():
    x, y = blobs(300)
    memory = remembered("gaussian", x, y).memory
    assert not any(np.isin(array, x).any() for array in memory.values())


def test_the_reservoir_is_a_uniform_sample():
    places = np.linspace(1, 2, 5000, dtype=np.float32)[:, None]
    x = np.hstack([places, np.resize(np.float32([1, -1]), (5000, 1))])
    kept = remembered(inference.Reservoir(400), x, np.arange(5000) % 2).memory["x"][:, 0]
    assert len(np.unique(kept)) == 400
    assert np.abs(np.sort(kept) - np.linspace(1, 2, 400)).max() < 0.08  # Kolmogorov's 1% level


def test_in_regression_the_noise_and_the_loss_come_from_real_rows(engine):
    x, _ = blobs(40)
    y, options = x[:, :2] / 2, {"likelihood": "gaussian", "engine": engine, "lr": 0.0, "seed": 0}
    models = plain((5, 2)), plain((5, 2))
    results = [
        bayesfly.fit_stream(model, (x, y), "sgd", replay=replay, **options)
        for model, replay in zip(models, (None, "reservoir"), strict=True)
    ]
    assert results[1].loss == pytest.approx(results[0].loss, rel=1e-5)
    noises = [bayesfly.predict(model, x[:1]).aleatoric for model in models]
    np.testing.assert_allclose(*noises, rtol=1e-5)


@pytest.mark.parametrize("replay", ["gaussian", "der++"])
def test_the_others_send_regression_to_the_reservoir(replay):
    with pytest.raises(ValueError, match="replay='reservoir'"):
        bayesfly.fit_stream(mlp((5, 1)), blobs(), likelihood="gaussian", replay=replay)


def test_dark_experience_descends_its_loss(engine):
    (x, y), model, twin = blobs(2), plain(), plain()
    replay = inference.DarkExperience(alpha=0.7, beta=0.4)
    bayesfly.fit_stream(model, (x, y), "sgd", lr=0.3, replay=replay, engine=engine)

    rows, labels, nll = torch.tensor(x), torch.tensor(y), nn.functional.cross_entropy
    optimizer, stored = torch.optim.SGD(twin.parameters(), 0.3), twin(rows[0]).detach()
    nll(twin(rows[0]), labels[0]).backward()
    optimizer.step()
    optimizer.zero_grad()
    dark = (twin(rows[0]) - stored).var(correction=0)
    loss = nll(twin(rows[1]), labels[1]) + 0.7 * dark + 0.4 * nll(twin(rows[0]), labels[0])
    (loss / 3).backward()
    optimizer.step()
    assert_same(model, twin, 1e-6)


class Latest(inference.Replay):
    def remember(self, learned):
        self.memory = {"x": learned.x[-1:].copy(), "y": learned.y[-1:].copy()}

    def draw(self, count, rng):
        return self.memory["x"].repeat(count, 0), self.memory["y"].repeat(count, 0)


def test_a_replay_of_one_s_own_resumes(tmp_path):
    learner = bayesfly.fit_stream(mlp(), blobs(), replay=Latest).learner
    learner.save(tmp_path / "run")
    with pytest.raises(ValueError, match="your own replay 'Latest'"):
        bayesfly.load(tmp_path / "run")
    back = bayesfly.load(tmp_path / "run", replay=Latest)
    for each in (learner, back):
        each.fit(blobs(seed=1))
    assert_same(learner.model, back.model)


@pytest.mark.parametrize(("x", "y"), [(np.ones((1, 4)), [0]), (np.ones((1, 5)), [7])])
def test_a_faulty_draw_is_named(x, y):
    class Faulty(Latest):
        def draw(self, count, rng):
            return x, y

    with pytest.raises(ValueError, match="the replay"):
        bayesfly.fit_stream(mlp(), blobs(), replay=Faulty)


@pytest.mark.parametrize("width", [6, 80])
def test_gaussian_rows_do_not_depend_on_the_columns_units(width):
    rng = np.random.default_rng(0)
    y, units = np.arange(3000) // 1500, np.geomspace(1e4, 1e-3, width)
    x = rng.standard_normal((3000, 2)) @ rng.standard_normal((2, width)) + y[:, None]
    x += rng.standard_normal(x.shape) / 2
    rows, labels = drawn(remembered("gaussian", x * units, y))
    for c in (0, 1):
        truth, found = np.cov(x[y == c].T), np.cov((rows / units)[labels == c].T)
        assert np.linalg.norm(found - truth) < 0.25 * np.linalg.norm(truth)
        assert np.diag(found / truth)[-3:].mean() == pytest.approx(1, abs=0.15)  # the smallest
