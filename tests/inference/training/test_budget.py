import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayesfly
from bayesfly import Learner, fit_stream, models
from bayesfly.inference.training.budget import Budget
from tests.helpers import HEADS, assert_same, blobs, fly, mlp, weights

X, Y = blobs(400)
DOUBTS = {
    "steady": lambda rng, n: rng.random(n),
    "rising": lambda rng, n: np.arange(n, dtype=float),
    "falling": lambda rng, n: -np.arange(n, dtype=float),
    "tied": lambda rng, n: np.zeros(n),
    "jumping": lambda rng, n: rng.random(n) + 9 * (np.arange(n) // 300 % 2),
}


@given(st.sampled_from(list(DOUBTS)), st.sampled_from([0.05, 0.2, 0.9]), st.integers(0, 9))
def test_the_budget_holds_however_the_doubt_drifts(kind, share, seed):
    doubts = DOUBTS[kind](np.random.default_rng(seed), 2000)
    ahead = Budget(share).choose(doubts, seed).cumsum() - share * np.arange(1, 2001)
    assert ahead.max() <= 5 and ahead[-1] > -15


def test_it_spends_on_the_rows_with_most_doubt():
    doubts = np.random.default_rng(0).random(4000)
    assert np.median(doubts[Budget(0.05).choose(doubts, 0)]) > 0.95


@pytest.mark.parametrize("build", [mlp, *(lambda head=head: fly(head) for head in HEADS)])
def test_a_live_stream_makes_the_choices_of_fit_and_other_labels_are_never_read(build, tmp_path):
    live, whole = (Learner(build(), budget=0.1, seed=0) for _ in range(2))
    known = np.full(400, np.nan)
    for row, (x, y) in enumerate(zip(X, Y, strict=True)):
        if live.wants_label(x):
            known[row] = y
            live.step(x, y)
    first = whole.fit((X[:150], known[:150]))
    whole.save(tmp_path / "file")
    whole = bayesfly.load(tmp_path / "file")
    second = whole.fit((X, known), start=whole.position)
    assert_same(whole.model, live.model)
    assert 30 <= first.samples + second.samples == np.isfinite(known).sum() <= 45
    assert whole.position == 400 and second.unlabelled == 250 - second.samples


def test_chosen_labels_beat_as_many_random_ones(mnist):
    def accuracy(stream, **options):
        model = models.FlyModel(784, 10, kenyon_cells=5000, seed=0)
        learner = fit_stream(model, stream, seed=0, **options).learner
        return np.mean(learner.predict(mnist.test[0]).labels == mnist.test[1]), learner.steps

    chosen, count = accuracy(mnist.train, budget=0.1)
    assert chosen > accuracy(tuple(part[:count] for part in mnist.train))[0] + 0.02


def test_batches_regression_and_a_whole_budget():
    result = fit_stream(mlp((5, 1)), (X, X[:, 0]), likelihood="gaussian", budget=0.2, batch_size=32)
    assert 65 <= result.samples <= 85 and result.steps <= 13
    everything, unlimited = mlp(), mlp()
    fit_stream(everything, (X[:50], Y[:50]), budget=1, seed=0)
    fit_stream(unlimited, (X[:50], Y[:50]), seed=0)
    assert_same(everything, unlimited)
    assert Learner(mlp()).wants_label(X[:3]).tolist() == [True] * 3


def test_bad_input_is_named_and_spends_nothing():
    learner = Learner(mlp(), budget=0.5, seed=0)
    with pytest.raises(ValueError, match="label 7") as caught:
        learner.fit((X, np.full(400, 7)))
    assert f"index {learner.position})" in str(caught.value)
    assert learner._state.budget.asked == 0
    assert_same(learner.model, weights(mlp()))
    x = X.copy()
    x[33, 2] = np.nan
    with pytest.raises(ValueError, match=r"index 33\) has NaN in feature 2"):
        learner.fit((x, Y))
    for share in (0, 5):
        with pytest.raises(ValueError, match="budget"):
            Learner(mlp(), budget=share)
