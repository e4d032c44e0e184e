import datetime
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import bayesfly
from bayesfly import FlyClassifier
from tests.helpers import HEADS, assert_same, blobs

X, Y = blobs(90)
FRAME = pd.DataFrame(X * [1e-6, 1e6, 0, 1, 1] + [0, 0, 7, 1.7e9, 0], columns=list("abcde"))
SETTINGS = [{"head": head} | ({"delay": 0} if head == "adaptive" else {}) for head in HEADS]

# They demand that shuffled, weighted rows give exactly the model of repeated rows.
ORDER_FREE_CHECKS = [f"check_sample_weight_equivalence_on_{x}_data" for x in ("dense", "sparse")]
WEIGHT_CHECKS = ["check_sample_weights_not_overwritten", "check_sample_weights_list"]


def small(**options):
    return FlyClassifier(**{"kenyon_cells": 200, "warm_up": 48, "random_state": 0} | options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [
        FlyClassifier(kenyon_cells=300),
        FlyClassifier("mean-field", kenyon_cells=300),
        FlyClassifier("adaptive"),
        bayesfly.FlyRegressor(),
        bayesfly.FlyRegressor("full", kenyon_cells=300),
    ],
    ids=repr,
)
def test_scikit_learns_own_checks_pass(estimator):
    expected = dict.fromkeys(ORDER_FREE_CHECKS, "the scale and the stack heed the rows' order")
    if estimator.head == "mean-field":
        expected |= dict.fromkeys(WEIGHT_CHECKS, "this head takes only the weights 0 and 1")
    results = check_estimator(estimator, on_fail=None, expected_failed_checks=expected)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] != "passed"}
    assert failed.keys() == expected.keys(), failed
    assert any(r["check_name"] == "check_sample_weights_shape" for r in results)


@pytest.mark.parametrize("load", [datasets.load_wine, datasets.load_digits])
def test_raw_tables_fed_one_class_at_a_time(load):
    x, x_test, y, y_test = train_test_split(
        *load(return_X_y=True, as_frame=True), test_size=0.3, random_state=0
    )
    classifier = FlyClassifier(random_state=0)
    for label in np.unique(y):
        classifier.partial_fit(x[y == label], y[y == label])
    assert classifier.score(x_test, y_test) >= 0.93


def test_pipelines_searches_and_river():
    from river import compat

    search = GridSearchCV(
        make_pipeline(StandardScaler(), small()), {"flyclassifier__head": HEADS}, cv=2
    )
    assert pickle.loads(pickle.dumps(search.fit(X, Y))).score(X, Y) > 0.95
    adapted, hits = compat.convert_sklearn_to_river(small(), classes=[0, 1, 2]), 0
    for row, label in zip(FRAME.to_dict("records"), Y, strict=True):
        hits += adapted.predict_one(row) == label
        adapted.learn_one(row, label)
    assert hits > 80 and sum(adapted.predict_proba_one(row).values()) == pytest.approx(1)


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_cuts_and_checkpoints_change_nothing(options, tmp_path):
    labels = np.array(["x", "y", "z"])[Y]
    whole, cut = small(**options).fit(FRAME, labels), small(**options)
    for start, stop in zip([0, 1, 2, 5, 37, 60], [1, 2, 5, 37, 60, 90], strict=True):
        cut.partial_fit(FRAME[start:stop], labels[start:stop])
        assert set(cut.predict(FRAME)) <= set(labels[:stop])  # it knows only what it has seen
        cut.save(tmp_path / "file", extra=stop)
        cut = bayesfly.load(tmp_path / "file")
    assert_same(cut.learner_.model, whole.learner_.model)
    np.testing.assert_array_equal(cut.predict_proba(FRAME), whole.predict_proba(FRAME))
    np.testing.assert_equal(cut.online_accuracy_, whole.online_accuracy_)
    assert whole.score(FRAME, labels) > 0.95 and cut.feature_names_in_.tolist() == list("abcde")
    assert cut.extra_ == 90 and cut._stream.pipeline.warm_up is None


@pytest.mark.parametrize("head", [head for head in HEADS if head != "adaptive"])  # it has none
@pytest.mark.parametrize("change", [{"kenyon_cells": 100}, {"coding_level": 0.3}], ids=str)
def test_a_parameter_changed_in_the_warm_up_is_built_at_the_next_rescale(head, change):
    changed = small(head=head).partial_fit(X[:10], Y[:10]).set_params(**change)
    changed.partial_fit(X[10:], Y[10:])
    assert_same(changed.learner_.model, small(head=head, **change).fit(X, Y).learner_.model)


def test_online_accuracy_is_that_of_predicting_before_learning():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((400, 3)), rng.integers(4, size=400)
    assert small(head="mean-field").fit(x, y).online_accuracy_ < 0.33
    assert small(head="dirichlet").fit(x[:30], np.arange(30)).online_accuracy_ == 0


@pytest.mark.parametrize(
    "names",
    [
        ["b", "a", "<c>"],
        [100, -1, 7],
        [2.0, 0.0, 1.0],
        ["x", 1, b"y"],
        [datetime.date(2020, 1, day) for day in (3, 1, 2)],
    ],
    ids=str,
)
def test_labels_of_any_type_come_back(names, tmp_path):
    labels, classifier = [names[y] for y in Y], small()
    for index in range(3):
        classifier.partial_fit(X[index == Y], [names[index]] * 30)
    classifier.save(tmp_path / "file")
    loaded = bayesfly.load(tmp_path / "file")
    assert loaded.predict(X).tolist() == labels
    assert loaded.classes_[loaded.predict_proba(X).argmax(1)].tolist() == labels


def test_columns_are_matched_by_name_and_faults_are_named():
    classifier = small().fit(FRAME, Y)
    before = classifier.predict_proba(FRAME)
    np.testing.assert_array_equal(classifier.predict_proba(FRAME[list("edcba")]), before)
    for frame, labels, message in [
        (FRAME.rename(columns={"b": "B"}), Y, r"\['a', 'B', .*\['a', 'b', "),
        (
            FRAME.assign(d=FRAME.d.where(FRAME.index != 40, np.inf)),
            Y + 5,
            r"index 40\) has an infinity.* in feature 3 \('d'\)",
        ),
        (FRAME.assign(e=pd.Timestamp("2020")), Y, r"not a number.*\('e'\)"),
        (FRAME, [*Y[:-1], None], "index 89.* no label"),
        (FRAME, Y[:-1], "differ in length"),
    ]:
        with pytest.raises(ValueError, match=message):
            classifier.partial_fit(frame, labels)
    with pytest.raises(ValueError, match="continuous"):
        classifier.fit(FRAME, Y / 2)
    np.testing.assert_array_equal(classifier.predict_proba(FRAME), before)


def test_uncertainty_and_scores():
    with pytest.raises(NotFittedError):
        small().uncertainty(X)
    classifier = small().fit(X, Y)
    assert classifier.score_samples(-3 * X).mean() < classifier.score_samples(X).mean()
    np.testing.assert_array_equal(classifier.score_samples(X), -classifier.ood_score(X))
    assert (
        classifier.uncertainty(-3 * X).epistemic.mean() > classifier.uncertainty(X).epistemic.mean()
    )
    weights = small(head="adaptive", N=10_000).fit(X, Y).compartment_weights_
    assert list(weights) == pytest.approx([10_000, 3000, 100]) and sum(
        weights.values()
    ) == pytest.approx(1)
