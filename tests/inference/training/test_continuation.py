"""Calls continue, and with no rule named, classes that stop appearing are kept."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayesfly
from bayesfly import data, fit_stream, models
from tests.helpers import assert_same, blobs, differs, fly, mlp, plain


def in_turn(rows=600, features=5, classes=3):
    x, y = blobs(rows, features, classes)
    order = np.argsort(y, kind="stable")
    return x[order], y[order]


def accuracy(model, x, y):
    return np.mean(bayesfly.predict(model, x, seed=0).labels == y)


OPTIONS = [
    {},
    {"rule": "mesu", "N": 500, "samples": 3},
    {"rule": "adam", "lr": 0.02, "batch_size": 10},
    {"rule": "si", "lr": 0.1, "replay": "reservoir"},
    {"N": 2000, "budget": 0.5},
]


@pytest.mark.filterwarnings("ignore:.*task boundaries")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("between", ["nothing", "checkpoint", "pickle"])
def test_two_calls_equal_one(options, between, tmp_path):
    (x, y), whole, parts = in_turn(), mlp(), mlp()
    fit_stream(whole, (x, y), seed=4, **options)
    first = fit_stream(parts, (x[:330], y[:330]), seed=4, **options)
    if between == "checkpoint":
        first.learner.save(tmp_path / "run")
        parts = bayesfly.load(tmp_path / "run").model
    elif between == "pickle":
        parts = pickle.loads(pickle.dumps(parts))
    fit_stream(parts, (x[330:], y[330:]))
    assert_same(whole, parts)


@given(cuts=st.lists(st.integers(1, 599), max_size=3, unique=True), live=st.integers(0, 3))
def test_rehearsal_does_not_depend_on_cuts_or_live_steps(cuts, live):
    (x, y), whole, parts = in_turn(), mlp(), mlp()
    fit_stream(whole, (x, y), seed=0)
    for index, rows in enumerate(np.split(np.arange(600), sorted(cuts))):
        stream = zip(x[rows], y[rows], strict=True) if index == live else (x[rows], y[rows])
        fit_stream(parts, stream, seed=0)
    assert_same(whole, parts)


def test_a_given_argument_replaces_the_kept_one_alone():
    model = mlp()
    fit_stream(model, blobs(), "mesu", N=500, lr_mu=0.5, replay="reservoir", seed=3)
    learner = fit_stream(model, blobs(), "mesu", N=700).learner
    assert (learner.rule.N, learner.rule.lr_mu, learner.seed) == (700, 0.5, 3)
    assert learner.replay.seen == 120
    learner = fit_stream(model, blobs(), "sgd", replay=False).learner
    assert (learner.rule.name, learner.replay, learner.seed) == ("sgd", None, 3)
    assert bayesfly.Learner(models.to_deterministic(model), seed=1).replay.name == "auto"


def test_what_the_model_keeps_does_not_keep_it_alive():
    model = mlp()
    fit_stream(model, in_turn())
    gc.disable()
    try:
        reference = weakref.ref(model)
        del model
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("build", [mlp, plain, fly], ids=["mlp", "plain", "fly"])
def test_absent_classes_are_kept_unless_a_rule_is_named(build):
    x, y = in_turn(2400)
    model, options = build(), {"seed": 0} | ({"lr": 0.05} if build is plain else {"N": 3000})
    named = copy.deepcopy(model)
    fit_stream(model, (x, y), **options)
    result = fit_stream(named, (x, y), "sgd" if build is plain else "mesu", **options)
    assert accuracy(model, x, y) > 0.97 and differs(model, named) and result.learner.replay is None


def test_digits_in_turn_are_kept(mnist):
    model, named = (models.BayesianMLP([784, 100, 10], seed=0) for _ in range(2))
    fit_stream(model, data.class_incremental(mnist), evaluate=0, seed=0)
    fit_stream(named, data.class_incremental(mnist), "mesu", evaluate=0, seed=0)
    assert accuracy(model, *mnist.test) > 0.83 and accuracy(named, *mnist.test) < 0.5


@pytest.mark.parametrize("shares", [[1, 1, 1], [200, 20, 1]])
def test_a_shuffled_stream_is_learned_by_the_rule_alone(shares):
    y = np.random.default_rng(0).choice(3, 5000, p=np.divide(shares, sum(shares)))
    x, model, named = blobs(5000)[0], mlp(), mlp()
    fit_stream(model, (x, y), seed=0)
    fit_stream(named, (x, y), "mesu", seed=0)
    assert_same(model, named)
