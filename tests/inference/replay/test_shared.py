"""What every kind of replay has to do."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bayesfly
from bayesfly import models
from bayesfly.inference.replay.registry import REPLAYS
from tests.helpers import RULES, assert_same, blobs, fly, mlp, plain

pytestmark = pytest.mark.parametrize("replay", REPLAYS)


def in_turn(rows=600):
    """Overlapping directions, so that a new class overwrites the old ones."""
    x, y = blobs(rows)
    order = np.argsort(y, kind="stable")
    return (x[order] + 3) / 3, y[order]


def accuracy(model):
    x, y = blobs(90, seed=1)
    return np.mean(bayesfly.predict(model, (x + 3) / 3).labels == y)


def test_old_classes_are_kept(replay, engine):
    naive, rehearsing = plain(), plain()
    stream, options = in_turn(600), {"lr": 0.2, "seed": 0, "batch_size": 2}
    bayesfly.fit_stream(naive, stream, "sgd", **options)
    result = bayesfly.fit_stream(rehearsing, stream, "sgd", replay=replay, engine=engine, **options)
    assert accuracy(naive) < 0.7 and accuracy(rehearsing) > 0.9
    assert result.engine == engine


@pytest.mark.parametrize("rule", RULES)
def test_any_rule_takes_one_step_for_each_real_batch(replay, rule):
    model = mlp() if rule in ("mesu", "matrix-mesu", "foo-vb") else plain()
    learner = bayesfly.Learner(model, rule, replay=replay, engine="autograd", **RULES[rule])
    result = learner.fit(blobs(22), batch_size=4)
    learner.end_task(blobs(8))
    assert (result.steps, result.samples, learner.steps, learner.replay.seen) == (6, 22, 6, 22)


@given(cuts=st.lists(st.integers(1, 119), max_size=4, unique=True))
def test_cuts_and_predictions_change_nothing(replay, cuts):
    x, y = in_turn(120)
    whole, parts = (bayesfly.Learner(mlp(), replay=replay, seed=0, N=200) for _ in range(2))
    whole.fit((x, y))
    for rows in np.split(np.arange(120), sorted(cuts)):
        parts.step(x[rows[0]], y[rows[0]])
        parts.predict(x[:3])
        if len(rows) > 1:
            parts.fit((x[rows[1:]], y[rows[1:]]))
    assert_same(whole.model, parts.model)


@pytest.mark.parametrize("stop", [1, 77])
def test_a_checkpoint_or_a_pickle_resumes_exactly(replay, stop, tmp_path):
    x, y = in_turn(150)
    learner = bayesfly.Learner(fly(), replay=replay, seed=0)
    learner.fit((x[:stop], y[:stop]))
    learner.save(tmp_path / "run")
    copies = bayesfly.load(tmp_path / "run"), pickle.loads(pickle.dumps(learner))
    for each in (learner, *copies):
        each.fit((x, y), start=stop)
    for each in copies:
        assert_same(learner.model, each.model)
        np.testing.assert_equal(learner.replay.memory, each.replay.memory)


@pytest.mark.parametrize("build", [mlp, fly])
def test_scores_cover_the_real_rows_alone(replay, build):
    x, y = in_turn(60)
    result = bayesfly.fit_stream(build(), (x, y), replay=replay, seed=0, batch_size=3)
    stepped = bayesfly.Learner(build(), replay=replay, seed=0)
    labels = [stepped.step(x[at : at + 3], y[at : at + 3]).labels for at in range(0, 60, 3)]
    assert result.accuracy == pytest.approx(np.mean(np.concatenate(labels) == y))


def test_behind_a_frozen_encoder_it_keeps_features(replay):
    encoder, seen = nn.Linear(40, 5).requires_grad_(False), []
    model = nn.Sequential(encoder, fly())
    learner = bayesfly.Learner(model, replay=replay, seed=0)
    x, y = blobs(64, features=40)
    learner.fit((x, y))
    encoder.register_forward_hook(lambda module, args, output: seen.append(len(output)))
    assert learner.fit((x, y)).engine == "fused"
    assert sum(seen) <= 64 + 2  # two made-up rows find the shapes
    assert learner.replay.draw(2, np.random.default_rng(0))[0].shape == (2, 5)


def test_a_model_may_gain_classes(replay):
    x, y = in_turn(300)
    learner = bayesfly.Learner(fly(classes=2), replay=replay, seed=0)
    learner.fit((x[y < 2], y[y < 2]))
    learner.model.add_classes(1)
    learner.fit((x[y == 2], y[y == 2]))
    assert accuracy(learner.model) > 0.9


def test_a_skipped_row_is_not_remembered(replay):
    x, y = in_turn(90)
    spoiled = np.insert(x, 40, np.nan, axis=0), np.insert(y, 40, 0)
    a, b = (
        bayesfly.fit_stream(mlp(), stream, replay=replay, seed=0, on_bad="skip").learner
        for stream in ((x, y), spoiled)
    )
    assert_same(a.model, b.model)


def test_images_keep_their_shape_and_the_callers_arrays_are_not_kept(replay):
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Linear(8, 3)).double()
    x, y = blobs(12, features=9)
    images = x.reshape(12, 1, 3, 3).astype(np.float64)
    memory = bayesfly.fit_stream(model, (images, y), replay=replay).learner.replay
    before = copy.deepcopy(memory.memory)
    images[:], y[:] = 0, 0
    np.testing.assert_equal(memory.memory, before)
    assert memory.draw(4, np.random.default_rng(0))[0].shape == (4, 1, 3, 3)


def test_a_second_call_goes_on_with_the_memory(replay):
    model = mlp()
    for _ in range(2):
        result = bayesfly.fit_stream(model, blobs(), replay=replay)
    assert result.learner.replay.seen == 120


def test_what_cannot_rehearse_is_refused_by_name(replay):
    with pytest.raises(ValueError, match="needs no replay"):
        bayesfly.Learner(fly("full"), replay=replay)
    with pytest.raises(ValueError, match="MultiHead"):
        bayesfly.Learner(models.MultiHead(nn.Identity(), [nn.Linear(5, 3)]), replay=replay)
    pooling = nn.Sequential(nn.AdaptiveAvgPool1d(2), nn.Flatten(), nn.Linear(2, 3))
    learner = bayesfly.Learner(pooling, replay=replay)
    learner.step(torch.ones(2, 1, 4), [0, 1])
    with pytest.raises(ValueError, match="shape"):
        learner.step(torch.ones(2, 1, 6), [0, 1])
    assert learner.steps == 1
