"""What every head has to do."""

import copy
import pickle

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import bayesfly
from bayesfly import Learner, fit_stream, models, predict
from bayesfly.models.heads import registry
from examples.own_head import ClassGaussians
from tests.helpers import assert_same, blobs, fly, weights

TABLE = {name: {"head": name} for name in registry.HEADS}
TABLE |= {"own": {"head": ClassGaussians}}
every_head = pytest.mark.parametrize("options", TABLE.values(), ids=TABLE)
X, Y = blobs(150)


def test_the_table_holds_every_head():
    assert {type(fly(**options).head) for options in TABLE.values()} >= set(registry.HEADS.values())


@every_head
def test_it_learns_and_its_prediction_holds_together(options):
    model = fly(**options)
    fit_stream(model, (X, Y), seed=0)
    before, (x, y) = weights(model), blobs(seed=5)
    found = predict(model, x)
    assert np.mean(found.labels == y) > 0.9
    np.testing.assert_allclose(found.total, stats.entropy(found.probs, axis=1), atol=1e-5)
    assert found.epistemic.min() >= 0 and found.aleatoric.min() >= 0
    np.testing.assert_allclose(predict(model, x[7]).probs[0], found.probs[7], atol=1e-4)
    assert_same(model, before)


@every_head
def test_cuts_copies_and_checkpoints_change_nothing(options, tmp_path):
    whole, cut = (Learner(fly(**options), N=200, seed=1) for _ in range(2))
    whole.fit((X, Y))
    cut.fit((X[:40], Y[:40]))
    cut = pickle.loads(pickle.dumps(copy.deepcopy(cut)))
    cut.predict(X[40])
    cut.step(X[40], Y[40])
    cut.save(tmp_path / "file")
    own = fly(**options) if options is TABLE["own"] else None
    cut = bayesfly.load(tmp_path / "file", own)
    cut.fit((X[41:], Y[41:]))
    assert_same(cut.model, whole.model)
    np.testing.assert_allclose(cut.predict(X).probs, whole.predict(X).probs, atol=1e-6)


@every_head
def test_it_grows_and_reports_its_configuration_from_its_live_state(options, tmp_path):
    model = fly(classes=2, **options)
    learner = Learner(model, seed=0)
    learner.fit((X[Y < 2], Y[Y < 2]))
    model.add_classes(1)
    learner.fit((X, Y))
    assert np.mean(learner.predict(X).labels == Y) > 0.9
    head = model.head
    twin = type(head)(head.in_features, head.out_features, **head.options())
    twin.load_state_dict(head.state_dict())
    model.head, expected = twin, learner.predict(X).probs
    np.testing.assert_allclose(learner.predict(X).probs, expected, atol=1e-6)


@every_head
def test_one_hot_labels_are_the_same_as_class_numbers(options):
    numbered, one_hot = fly(**options), fly(**options)
    fit_stream(numbered, (X, Y), seed=0)
    fit_stream(one_hot, (X, np.eye(3)[Y]), seed=0)
    assert_same(one_hot, numbered)


@every_head
def test_a_short_window_follows_a_change_of_labels(options):
    learner = Learner(fly(**options), N=30, seed=0)
    for y in (Y, (Y + 1) % 3, (Y + 1) % 3):
        learner.fit((X, y))
    assert np.mean(learner.predict(X).labels == (Y + 1) % 3) > 0.9


@every_head
def test_behind_frozen_layers_it_is_the_bare_model_on_their_features(options):
    encoder = nn.Sequential(nn.Linear(5, 5), nn.Dropout(0.5), nn.BatchNorm1d(5)).requires_grad_(
        False
    )
    rows = []
    encoder.register_forward_hook(lambda module, x, output: rows.append(len(output)))
    bare, behind = fly(**options), fly(**options)
    model = nn.Sequential(encoder, behind)
    assert fit_stream(model, (X, Y), seed=0).engine == "fused"
    found = predict(model, X)
    assert sum(rows) <= 2 * len(X) + 2 and len(rows) < 10 and encoder.training  # 2 find the shape
    features = encoder.eval()(torch.tensor(X)).numpy()
    fit_stream(bare, (features, Y), seed=0)
    expected = predict(bare, features)
    np.testing.assert_allclose(found.probs, expected.probs, atol=1e-3)
    np.testing.assert_allclose(found.novelty, expected.novelty, rtol=1e-2, atol=1e-4)
    assert_same(behind, bare, 1e-2)


def test_an_instance_or_a_class_goes_where_a_name_does():
    assert models.FlyModel(5, 3, head=ClassGaussians(70, 3, spread=2)).head.spread == 2
    for options, message in [
        ({"head": ClassGaussians(70, 4)}, "70 cells and 4 classes"),
        ({"head": ClassGaussians(70, 3), "prior": 2}, "built already"),
        ({"head": ClassGaussians, "balanced": True}, "ClassGaussians takes no balanced"),
        ({"balanced": True}, "balanced=True needs head='full' or head='dirichlet'"),
    ]:
        with pytest.raises(ValueError, match=message):
            models.FlyModel(5, 3, **options)


def test_every_statistic_is_merged_whatever_its_name():
    class Averaging(ClassGaussians):
        def __init__(self, kenyon_cells, n_classes):
            super().__init__(kenyon_cells, n_classes)
            self.add_statistic("average")

        def update(self, code, y, weights, batch):
            super().update(code, y, weights, batch)
            self.average += weights.sum()

    first, second = fly(Averaging), fly(Averaging)
    fit_stream(first, (X[:50], Y[:50]))
    fit_stream(second, (X[50:], Y[50:]))
    assert first.merge(second).head.average == 150


def test_adapt_takes_the_scale_from_an_encoders_features():
    encoder = nn.Linear(5, 5).requires_grad_(False)
    model = bayesfly.adapt(nn.Sequential(encoder, fly("full")), X)
    assert_same(model[1], fly("full").adapt(encoder(torch.tensor(X))), 1e-5)
    fit_stream(model, (X, Y))
    for other, message in ((model, "once learning has begun"), (encoder, "needs a FlyModel")):
        with pytest.raises(ValueError, match=message):
            bayesfly.adapt(other, X)
