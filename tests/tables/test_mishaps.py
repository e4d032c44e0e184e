"""What streams do to their columns and targets, at default settings."""

import numpy as np
import pytest
from sklearn.metrics import log_loss

from bayesfly import FlyClassifier, FlyRegressor
from tests.tables.streams import HEADS

RNG = np.random.default_rng(0)
X, NOISE = RNG.standard_normal((5000, 4)), RNG.standard_normal(5000)
LABELS, TARGETS = X[:, 0] > 0, 10 + 3 * X[:, 0] + 0.3 * NOISE
ROW = np.arange(5000)
TRAIN, TEST = slice(4000), slice(4000, None)
both_heads = pytest.mark.parametrize("head", HEADS[:2])


def new(kind, head):
    return kind(head, random_state=0, kenyon_cells=600 if head == "full" else None)


def score(kind, head, x, y):
    return new(kind, head).fit(x[TRAIN], y[TRAIN]).score(x[TEST], y[TEST])


def with_x0(values):
    return np.c_[values, X[:, 1:]]


COLUMNS = {
    "early sentinels": np.where((ROW >= 100) & (ROW < 110), -9999, X[:, 0]),
    "late sentinels": np.where((ROW >= 2000) & (ROW < 2020), -9999, X[:, 0]),
    "shifted": X[:, 0] + 1000 * (ROW >= 1000),
    "shrunk": X[:, 0] * np.where(ROW >= 1000, 0.001, 1),
    "subnormal": X[:, 0] * 1e-310,
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_recovers(head, name):
    loss = score(FlyClassifier, head, X, LABELS) - score(
        FlyClassifier, head, with_x0(COLUMNS[name]), LABELS
    )
    assert loss < 0.03


@pytest.mark.parametrize("name", ["shifted", "shrunk"])
def test_the_full_head_keeps_the_old_range(name):
    model = new(FlyClassifier, "full").fit(with_x0(COLUMNS[name])[TRAIN], LABELS[TRAIN])
    assert model.score(X[TEST], LABELS[TEST]) > 0.95


@both_heads
@pytest.mark.parametrize(("kind", "y"), [(FlyClassifier, LABELS), (FlyRegressor, TARGETS)])
@pytest.mark.parametrize("by_target", [False, True])
def test_fit_does_not_mind_sorted_rows(head, kind, y, by_target):
    order = np.r_[np.argsort((y if by_target else X[:, 0])[TRAIN], kind="stable"), ROW[TEST]]
    assert score(kind, head, X[order], y[order]) > 0.96


def test_fit_keeps_the_order_of_events():
    flipped = LABELS ^ (ROW >= 2000)
    for x in (X, np.c_[ROW, X]):
        assert score(FlyClassifier, "adaptive", x, flipped) > 0.9


@both_heads
def test_mostly_zero_targets_keep_their_mean(head):
    rng = np.random.default_rng(1)
    y = rng.gamma(2, 500, 4000) * (rng.random(4000) < 0.1)
    for model in new(FlyRegressor, head).fit(X[TRAIN], y), by_row(head, X[TRAIN], y):
        assert model.predict(X[TEST]).mean() == pytest.approx(y.mean(), rel=0.35)


@pytest.mark.parametrize("seed", range(6))
def test_one_more_row_after_fit_does_not_bring_the_last_target_back(seed):
    rng = np.random.default_rng(seed)
    y = rng.gamma(2, 500, 4000) * (rng.random(4000) < 0.1)
    model = new(FlyRegressor, "adaptive").fit(X[TRAIN], y).partial_fit(X[:1], [0.0])
    assert model.predict(X[TEST]).mean() == pytest.approx(y.mean(), rel=0.3)


def by_row(head, x, y):
    """As if each label had come before the next row."""
    model = new(FlyRegressor, head).set_params(delay=0 if head == "adaptive" else None)
    return model.partial_fit(x, y)


@both_heads
def test_a_large_target_that_recurs_is_no_stray(head):
    flag = np.random.default_rng(1).random(5000) < 0.01
    x, y = np.c_[X, flag], np.where(flag, 1000.0, 1.0)
    for model in new(FlyRegressor, head).fit(x[TRAIN], y[TRAIN]), by_row(head, x[TRAIN], y[TRAIN]):
        assert model.predict(x[TEST][flag[TEST]]).mean() == pytest.approx(1000, rel=0.2)


@both_heads
def test_the_first_targets_may_all_be_zero(head):
    assert score(FlyRegressor, head, X, np.where(ROW < 512, 0, TARGETS - 10)) > 0.7


@both_heads
@pytest.mark.parametrize("row", [0, 3, 300, 2000, 3999])
def test_one_stray_target_is_shrugged_off(head, row):
    assert score(FlyRegressor, head, X, np.where(row == ROW, 1e6, TARGETS)) > 0.96


@both_heads
def test_no_answer_is_negative_while_no_target_was(head):
    model = new(FlyRegressor, head).fit(X[:1000], np.exp(2 * X[:1000, 0]))
    rows = [dict(enumerate(row)) for row in X[-50:].tolist()]
    assert min(model.predict(X).min(), *map(model.predict_one, rows)) == 0
    assert model.predict_interval(X)[0].min() == 0
    model.learn_one(rows[0], -1.0)
    assert model.predict(X).min() < 0


def test_a_jump_of_the_targets_is_followed():
    y, covered = TARGETS + 1000 * (ROW >= 1000), []
    model = by_row("adaptive", X[:1300], y[:1300])
    for at in range(1300, 1500):
        low, high = model.predict_interval(X[at : at + 1])
        covered.append(low[0] <= y[at] <= high[0] < low[0] + 3)
        model.partial_fit(X[at : at + 1], y[at : at + 1])
    assert np.mean(covered) > 0.83


@both_heads
def test_two_rows_give_a_wide_interval(head):
    low, high = new(FlyRegressor, head).fit(X[:2], [3.0, 3.1]).predict_interval(X[2:3], 0.99)
    assert low[0] < 1 and high[0] > 6  # Student's t gives 3.05 +- 5.5


def in_batches(model, y):
    """The errors, widths and hits of the last three batches of 1,000."""
    found = []
    for start in range(0, 5000, 1000):
        x, part = X[start : start + 1000], y[start : start + 1000]
        if start >= 2000:
            low, high = model.predict_interval(x)
            found.append([abs(model.predict(x) - part), high - low, (low <= part) & (part <= high)])
        model.partial_fit(x, part)
    return np.mean(found, axis=(0, 2))


def test_batches_of_labels_are_calibrated_with_or_without_delay():
    y = TARGETS + 2 * np.sin(ROW / 15)  # which the latest targets give away, but only row by row
    plain = in_batches(FlyRegressor(random_state=0), y)
    assert 0.85 < plain[2] < 0.95
    assert (in_batches(FlyRegressor(delay=1000, random_state=0), y)[:2] <= 1.01 * plain[:2]).all()
    assert in_batches(FlyRegressor(delay=900, random_state=0), y)[1] < 1.3 * plain[1]
    assert in_batches(FlyRegressor(delay=0, random_state=0), y)[2] < 0.6


@pytest.mark.parametrize("head", HEADS)
def test_copies_of_rows_do_not_make_it_surer(head):
    y = X[:, 0] + NOISE > 0
    once, often = (
        new(FlyClassifier, head).fit(np.tile(X[:500], (n, 1)), np.tile(y[:500], n)) for n in (1, 50)
    )
    losses = [log_loss(y[TEST], model.predict_proba(X[TEST])) for model in (once, often)]
    assert losses[1] <= losses[0] + 1e-9


def test_equal_events_are_not_taken_for_copies():
    x = np.random.default_rng(0).integers(6, size=(4000, 3))
    assert new(FlyClassifier, "adaptive").fit(x, x[:, 0] > 2).n_samples_seen_ == 4000


@pytest.mark.parametrize("delay", [None, 0])
def test_a_long_easy_stretch_leaves_the_covariances_positive_definite(delay):
    rng = np.random.default_rng(0)
    shops = np.r_[rng.integers(3, size=60_000), rng.integers(3, 50, size=3000)][:, None]
    model = FlyClassifier("adaptive", categorical=[0], delay=delay, random_state=0)
    for part in (shops[:60_000], shops[60_000:]):
        model.partial_fit(part, part[:, 0] % 2)
        state = model.learner_.model.head.arrays()[0]
        for covariance in (*state.covariances[0], state.stacks["covariance"][0]):
            assert np.linalg.eigvalsh(covariance.astype(float)).min() > 0
    assert model.score(shops[-500:], shops[-500:, 0] % 2) > 0.95
