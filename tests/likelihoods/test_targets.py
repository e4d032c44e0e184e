"""Targets other than one class a sample, through training, prediction and the metrics."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import bayesfly
from bayesfly import Learner, data, evaluation, fit_stream, inference, models, predict
from tests.helpers import assert_same, blobs, fly, mlp

X, Y = blobs(200)
RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((60, 2, 4, 5)).astype(np.float32)
MASKS = np.where(RNG.random((60, 4, 5)) < 0.2, -100, (IMAGES > 0).sum(1))
TOKENS = RNG.integers(9, size=(60, 6))
TAGS = np.where(RNG.random((60, 6)) < 0.2, -100, TOKENS % 3)


def segmenter():
    return nn.Sequential(nn.Conv2d(2, 16, 1), nn.ReLU(), nn.Conv2d(16, 3, 1))


def tagger():
    return nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 3))


POSITIONS = [(segmenter, IMAGES, MASKS), (tagger, TOKENS, TAGS)]


@pytest.mark.parametrize(("build", "x", "y"), POSITIONS)
def test_a_step_at_each_position_is_torchs_cross_entropy(build, x, y):
    model, twin = build(), build()
    twin.load_state_dict(model.state_dict())
    Learner(model, "sgd", lr=1.0).step(x[:4], y[:4])
    logits = twin(torch.tensor(x[:4]))
    logits = logits if build is segmenter else logits.transpose(1, 2)
    (functional.cross_entropy(logits, torch.tensor(y[:4]), reduction="sum") / y[:4].size).backward()
    torch.optim.SGD(twin.parameters(), lr=1.0).step()
    assert_same(model, twin, 1e-5)


@pytest.mark.parametrize(("build", "x", "y"), POSITIONS)
def test_each_position_gets_a_result(build, x, y, tmp_path):
    model = models.bayesianize(build())
    assert predict(model, x).labels.shape == y.shape
    stream = data.Scenario([(list(zip(x, y, strict=True)), (x, y))])
    result = fit_stream(model, stream, epochs=8, seed=0)
    found = predict(model, x, seed=0)
    assert found.probs.shape == (*y.shape, 3) and found.epistemic.shape == y.shape
    accuracy = evaluation.accuracy(found.probs, y)
    assert accuracy == np.mean((found.labels == y)[y >= 0]) > 0.8 and len(found.novelty) == 60
    assert result.accuracy_matrix[0, 0] == pytest.approx(accuracy, abs=0.05)
    assert evaluation.nll(np.moveaxis(found.probs, -1, 1), y) == pytest.approx(
        metrics.log_loss(y[y >= 0], found.probs[y >= 0])
    )
    result.learner.save(tmp_path / "file")
    loaded = bayesfly.load(tmp_path / "file", models.bayesianize(build()))
    np.testing.assert_array_equal(loaded.predict(x).probs, found.probs)
    with pytest.raises(ValueError, match=r"has the label 3 at \[.*neither a class"):
        fit_stream(model, (x, np.where(y < 0, 3, y)))


def test_an_axis_that_the_shapes_leave_open_has_to_be_named():
    x, y = IMAGES[:, :, 0, :3], (IMAGES[:, 0, 0, :3] > 0) * 2
    with pytest.raises(ValueError, match="either axis.*axis=1"):
        fit_stream(nn.Conv1d(2, 3, 1), (x, y))
    model = nn.Conv1d(2, 3, 1)
    fit_stream(model, (x, y), likelihood=inference.Categorical(axis=1), lr=0.5)
    assert np.mean(predict(model, x).labels == y) > 0.85


@pytest.mark.parametrize(
    ("likelihood", "y", "field"),
    [("bernoulli", IMAGES[:, 0] > 0, "probs"), ("gaussian", IMAGES[:, 0], "mean")],
)
def test_masks_and_real_targets_at_each_pixel(likelihood, y, field):
    model = models.BayesianConv2d(2, 1, 1, seed=0)
    fit_stream(model, (IMAGES, y), likelihood=likelihood, seed=0)
    found = getattr(predict(model, IMAGES), field)
    assert found.shape == (60, 1, 4, 5) and np.corrcoef(found.ravel(), y.ravel())[0, 1] > 0.85


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("rule", ["mesu", "sgd"])
@pytest.mark.parametrize(
    ("likelihood", "y"),
    [
        ("categorical", RNG.dirichlet(np.ones(3), 20)),
        ("bernoulli", RNG.choice([0, 1, 0.3, -100], (20, 3))),
    ],
    ids=["soft labels", "bernoulli"],
)
def test_the_engines_agree(shared_noise, likelihood, y, rule, batch):
    options = {"likelihood": likelihood, "batch_size": batch, "seed": 0}
    fused, autograd = (
        fit_stream(mlp(), (X[:20], y), rule, engine=name, **options)
        for name in ("fused", "autograd")
    )
    assert_same(fused.learner.model, autograd.learner.model, 1e-4)
    np.testing.assert_allclose(fused.history.loss, autograd.history.loss, rtol=1e-3)
    np.testing.assert_allclose(fused.history.accuracy, autograd.history.accuracy, rtol=1e-5)


def test_soft_labels_are_learned_as_probabilities():
    model, y = mlp(), 0.15 + 0.55 * np.eye(3)[Y]
    fit_stream(model, (X, y), epochs=5, seed=0)
    probs = predict(model, X).probs
    assert np.abs(probs - y).mean() < 0.06
    assert evaluation.nll(probs, y) == pytest.approx(-(y * np.log(probs)).sum(1).mean())
    with pytest.raises(ValueError, match="soft label, which needs head='mean-field'"):
        fit_stream(fly("full"), (X, y))


def test_multi_hot_targets_train_and_are_scored_label_by_label():
    model, y = mlp(), np.column_stack([Y > 0, Y < 2, Y == 1])
    with pytest.raises(ValueError, match="likelihood='bernoulli'"):
        fit_stream(model, (X[Y == 1], y[Y == 1]))
    fit_stream(model, (X, y), likelihood="bernoulli", seed=0)
    found = predict(model, X)
    assert evaluation.accuracy(found.probs, y) == np.mean(found.labels == y) > 0.95
    assert evaluation.nll(found.probs, y) == pytest.approx(
        metrics.log_loss(y.ravel(), found.probs.ravel())
    )
    assert evaluation.expected_calibration_error(found.probs, y) < 0.1


def test_one_output_from_a_users_own_loop():
    model, x = mlp((5, 1)).eval(), torch.tensor(X)
    with pytest.raises(ValueError, match="likelihood='bernoulli'.*likelihood='gaussian'"):
        predict(model, X)
    for gaussian in models.gaussians(model).values():
        gaussian.sigma.data.fill_(1e-6)
    outputs = model(x).detach()[:, 0]
    found = predict(model, X, likelihood="bernoulli")
    np.testing.assert_allclose(found.probs[:, 1], outputs.sigmoid(), atol=1e-5)
    assert evaluation.accuracy(found.probs, outputs > 0) == 1
    found = predict(model, X, likelihood="gaussian", noise=0.5)
    np.testing.assert_allclose([found.mean, found.total], [outputs, [0.25] * 200], atol=1e-4)


@pytest.mark.parametrize(
    ("last", "likelihood"),
    [(nn.Softmax(1), None), (nn.Sigmoid(), "bernoulli"), (nn.Sigmoid(), None)],
)
@pytest.mark.parametrize("rule", ["sgd", "ewc-stream"])
def test_a_final_softmax_or_sigmoid_changes_nothing(last, likelihood, rule):
    found = []
    for end in (last, nn.Identity()):
        model = nn.Sequential(models.to_deterministic(mlp()), end)
        fit_stream(model, (X, np.eye(3)[Y]), rule, likelihood=likelihood, batch_size=4, lr=0.1)
        found.append(predict(model, X).probs)
    np.testing.assert_allclose(*found, atol=1e-4)


@pytest.mark.filterwarnings("error")
def test_a_sigmoid_inside_or_a_log_softmax_at_the_end_is_fine():
    inner = nn.Sequential(*mlp((5, 4)), nn.Sigmoid(), *mlp((4, 3)))
    found = predict(nn.Sequential(inner, nn.LogSoftmax(1)), X)
    np.testing.assert_allclose(found.probs, predict(inner, X).probs, atol=1e-6)


@pytest.mark.parametrize(
    "build", [mlp, lambda: fly("full"), lambda: nn.Sequential(*mlp(), nn.Tanh())]
)
def test_a_loader_is_predicted_like_its_rows(build):
    learner = fit_stream(build(), (X, Y), batch_size=10).learner
    expected, x, y = learner.predict(X), torch.tensor(X), torch.tensor(Y)
    for dataset in (TensorDataset(x, y), TensorDataset(x), x):
        found = learner.predict(DataLoader(dataset, batch_size=64))
        np.testing.assert_allclose(found.probs, expected.probs, atol=1e-5)
    with pytest.warns(UserWarning, match="shuffles"):
        predict(learner.model, DataLoader(x, batch_size=64, shuffle=True))


def test_batches_of_unequal_lengths_are_padded():
    model, batches = tagger(), [(TOKENS[:3], TAGS[:3]), (TOKENS[3:5, :4], TAGS[3:5, :4])]
    found = predict(model, DataLoader(batches, batch_size=None))
    assert found.labels.shape == (5, 6) and (found.labels[3:, 4:] == -100).all()
    chunks, tags = [predict(model, x).probs for x, _ in batches], [y for _, y in batches]
    padded = np.where(found.labels < 0, -100, TAGS[:5])
    assert evaluation.nll(chunks, tags) == pytest.approx(evaluation.nll(found.probs, padded))
