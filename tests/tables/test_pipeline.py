"""The estimator and the learner behind it are one model, which nothing leaves half changed."""

import pickle

import numba
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import AdaBoostClassifier

from bayesfly.common.batch import Batch, Categories
from bayesfly.kernels.adaptive import convex, state
from bayesfly.models.heads import adaptive
from tests.tables.streams import HEADS, classifier, four_blobs, regressor, shop

FRAME, AMOUNT = shop()
X, Y = four_blobs()


@pytest.mark.parametrize("head", HEADS)
def test_the_learner_gives_the_estimators_answers(head):
    model = classifier(head).fit(FRAME, FRAME.city != "Oslo")
    expected = model.predict_proba(FRAME)
    order = np.argsort(FRAME.city.ne("Oslo").unique())
    for rows in (FRAME, model.encode(FRAME)):
        np.testing.assert_array_equal(model.learner_.predict(rows).probs[:, order], expected)


@pytest.mark.parametrize("head", HEADS[:2])
def test_a_batch_that_does_not_fit_the_model_is_refused(head):
    model = classifier(head).fit(FRAME, AMOUNT > 120)
    batch, before = model.encode(FRAME[:1])._replace(y=np.array([0])), model.predict_proba(FRAME)
    far = Categories(batch.categories.units + 10**6, *batch.categories[1:])
    for bad in (
        batch._replace(categories=far),
        batch._replace(y=np.array([7])),
        batch._replace(weight=np.array([-1.0])),
        Batch(batch.x[:, :2], batch.y),
    ):
        with pytest.raises(ValueError, match="categories|out of range|weights|features"):
            model.learner_.learn(bad)
    np.testing.assert_array_equal(model.predict_proba(FRAME), before)
    model.learner_.learn(batch)
    assert model.learner_.steps == len(FRAME) + 1


def test_a_size_that_is_refused_changes_nothing(monkeypatch):
    monkeypatch.setattr(adaptive, "MOST_WEIGHTS", 4 * (1000 + 1 + 1024))
    ids = pd.DataFrame({"id": [f"id {n}" for n in range(1500)]})
    model = classifier().partial_fit(ids[:900], Y[:900])
    before = pickle.dumps(model)
    for rows, y in [(ids[900:], Y[900:]), (ids[:9], np.arange(9))]:
        with pytest.raises(ValueError, match="too large"):
            model.partial_fit(rows, y)
    np.testing.assert_array_equal(model.predict_proba(ids), pickle.loads(before).predict_proba(ids))
    for row in ids[900:1023].to_dict("records"):
        model.learn_one(row, 0)
    with pytest.raises(ValueError, match="too large"):
        model.learn_one({"id": "one more"}, 0)
    assert model.n_samples_seen_ == 1023 and np.isfinite(model.predict_proba(ids)).all()


def test_the_kernels_follow_storage_that_has_moved():
    moved, still = classifier(), classifier()
    for at, row in enumerate(X[:60].tolist()):
        for model in (moved, still):
            model.learn_one(dict(enumerate(row)), Y[at])
        if at == 30:
            for tensor in moved.learner_.model.head.buffers():
                tensor.share_memory_()
    assert (moved.learner_.model.head.means == still.learner_.model.head.means).all()


@pytest.mark.parametrize("head", HEADS[:2])
@pytest.mark.parametrize("wrap", [CalibratedClassifierCV, AdaBoostClassifier])
def test_weights_arrive_through_meta_estimators(head, wrap, monkeypatch):
    given, kind = [], type(classifier())
    learn = kind._learn

    def spy(self, rows, targets, sample_weight, whole):
        given.append(sample_weight)
        learn(self, rows, targets, sample_weight, whole)

    monkeypatch.setattr(kind, "_learn", spy)
    options = (
        {"cv": 2} if wrap is CalibratedClassifierCV else {"n_estimators": 2, "random_state": 0}
    )
    model = wrap(classifier(head), **options).fit(X[:200], Y[:200], sample_weight=1 + Y[:200])
    assert given[0].max() == pytest.approx(4 * given[0].min())
    assert model.score(X, Y) > 0.8


@pytest.mark.parametrize("labels", [[2**63 + 1, 2**63 + 3], [-1, 2**63 + 1], [1, 2**70]])
def test_huge_labels_come_back_as_given(labels):
    y = [labels[n % 2] for n in Y[:200]]
    assert set(classifier().fit(X[:200], y).predict(X).tolist()) == set(labels)


def test_shards_merge_only_if_their_inputs_and_labels_mean_the_same():
    def shard(rows, classes, unit=1):
        model = classifier("full", warm_up=512).partial_fit(unit * X[rows], Y[rows], classes)
        return model, model.learner_.model

    mine, model = shard(slice(700), [0, 1, 2, 3])
    with pytest.raises(ValueError, match="numbered their labels differently"):
        model.merge(shard(slice(700, 1400), [3, 2, 1, 0])[1])
    with pytest.raises(ValueError, match="scaled their columns"):
        model.merge(shard(slice(700, 1400), [0, 1, 2, 3], unit=10)[1])
    model.merge(shard(slice(700, 1400), [0, 1, 2, 3])[1])
    assert mine.learner_.steps == 1400 and mine.score(X[1400:], Y[1400:]) > 0.92


def test_a_dask_frame_is_refused_by_name():
    frames = pytest.importorskip("dask.dataframe")
    with pytest.raises(ValueError, match="Dask frame"):
        classifier().fit(frames.from_pandas(pd.DataFrame(X), npartitions=2), Y)


@pytest.mark.parametrize("head", HEADS[:2])
def test_no_raw_value_is_stored_but_the_latest_targets(head, tmp_path):
    rng = np.random.default_rng(0)
    customers, y = rng.integers(10**8, 10**9, (700, 1)).astype(float), rng.normal(50, 9, 700)
    model = regressor(head).fit(customers, y)
    model.save(tmp_path / "file")
    stored = np.concatenate(
        [t.ravel() for t in safetensors.numpy.load_file(tmp_path / "file").values()]
    )
    secrets, pickled = np.r_[customers[:, 0], y[:-2]], pickle.dumps(model)
    assert not np.isin(secrets, stored).any()
    assert not any(secret.tobytes() in pickled for secret in secrets[::7])


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.floats(-1e9, 1e9), st.integers(-200, 200), st.floats(0, 0.9), st.integers(0, 99))
def test_any_level_unit_and_share_of_sentinels_ends_on_a_standard_scale(level, power, share, seed):
    rng, unit = np.random.default_rng(seed), 10.0 ** min(power, 80)
    x = unit * np.where(rng.random(2000) < share, level - 9999, level + rng.normal(size=2000))
    model = classifier().partial_fit(x[:, None], np.zeros(2000))
    found = model.encode(unit * (level + np.array([[-1.0], [0.0], [1.0]]))).x[:, 0]
    np.testing.assert_allclose(found, 2 * np.arcsinh([-0.5, 0, 0.5]), atol=0.3)


def test_the_late_stack_is_the_best_convex_combination():
    from scipy.optimize import nnls

    rng, size, solve = np.random.default_rng(0), state.SCORES + 1, convex.solve
    errors = rng.normal(size=(200, 1)) + rng.uniform(0.3, 3, size) * rng.normal(size=(200, size))
    stack, params = np.zeros(1, state.STACK), np.zeros(1, state.STACK_PARAMS)
    products = stack["errors"][0] = errors.T @ errors
    numba.njit(lambda s, t, v: solve(s[0], t[0], v))(stack, params, np.zeros(size))
    own, past = np.diag(products), (np.arange(size) >= state.LAST) & (np.arange(size) < size - 1)
    past[state.NETWORK - 1] = True  # the quickest filter
    root = np.linalg.cholesky(
        products + np.diag(0.3 * (own - 0.99 * own.min()) + 0.5 * own.min() * past)
    )
    shares = nnls(root.T, np.linalg.solve(root, np.ones(size)))[0]
    np.testing.assert_allclose(params["weights"][0], shares[:-1] / shares.sum(), atol=1e-3)
