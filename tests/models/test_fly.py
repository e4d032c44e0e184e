import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bayesfly import Learner, data, evaluation, fit_stream, models, predict
from bayesfly.models.heads.full import solver
from tests.helpers import HEADS, assert_same, blobs, fly

CONJUGATE = ["dirichlet", "full"]


def codes(model, x):
    return model.expansion(torch.tensor(x)).double().numpy()


def belief(model, x):
    return model.head.belief(
        models.CodeBlock(*(part.numpy() for part in model.expansion.encode(torch.tensor(x))))
    )


def test_the_default_expansion_is_the_papers():
    layer, x = models.FlyExpansion(50, 2000, 6, 0.01, seed=0), torch.rand(7, 50)
    assert all(len(set(row)) == 6 for row in layer.indices.tolist()) and not list(
        layer.parameters()
    )
    assert np.ptp(np.bincount(layer.indices.flatten())) < 100  # 240 each, give or take
    sums = x[:, layer.indices.long()].sum(2)
    expected = sums * (sums >= sums.topk(20).values[:, -1:])
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize("weights", ["binary", "normal"])
def test_gradients_reach_the_input(weights):
    layer = models.FlyExpansion(
        9, 60, 3, 0.2, weights=weights, subtract_kth=True, unit_length=True, seed=0
    ).double()
    assert torch.autograd.gradcheck(
        layer, torch.randn(3, 9, dtype=torch.float64, requires_grad=True)
    )
    blank = torch.zeros(1, 9, dtype=torch.float64, requires_grad=True)
    layer(blank).sum().backward()
    assert blank.grad.isfinite().all()


def test_the_large_mean_field_model_is_small():
    held = models.FlyModel(784, 10, kenyon_cells=30_000).state_dict().values()
    assert sum(tensor.nbytes for tensor in held) < 20e6


@given(st.integers(0, 99), st.sampled_from([1, 7]))
def test_the_full_head_is_the_batch_posterior_in_any_order(seed, batch):
    (x, y), (new, _), model = blobs(50), blobs(9, seed=1), fly("full", prior=0.3)
    order = np.random.default_rng(seed).permutation(50)
    fit_stream(model, (x[order], y[order]), batch_size=batch)
    z, targets, test = codes(model, x), np.eye(3)[y], codes(model, new)
    covariance = np.linalg.inv(0.3 * np.eye(200) + z.T @ z)
    mean = covariance @ z.T @ targets
    found, in_order = predict(model, new), fit_stream(fly("full", prior=0.3), (x, y)).learner
    np.testing.assert_array_equal(found.labels, (test @ mean).argmax(1))
    np.testing.assert_allclose(found.probs, in_order.predict(new).probs, atol=1e-6)
    np.testing.assert_allclose(
        predict(model, new).novelty, ((test @ covariance) * test).sum(1), rtol=1e-4
    )


@given(st.integers(0, 99), st.sampled_from([1, 7]))
def test_the_dirichlet_head_is_the_batch_posterior_in_any_order(seed, batch):
    (x, y), (new, _), model = blobs(50), blobs(9, seed=1), fly("dirichlet", prior=0.3)
    order = np.random.default_rng(seed).permutation(50)
    fit_stream(model, (x[order], y[order]), batch_size=batch)
    alpha, test = codes(model, x).T @ np.eye(3)[y] + 0.1, codes(model, new)
    log_votes = np.log(test @ (alpha / alpha.sum(1, keepdims=True)) / test.sum(1, keepdims=True))
    logits = belief(model, new).mean
    np.testing.assert_allclose(logits / logits.sum(), log_votes / log_votes.sum(), rtol=1e-4)
    np.testing.assert_allclose(
        predict(model, new).novelty, test @ (1 / (alpha.sum(1) + 1)) / test.sum(1), rtol=1e-4
    )


def test_the_dirichlet_heads_spread_is_that_of_real_draws():
    (x, y), model, rng = blobs(300), fly("dirichlet", prior=30.0), np.random.default_rng(0)
    fit_stream(model, (x, y))
    z, alpha = codes(model, x[:1])[0], model.head.counts.numpy() + 10
    votes = sum(z[i] * rng.dirichlet(alpha[i], 5000) for i in np.flatnonzero(z)) / z.sum()
    found = belief(model, x[:1])
    expected = np.log(votes).std(0) / np.log(votes.mean(0))
    np.testing.assert_allclose(found.deviation[0] / found.mean[0], expected, rtol=0.06)


@pytest.mark.parametrize("head", CONJUGATE)
@pytest.mark.parametrize("window", [1.5, 40])
def test_statistics_decay_with_the_window(head, window):
    (x, y), model = blobs(400), fly(head)
    fit_stream(model, (x, y), N=window)
    kept = np.exp(-np.arange(400)[::-1] / window)[:, None] * np.eye(3)[y]
    sums = model.head.counts if head == "dirichlet" else model.head.sums
    np.testing.assert_allclose(model.head.class_counts, kept.sum(0))
    np.testing.assert_allclose(
        sums / model.head.age.exp(), codes(model, x).T @ kept, rtol=1e-5, atol=1e-12
    )
    fit_stream(model, (x, (y + 1) % 3), N=40)
    assert np.mean(predict(model, x).labels == (y + 1) % 3) > 0.95


@pytest.mark.parametrize("head", CONJUGATE)
def test_merged_shards_equal_one_pass(head):
    (x, y), whole = blobs(90), fly(head)
    fit_stream(whole, (x, y))
    merged, other = fly(head, classes=2), fly(head)
    fit_stream(merged, (x[y < 2], y[y < 2]))
    fit_stream(other, (x[y == 2], y[y == 2]))
    predict(merged, x)
    found, expected = predict(merged.merge(other), x), predict(whole, x)
    np.testing.assert_allclose(found.novelty, expected.novelty, rtol=1e-6)
    np.testing.assert_array_equal(found.labels, expected.labels)
    if head == "full":
        np.testing.assert_allclose(found.probs, expected.probs, atol=1e-6)
    for stranger in (fly(head, seed=1), fly(head).adapt(x), fly()):
        with pytest.raises(ValueError, match="shards"):
            merged.merge(stranger)


@pytest.mark.parametrize(("window", "most_solves"), [(np.inf, 1), (500, 6)])
def test_alternating_steps_update_the_solution_by_rank_one(monkeypatch, window, most_solves):
    solves, build = [], solver.Solution.__init__
    monkeypatch.setattr(
        solver.Solution, "__init__", lambda *a, **k: solves.append(1) or build(*a, **k)
    )
    (x, y), learner = blobs(150), Learner(fly("full"), N=window)
    for row, label in zip(x, y, strict=True):
        before = learner.predict(row, samples=10).probs
        np.testing.assert_array_equal(learner.step(row, label).probs, before)
    assert len(solves) <= most_solves
    solved_once = fit_stream(fly("full"), (x, y), N=window).learner.model
    assert_same(learner.model, solved_once)
    np.testing.assert_allclose(
        predict(learner.model, x).probs, predict(solved_once, x).probs, atol=1e-6
    )


@pytest.mark.parametrize("head", CONJUGATE)
def test_balancing_rescues_rare_classes(head):
    scenario = data.imbalanced(data.odours(0, classes=4, train=4000, test=800), seed=0, ratio=30)
    rarest = [
        fit_stream(
            models.FlyModel(50, 4, head=head, kenyon_cells=500, balanced=balanced, seed=0), scenario
        ).accuracy_matrix[-1, -1]
        for balanced in (False, True)
    ]
    assert rarest[1] > rarest[0] + 0.2


@pytest.mark.parametrize(
    ("head", "cells", "least"), [("full", 1500, 0.92), ("dirichlet", 10_000, 0.82)]
)
def test_conjugate_heads_keep_old_classes_and_are_calibrated(head, cells, least, mnist, fashion):
    model, (x, y) = models.FlyModel(784, 10, head=head, kenyon_cells=cells, seed=0), mnist.test
    fit_stream(model, data.class_incremental(mnist, seed=0), evaluate=0)
    known = predict(model, x)
    assert evaluation.accuracy(known.probs, y) > least
    assert evaluation.expected_calibration_error(known.probs, y) < 0.08
    assert evaluation.ood_auroc(known.novelty, predict(model, fashion).novelty) > 0.8


@pytest.mark.parametrize("options", [{"head": head} for head in HEADS])
def test_classes_can_be_added(options):
    (x, y), model = blobs(200, classes=5), fly(classes=2, **options)
    learner = Learner(model)
    learner.fit((x[y < 2], y[y < 2]))
    old = learner.predict(x[y < 2]).labels
    model.add_classes(3)
    np.testing.assert_array_equal(learner.predict(x[y < 2]).labels, old)
    learner.fit((x, y))
    labels = learner.predict(x).labels
    assert np.mean(labels == y) > 0.8 and set(labels) == set(y)
    assert np.mean(model.eval()(torch.tensor(x)).argmax(1).numpy() == labels) > 0.95


@pytest.mark.parametrize("head", HEADS)
def test_adapt_copes_with_any_scale_and_is_refused_after_learning(head):
    x, y = blobs(200)
    x = x * np.array([1e-6, 1e6, 0, 1, 1], "f4") + np.array([0, 0, 7, 1e3, 0], "f4")
    model = fly(head).adapt(x[:50])
    fit_stream(model, (x, y))
    assert np.mean(predict(model, x).labels == y) > 0.95
    with pytest.raises(ValueError, match="once learning has begun"):
        model.adapt(x)


def test_casting_a_model_leaves_the_sums_in_float64():
    model = fly("full")
    fit_stream(model, blobs())
    assert_same(copy.deepcopy(model).float().head, model.head)


@pytest.mark.parametrize("options", [{"head": h} for h in HEADS], ids=str)
def test_an_expansion_that_does_not_fit_the_head_is_refused(options):
    (x, y), model = blobs(), fly(**options)
    learner, own = fit_stream(model, (x, y)).learner, model.expansion
    before = learner.predict(x).probs
    model.expansion = models.FlyExpansion(own.in_features, 3000, 3)
    for call in (lambda: learner.fit((x, y)), lambda: predict(model, x)):
        with pytest.raises(ValueError, match="3000 cells, but the head reads"):
            call()
    model.expansion = own
    np.testing.assert_array_equal(learner.predict(x).probs, before)


def test_a_head_without_a_prior_names_all_that_have_one():
    with pytest.raises(ValueError, match="prior= needs .*'mean-field'.*'full'.*'dirichlet'"):
        fly("adaptive", prior=0.5)
