"""Estimators come back from a file with the user's own classes, and with their latest `extra`."""

import numpy as np
import pytest

import bayesfly
from bayesfly import FlyClassifier, FlyRegressor
from examples.own_head import ClassGaussians
from tests.helpers import blobs

X, Y = blobs(600)


class OwnClassifier(FlyClassifier):
    pass


class OwnRegressor(FlyRegressor):
    pass


class Renamed(ClassGaussians):
    def __init__(self, kenyon_cells, n_classes, width=0.4):
        super().__init__(kenyon_cells, n_classes, width)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "estimator.safetensors"


@pytest.mark.parametrize("kind", [OwnClassifier, OwnRegressor])
def test_a_subclass_loads_as_itself(kind, path):
    kind(kenyon_cells=100).fit(X[:50], Y[:50]).save(path)
    assert type(bayesfly.load(path)) is kind


def test_an_own_head_is_saved_and_goes_on_learning(path):
    estimator = FlyClassifier(ClassGaussians, kenyon_cells=100).fit(X[:50], Y[:50])
    estimator.save(path)
    loaded = bayesfly.load(path)
    assert loaded.head is ClassGaussians
    first, second = (e.partial_fit(X[50:], Y[50:]).predict_proba(X) for e in (estimator, loaded))
    assert np.array_equal(first, second)


def test_a_head_that_load_could_not_build_is_refused_at_save(path):
    with pytest.raises(TypeError, match="could not build Renamed"):
        FlyClassifier(Renamed, kenyon_cells=100).fit(X[:50], Y[:50]).save(path)


def test_the_latest_extra_outlasts_the_warm_up(path):
    FlyClassifier(kenyon_cells=100).fit(X[:20], Y[:20]).save(path, extra=1)
    estimator = bayesfly.load(path)
    estimator.save(path, extra=2)
    estimator.partial_fit(X[20:], Y[20:]).save(path)
    assert bayesfly.load(path).extra_ == 2
