"""Probabilities for rare classes, for many classes and for noisy labels, on every released head."""

import copy

import numpy as np
import pytest
import torch

import bayesfly
from bayesfly import Learner, evaluation, fit_stream, models, predict
from bayesfly.models.heads.full import link
from bayesfly.models.heads.full.solution import Solution
from tests.helpers import HEADS, assert_same, blobs, fly


def logistic(rows, slope, bias, seed=0):
    """Rows, labels, and the true chance of the label 1."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, 5)).astype(np.float32)
    chance = 1 / (1 + np.exp(-slope * x[:, 0] - bias))
    return x, (rng.random(rows) < chance).astype(int), chance


def expected_loss(probs, chance):
    return -np.mean(chance * np.log(probs[:, 1]) + (1 - chance) * np.log(probs[:, 0]))


def entropy(rate):
    return expected_loss(np.array([[1 - rate, rate]]), rate)


def trained(x, y, classes=2, **options):
    model = models.FlyModel(x.shape[1], classes, seed=0, **options)
    return fit_stream(model, (x, y), seed=0).learner.model


@pytest.mark.parametrize(("head", "factor"), [("full", 1.3), ("dirichlet", 2)])
def test_a_rare_class_gets_about_its_rate_and_beats_the_constant(head, factor):
    (x, y, _), (new, _, chance) = logistic(4000, 1.5, -5.7), logistic(2000, 1.5, -5.7, seed=1)
    probs = predict(trained(x, y, head=head), new).probs
    assert 1 / factor < probs[:, 1].mean() / y.mean() < factor
    assert expected_loss(probs, chance) < entropy(chance.mean())


@pytest.mark.parametrize("options", [{"head": h} for h in HEADS], ids=str)
@pytest.mark.parametrize("bias", [0.0, -4.0])
def test_labels_that_are_pure_noise_get_their_frequencies(options, bias):
    (x, y, _), (new, _, chance) = logistic(2500, 0, bias), logistic(500, 0, bias, seed=1)
    cells = {"kenyon_cells": 500} if options.get("head") == "full" else {}
    probs = predict(trained(x, y, **options, **cells), new).probs
    assert expected_loss(probs, chance) < 1.06 * entropy(chance[0])


@pytest.mark.parametrize("head", ["full", "dirichlet"])
def test_balanced_probabilities_hold_for_equal_priors(head):
    (x, y, _), (new, _, chance) = logistic(4000, 1.5, -5.7), logistic(4000, 1.5, -5.7, seed=1)
    probs = predict(trained(x, y, head=head, balanced=True), new).probs
    shares = [(1 - chance) / (1 - chance).sum(), chance / chance.sum()]
    assert -np.sum(np.transpose(shares) * np.log(probs)) / 2 < 0.96 * np.log(2)
    assert 0.35 < np.mean(shares, axis=0) @ probs[:, 1] < 0.65


@pytest.mark.parametrize(
    ("head", "bound"), [("full", 0.07), ("dirichlet", 0.05), ("mean-field", 0.05)]
)
def test_many_classes_are_calibrated(head, bound):
    rng = np.random.default_rng(0)
    y = rng.integers(60, size=5500)
    x = (0.8 * rng.standard_normal((60, 16))[y] + 0.6 * rng.standard_normal((5500, 16))).astype(
        "f4"
    )
    probs = predict(trained(x[:4000], y[:4000], 60, head=head), x[4000:]).probs
    assert evaluation.expected_calibration_error(probs, y[4000:]) < bound


def test_the_sums_give_what_leaving_each_row_out_gives():
    x, y, _ = logistic(1500, 1.5, -1)
    model = trained(x, y, head="full", kenyon_cells=300)
    z, targets = model.expansion(torch.tensor(x)).double().numpy(), np.eye(2)[y]
    hat = z @ np.linalg.solve(z.T @ z + 0.1 * np.eye(300), z.T)
    own = hat.diagonal()[:, None]
    left_out = (hat @ targets - own * targets) / (1 - own) - targets.mean(0)
    slope = np.sum(left_out * (targets - targets.mean(0))) / np.sum(left_out**2)
    solution = Solution(model.head.gram, z.T @ targets, 0.1)
    found = link.fit_link(solution, targets.sum(0), np.ones(2), link.Evidence(1.0, 1500.0, 1.0))
    assert found.slope == pytest.approx(slope, abs=0.03) and slope < 0.93


@pytest.mark.parametrize("balanced", [False, True])
def test_the_full_heads_labels_are_those_of_its_scores(balanced):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((400, 5), "f4"), rng.choice(4, 400, p=[0.7, 0.2, 0.07, 0.03])
    model = trained(x, y, 4, head="full", kenyon_cells=200, balanced=balanced)
    z = model.expansion(torch.tensor(x)).double().numpy()
    scores = z @ np.linalg.solve(z.T @ z + 0.1 * np.eye(200), z.T @ np.eye(4)[y])
    found = predict(model, x)
    np.testing.assert_array_equal(found.labels, (scores / np.bincount(y) ** balanced).argmax(1))
    np.testing.assert_allclose(model(torch.tensor(x)).softmax(1), found.probs, atol=1e-5)


@pytest.mark.parametrize("window", [np.inf, 5.0, 40.0])
def test_a_few_rows_or_a_short_window_still_give_some_confidence(window):
    (x, y), model = blobs(3 if window == np.inf else 600), fly("full")
    fit_stream(model, (x, y), N=window)
    assert predict(model, x).probs[np.arange(len(y)), y].mean() > 0.6


def test_the_running_correction_keeps_labels_and_survives_cuts_and_files(tmp_path):
    x, y, _ = logistic(600, 0.5, -1)
    whole, cut = (Learner(fly(classes=2), seed=0) for _ in range(2))
    whole.fit((x, y))
    cut.fit((x[:350], y[:350]))
    cut.save(tmp_path / "file")
    cut = bayesfly.load(tmp_path / "file")
    for row, label in zip(x[350:], y[350:], strict=True):
        cut.step(row, label)
    assert_same(whole.model, cut.model)

    state = whole.model.state_dict()
    del state["head.label_counts"], state["head.correction_losses"]  # as earlier releases wrote it
    cut.model.load_state_dict(state)
    corrected, raw = whole.predict(x), cut.predict(x)
    np.testing.assert_array_equal(corrected.labels, raw.labels)
    assert corrected.probs.max(1).mean() < raw.probs.max(1).mean() - 0.02


@pytest.mark.parametrize("move", [copy.deepcopy, lambda m: m.share_memory(), lambda m: m.double()])
def test_the_running_correction_follows_its_buffers_when_they_move(move):
    x, y, _ = logistic(300, 0.5, -1)
    model = fly(classes=2)
    fit_stream(model, (x[:200], y[:200]))
    model = move(model)
    fit_stream(model, (x[200:], y[200:]))
    np.testing.assert_array_equal(model.head.label_counts, np.bincount(y))
