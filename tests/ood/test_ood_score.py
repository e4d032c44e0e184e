"""`Prediction.ood_score`: its scale, what it notices, and what must not change it."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bayesfly
from bayesfly import evaluation, models
from bayesfly.models.training_state import training_state
from evaluation.trials.networks.streams import Stream
from tests.helpers import HEADS, assert_same, blobs, fly, mlp, plain


def score(model, x):
    return bayesfly.predict(model, x, samples=8, seed=0).ood_score


def trained(model, stream, **options):
    bayesfly.fit_stream(model, stream, **{"seed": 0} | options)
    return model


def alarms(model, x):
    return np.mean(score(model, x) > 0.95)


def build(kind, width, classes):
    if kind == "mlp":
        return mlp((width, 20, classes))
    return models.FlyModel(width, classes, head=kind, kenyon_cells=400, seed=0)


@pytest.mark.parametrize("kind", ["mlp", *HEADS])
@pytest.mark.parametrize("width", [5, 100])
@pytest.mark.parametrize("in_turn", [False, True])
def test_a_threshold_is_a_rate_of_false_alarms(kind, width, in_turn):
    (x, y), (test, _) = blobs(3000, width, 4), blobs(1500, width, 4, seed=1)
    order = np.argsort(y, kind="stable") if in_turn else slice(None)
    model = trained(build(kind, width, 4), (x[order], y[order]))
    known = score(model, test)
    assert 0.02 < np.mean(known > 0.95) < 0.09 and 0.35 < np.mean(known > 0.5) < 0.65
    for strange in (test[:100] + 3, 4 * test[:100], -test[:100]):
        assert alarms(model, strange) > 0.7


def test_garments_and_unseen_digits_are_unfamiliar(mnist, fashion):
    (x, y), (test, labels) = mnist
    model = trained(models.BayesianMLP([784, 50, 5], seed=0), (x[y < 5], y[y < 5]))
    known = score(model, test[labels < 5])
    assert evaluation.ood_auroc(known, score(model, fashion)) > 0.97
    assert evaluation.ood_auroc(known, score(model, test[labels >= 5])) > 0.88
    assert 0.02 < np.mean(known > 0.95) < 0.09


def test_far_rows_keep_their_order_and_stay_below_one():
    model = trained(mlp(), blobs(500))
    found = score(model, np.logspace(1, 12, 30)[:, None] * np.ones(5))
    assert (np.diff(found) > 0).all() and found[0] > 0.99 and found[-1] < 1


def test_regression_notices_a_gap():
    rng = np.random.default_rng(0)
    x, test = rng.uniform(1, 2, (2, 1500, 1)) * rng.choice([-1, 1], (2, 1500, 1))
    model = trained(mlp((1, 20, 1)), (x, np.sin(2 * x)), likelihood="gaussian")
    assert 0.02 < alarms(model, test) < 0.09
    assert alarms(model, np.linspace(-0.7, 0.7, 20)[:, None]) == 1


@pytest.mark.parametrize("width", [5, 100])
def test_it_follows_the_window(width):
    x, y = blobs(4000, width)
    x[1000:] += 3
    short, endless = (trained(mlp((width, 3)), (x / 2, y), N=n) for n in (300, math.inf))
    old = blobs(200, width, seed=1)[0] / 2
    assert alarms(short, old) > 0.9 and alarms(short, old + 1.5) < 0.12
    assert alarms(endless, old) < 0.35


def test_one_wild_row_and_columns_of_any_scale_do_no_harm():
    units = np.array([1, 1, 1, 1e3, 1e-3], np.float32)
    (x, y), (test, _) = blobs(2000), blobs(600, seed=1)
    model = fly("dirichlet").adapt(x * units)
    x[500, 0] = -9999
    bayesfly.fit_stream(model, (x * units, y))
    assert 0.02 < alarms(model, test * units) < 0.09
    for column in (0, 4):
        assert alarms(model, (test + 8 * np.eye(5)[column]) * units) > 0.95


def test_a_few_distinct_rows_are_familiar_and_any_other_is_not():
    x = np.random.default_rng(0).integers(2, size=(400, 2)).astype(np.float32)
    model = trained(mlp((2, 8, 2)), (x, x.sum(1).astype(int) % 2))
    assert alarms(model, x) < 0.1 and alarms(model, [[0.5, 0.5], [2.0, 0.0]]) == 1


@given(cuts=st.lists(st.integers(1, 899), max_size=4, unique=True))
def test_cuts_and_predictions_change_nothing(cuts):
    x, y = blobs(900)
    whole, parts = (bayesfly.Learner(mlp(), seed=0, N=2000) for _ in range(2))
    whole.fit((x, y))
    for rows in np.split(np.arange(900), sorted(cuts)):
        parts.fit((x[rows], y[rows]))
        assert len(parts.predict(x[:3]).ood_score) == 3
    assert_same(whole.model, parts.model)


@pytest.mark.parametrize("rows", [3, 300])
def test_a_score_is_that_of_the_moment_of_its_prediction(rows):
    learner = bayesfly.Learner(mlp(), seed=0)
    learner.fit(blobs(300))
    x = blobs(rows, seed=1)[0]
    at_once, later = learner.predict(x).ood_score, learner.predict(x)
    x += 5
    learner.fit((x, np.zeros(rows, int)))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(later)).ood_score, at_once)
    np.testing.assert_array_equal(later.ood_score, at_once)


def test_a_step_scores_its_rows_before_it_learns_them():
    learner, (x, y) = bayesfly.Learner(fly("dirichlet")), blobs(301)
    learner.fit((x[:300], y[:300]))
    for row in (x[300], x[300] + 5):
        expected = learner.predict(row).ood_score
        np.testing.assert_array_equal(learner.step(row, y[300]).ood_score, expected)


def test_without_a_reference_it_names_fit_posterior():
    with pytest.raises(ValueError, match="fit_posterior"):
        score(models.bayesianize(plain()), blobs()[0])
    assert bayesfly.Learner(mlp()).step(np.ones(5), 0).ood_score == 0.5
    assert score(trained(mlp(), blobs()), np.zeros((0, 5))).shape == (0,)


def test_it_travels_with_a_state_dict_and_goes_with_one_that_has_none():
    model, fresh, x = trained(mlp(), blobs(300)), mlp(), blobs(20, seed=1)[0]
    blank = copy.deepcopy(fresh.state_dict())
    fresh.load_state_dict(model.state_dict())
    np.testing.assert_array_equal(score(fresh, x), score(model, x))
    fresh.load_state_dict(blank)
    with pytest.raises(ValueError, match="no reference"):
        score(fresh, x)
    with pytest.raises(ValueError, match="sketch is damaged"):
        fresh.load_state_dict(model.state_dict() | {"_sketch_stats": torch.zeros(2, 3)})


@pytest.mark.parametrize("width", [5, 100])
@pytest.mark.parametrize("by_class", [False, True])
def test_merged_shards_know_the_rows_of_both(width, by_class):
    (x, y), (test, _) = blobs(3000, width, 4), blobs(1500, width, 4, seed=1)
    mine = y < 2 if by_class else np.arange(3000) < 1000
    a, b = (trained(build("full", width, 4), (x[rows], y[rows])) for rows in (mine, ~mine))
    a.merge(b)
    assert 0.003 < alarms(a, test) < 0.09 and alarms(a, test + 3) > 0.9


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(40, 6), nn.Linear(6, 2)
        self.dropout = nn.Dropout(0.3)
        with torch.no_grad():
            self.words.weight[20:] += 2

    def forward(self, ids):
        return self.out(self.dropout(self.words(ids).mean(1)))


@pytest.mark.parametrize("converted", [False, True])
def test_tokens_are_known_by_their_features(converted, tmp_path):
    def network():
        torch.manual_seed(0)
        return models.bayesianize(Tokens()) if converted else Tokens()

    ids = np.random.default_rng(0).integers(20, size=(4000, 12))
    stream = ids[:3200], (ids[:3200, 0] > 9).astype(int)
    whole, parts = (bayesfly.Learner(network(), seed=0, batch_size=32) for _ in range(2))
    whole.fit(stream)
    assert 0.01 < alarms(whole.model, ids[3200:]) < 0.1
    assert alarms(whole.model, ids[:50, :7] + 20) > 0.9

    parts.fit((stream[0][:96], stream[1][:96]))
    assert len(parts.step(stream[0][96:128], stream[1][96:128]).ood_score) == 32
    parts.save(tmp_path / "run")
    parts = bayesfly.load(tmp_path / "run", network())
    parts.fit(stream, start=128)
    np.testing.assert_array_equal(score(parts.model, ids[:9]), score(whole.model, ids[:9]))
    assert list(whole.model.state_dict()) == list(network().state_dict())


@pytest.mark.parametrize(("include", "width"), [(None, 6), (["1", "4"], 6), (["4"], 12), ([], 6)])
def test_a_deep_frozen_trunk_s_features_are_sketched(include, width):
    trunk = nn.Sequential(nn.AvgPool2d(8), nn.Conv2d(1, 4, 2), nn.Tanh(), nn.Conv2d(4, 6, 2))
    top = nn.Conv2d(6, 12, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)
    model = nn.Sequential(trunk.requires_grad_(False).eval(), *top)
    model = model if include == [] else models.bayesianize(model, include=include)
    x, y = blobs(2400, 25)
    images = x.reshape(-1, 1, 5, 5).repeat(8, 2).repeat(8, 3)
    trained(model, (images[:2000], y[:2000]), batch_size=20)
    assert training_state(model).sketch.width == width
    assert 0.005 < alarms(model, images[2000:]) < 0.12 and alarms(model, images[:50] + 9) > 0.9


def test_a_frozen_encoder_s_features_are_sketched():
    model = nn.Sequential(nn.Linear(40, 5).requires_grad_(False), fly("dirichlet"))
    trained(model, blobs(1500, 40))
    test = blobs(600, 40, seed=1)[0]
    assert training_state(model).sketch.width == 5
    assert 0.02 < alarms(model, test) < 0.09 and alarms(model, 5 * test) > 0.9


@pytest.mark.parametrize("converted", [False, True])
def test_large_images_are_known_by_their_features_and_a_trunk_runs_once(converted, monkeypatch):
    trunk = nn.Sequential(nn.AvgPool2d(8), nn.Conv2d(1, 4, 2), nn.Flatten()).requires_grad_(False)
    model = nn.Sequential(trunk.eval(), nn.Linear(64, 12), nn.Tanh(), nn.Linear(12, 3))
    model = models.bayesianize(model) if converted else model
    (x, y), rows = blobs(2400, 25), []
    images = x.reshape(-1, 1, 5, 5).repeat(8, 2).repeat(8, 3)
    model[0][1].register_forward_hook(lambda module, args, output: rows.append(len(output)))
    trained(model, (images[:2000], y[:2000]), batch_size=20)
    expected = score(model, images[2000:])
    assert (
        training_state(model).sketch.width == 12 and sum(rows) <= 2400 + 4
    )  # and the made-up rows
    assert np.mean(expected > 0.95) < 0.1 and alarms(model, -images[:50]) > 0.8

    monkeypatch.setattr("bayesfly.inference.prepared.model._VALUES_AT_ONCE", 50_000)
    np.testing.assert_allclose(score(model, images[2000:]), expected, atol=0.01)


@pytest.mark.parametrize("tasks", [2, 5, 20])
def test_a_threshold_keeps_its_meaning_through_many_changes(mnist, fashion, tasks):
    stream = bayesfly.data.permuted(mnist, tasks=tasks, seed=3)
    model = trained(models.BayesianMLP([784, 50, 10], seed=0), stream, rule="mesu", evaluate=0)
    assert alarms(model, stream[-1].transform(fashion)) > 0.85
    assert 0.03 < alarms(model, stream[-1].test[0]) < 0.075
    assert 0.02 < alarms(model, stream[max(tasks - 3, 0)].test[0]) < 0.09


def test_narrow_rows_that_keep_moving_keep_their_rate():
    shifts = 4 * np.random.default_rng(0).standard_normal((6, 5))
    stream = [(blobs(1500, seed=i)[0] + s, blobs(1500, seed=i)[1]) for i, s in enumerate(shifts)]
    model, test = trained(fly("dirichlet"), stream), blobs(1500, seed=9)[0]
    assert 0.015 < alarms(model, test + shifts[-1]) < 0.09
    assert alarms(model, test + shifts[-1] + 2) > 0.85


@pytest.mark.parametrize("seed", range(4))
def test_columns_that_rarely_vary_leave_the_sketch_finite(seed):
    rng, model = np.random.default_rng(seed), mlp((15, 8, 1))
    x = np.c_[rng.exponential(100, 600), rng.poisson([2] * 3 + [0.01] * 11, (600, 14))]
    bayesfly.fit_stream(model, (x, x[:, 1]), likelihood="gaussian", seed=0)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert score(model, x).mean() < 0.6 and score(model, x + 50).min() > 0.9


def shifted_twice(seed, width, scale):
    problem = Stream(True, width, "new-inputs", scale).problem(seed, 4500)
    model = models.BayesianMLP([width, 50, 1], bias=True, seed=seed)
    return alarms(trained(model, problem[:2], likelihood="gaussian"), problem.test_x)


def test_a_shift_too_small_for_a_new_regime_becomes_familiar():
    assert shifted_twice(5, 6, "units") < 0.12


def test_wide_rows_without_classes_keep_their_rate_after_a_shift():
    assert 0.025 < np.mean([shifted_twice(seed, 80, "standard") for seed in range(10, 18)]) < 0.06
