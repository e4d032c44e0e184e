"""`Prediction.sets`: coverage on fresh rows, under drift, and without a stream to go by."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import bayesfly
from bayesfly.likelihoods.prediction import sets_by_mass
from bayesfly.ood.detector import ConformalScores
from tests.helpers import HEADS, blobs, fly, mlp


def noisy(rows, seed, noise=1.5):
    x, y = blobs(rows, seed=seed)
    return (x + noise * np.random.default_rng(seed).standard_normal(x.shape)) / 2, y


def coverage(sets, y):
    return sets[np.arange(len(y)), y].mean()


@pytest.mark.parametrize("kind", ["mlp", *HEADS])
def test_sets_hold_the_class_at_their_rate(kind):
    model, (x, y) = mlp() if kind == "mlp" else fly(kind), noisy(4000, 1)
    bayesfly.fit_stream(model, noisy(8000, 0), seed=0)
    found = bayesfly.predict(model, x, seed=0)
    for level in (0.8, 0.95):
        assert coverage(found.sets(level), y) == pytest.approx(level, abs=0.03)
    assert (found.sets(0.8) <= found.sets(0.95)).all() and found.sets(0.8).sum(1).mean() < 1.3


def test_coverage_comes_back_after_the_labels_get_noisier():
    model, (x, y) = mlp(), noisy(3000, 2, noise=3)
    bayesfly.fit_stream(model, [noisy(4000, 0, 0.3), noisy(4000, 1, 3)], batch_size=1, seed=0)
    assert coverage(bayesfly.predict(model, x).sets(0.9), y) == pytest.approx(0.9, abs=0.025)


@given(level=st.floats(0.05, 0.99), classes=st.integers(2, 12))
def test_true_probabilities_give_exact_coverage(level, classes):
    probs = np.random.default_rng(0).dirichlet(np.full(classes, 0.5), 4000)
    assert (probs * sets_by_mass(probs, level)).sum(1).mean() == pytest.approx(level, abs=0.02)


def test_too_few_scores_vouch_for_nothing():
    scores, probs = ConformalScores().extended(np.full(15, 0.8)), np.array([[0.9, 0.1]])
    assert scores.sets(probs, 0.8).tolist() == [[True, False]] and scores.sets(probs, 0.99).all()


def test_a_step_a_loader_and_a_checkpoint_give_the_same_sets(tmp_path):
    learner, (x, y) = bayesfly.Learner(mlp(), seed=0), noisy(40, 1)
    learner.fit(noisy(500, 0))
    learner.save(tmp_path / "run")
    expected = learner.predict(x).sets()
    assert (learner.predict(DataLoader(torch.tensor(x), 7)).sets() == expected).all()
    assert (bayesfly.load(tmp_path / "run").predict(x).sets() == expected).all()
    assert np.mean(learner.step(x, y).sets() == expected) > 0.9


def test_other_targets_and_levels_are_refused():
    x = blobs()[0]
    with pytest.raises(ValueError, match="between 0 and 1"):
        bayesfly.predict(mlp(), x).sets(90)
    with pytest.raises(ValueError, match="independent"):
        bayesfly.predict(mlp(), x, likelihood="bernoulli").sets()
    with pytest.raises(AttributeError, match="no probs"):
        bayesfly.predict(mlp(), x, likelihood="gaussian").sets()


def test_sets_cover_all_classes_after_they_came_in_turn(mnist):
    (x, y), (test, labels) = mnist
    order, model = np.argsort(y, kind="stable"), mlp((784, 100, 10))
    bayesfly.fit_stream(model, (x[order], y[order]), seed=0)
    sets = bayesfly.predict(model, test, seed=0).sets(0.9)
    assert 0.85 < sets[np.arange(len(labels)), labels].mean() < 0.95
