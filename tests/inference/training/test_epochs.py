"""Uncertainty after many passes over few rows, and far from the data."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

import bayesfly
from bayesfly import fit_stream, models, predict
from bayesfly.common.moments import Moments
from bayesfly.ood.detector import ConformalScores
from tests.helpers import assert_same, blobs, fly, mlp

REGRESSION = {"likelihood": "gaussian", "seed": 0}


def curve(rows, seed, width=5):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, width)).astype(np.float32)
    return x, (np.sin(2 * x[:, 0]) + 0.5 * rng.standard_normal(rows)).astype(np.float32)


def covered(model, x, y):
    low, high = predict(model, x, seed=0).interval(0.9)
    return np.mean((low <= y) & (y <= high))


@pytest.mark.parametrize("epochs", [1, 20, 200])
@pytest.mark.parametrize("kind", ["mlp", "mean-field", "full"])
def test_intervals_cover_after_any_number_of_epochs(kind, epochs):
    found = []
    for seed in range(3):
        model = mlp((5, 50, 1)) if kind == "mlp" else fly(kind, 1)
        fit_stream(model, curve(300, seed), epochs=epochs, **REGRESSION)
        found.append(covered(model, *curve(1000, 9)))
    assert 0.85 < np.mean(found) < 0.95


@pytest.mark.parametrize("form", ["shuffled loader", "samples"])
def test_held_out_rows_are_known_in_any_order(form):
    x, y = curve(400, 0)
    stream = list(zip(x, y, strict=True))
    if form == "shuffled loader":
        rows = TensorDataset(torch.tensor(x), torch.tensor(y))
        stream = DataLoader(rows, 25, shuffle=True, generator=torch.Generator().manual_seed(0))
    model, epochs = mlp((5, 100, 1)), 12 if form == "samples" else 120
    result = fit_stream(model, stream, epochs=epochs, **REGRESSION)
    assert result.samples == 400 * epochs and 0.83 < covered(model, *curve(1000, 9)) < 0.96


def test_sets_and_probabilities_hold_for_labels_learned_by_heart():
    def labelled(rows, seed):
        x, y = curve(rows, seed, 20)
        return x, (y > 0).astype(int)

    model, (x, y) = mlp((20, 100, 2)), labelled(2000, 9)
    fit_stream(model, labelled(1500, 0), epochs=40, seed=0)
    found = predict(model, x, seed=0)
    assert found.sets(0.9)[np.arange(2000), y].mean() == pytest.approx(0.9, abs=0.05)
    assert found.probs.max(1).mean() == pytest.approx(np.mean(found.labels == y), abs=0.07)
    assert 0.01 < np.mean(found.ood_score > 0.95) < 0.1


def test_a_named_rule_holds_no_label_back():
    whole, parts = mlp(), mlp()
    fit_stream(whole, blobs(), "mesu", epochs=2, seed=0)
    for _ in range(2):
        fit_stream(parts, blobs(), "mesu", seed=0)
    assert_same(dict(whole.named_parameters()), dict(parts.named_parameters()))


@pytest.mark.parametrize("stop", [70, 100, 250])
def test_a_run_of_epochs_resumes_bit_for_bit(stop, tmp_path):
    def save(learner):
        if learner.steps == stop:
            learner.save(tmp_path / "run")

    model, stream = mlp((5, 8, 1)), curve(100, 0)
    fit_stream(model, stream, epochs=3, callback=save, every=10, **REGRESSION)
    learner = bayesfly.load(tmp_path / "run")
    learner.fit(stream, start=learner.position, epochs=3)
    assert_same(model, learner.model)


@pytest.mark.parametrize("kind", ["mlp", "mean-field", "full"])
@pytest.mark.parametrize("function", [np.sin, np.negative])
def test_bands_cover_far_from_the_data_and_are_no_wider_inside(kind, function):
    rng = np.random.default_rng(0)
    x, far = (
        rng.uniform(-2, 2, (1500, 1)),
        rng.uniform(4, 9, (200, 1)) * rng.choice([-1, 1], (200, 1)),
    )
    model = (
        mlp((1, 50, 1))
        if kind == "mlp"
        else models.FlyModel(1, 1, head=kind, kenyon_cells=300, seed=0)
    )
    fit_stream(model, (x, function(x) + 0.1 * rng.standard_normal(x.shape)), epochs=4, **REGRESSION)
    assert covered(model, far, function(far[:, 0])) > 0.9
    low, high = predict(model, np.linspace(-1.8, 1.8, 99)[:, None]).interval(0.9)
    assert np.quantile(high - low, 0.9) < 0.7


@given(level=st.floats(0.5, 0.99))
def test_an_interval_is_the_errors_quantile(level):
    errors = np.random.default_rng(0).exponential(size=6000)
    half_width = ConformalScores.of_held_out_errors(errors).interval_scale(level)
    assert half_width == pytest.approx(-np.log1p(-level), rel=0.1)


@given(cut=st.integers(1, 599))
def test_moments_are_numpys_however_the_rows_are_cut(cut):
    rows = 1e6 + np.random.default_rng(0).standard_normal((600, 2))
    whole = Moments.of(2).extended(rows, np.inf)
    parts = Moments.of(2).extended(rows[:cut], np.inf).extended(rows[cut:], np.inf)
    np.testing.assert_array_equal(whole.sums, parts.sums)
    np.testing.assert_allclose([whole.mean, whole.variance], [rows.mean(0), rows.var(0)], rtol=0.01)
