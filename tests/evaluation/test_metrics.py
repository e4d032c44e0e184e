import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import metrics

from bayesfly import evaluation, fit_stream
from tests.helpers import blobs, mlp, plain

scores = st.lists(
    st.sampled_from([98.0, 99.0, 99.5, np.nextafter(99.5, 100), 100.0]), min_size=1, max_size=30
)


@given(scores, scores)
def test_auroc_and_fpr_equal_scikit_learns(known, unknown):
    truth, both = np.r_[np.zeros(len(known)), np.ones(len(unknown))], np.r_[known, unknown]
    assert evaluation.ood_auroc(known, unknown) == pytest.approx(metrics.roc_auc_score(truth, both))
    fpr, tpr, _ = metrics.roc_curve(1 - truth, -both, drop_intermediate=False)
    assert evaluation.fpr_at_tpr(known, unknown) == pytest.approx(fpr[np.argmax(tpr >= 0.95)])


def test_scores_of_probabilities_equal_independent_ones():
    rng = np.random.default_rng(0)
    p, y = rng.dirichlet(np.ones(4), 200), rng.integers(4, size=200)
    assert evaluation.nll(p, y) == pytest.approx(metrics.log_loss(y, p))
    by_class = [metrics.brier_score_loss(y == label, p[:, label]) for label in range(4)]
    assert evaluation.brier_score(p, y) == pytest.approx(sum(by_class))
    # Bin (0.5, 0.75]: confidence 0.65, accuracy 0.5. Bin (0.75, 1]: 1 and 1.
    three = [[0.6, 0.4], [0.3, 0.7], [1, 0]]
    assert evaluation.expected_calibration_error(three, [0, 0, 0], bins=4) == pytest.approx(0.1)


@pytest.mark.parametrize("size", [1, 7, 50])
@pytest.mark.parametrize(
    "name",
    ["accuracy", "nll", "brier_score", "expected_calibration_error", "ood_auroc", "fpr_at_tpr"],
)
def test_chunks_give_the_same_value(name, size):
    rng, metric = np.random.default_rng(0), getattr(evaluation, name)
    a, b = rng.dirichlet(np.ones(3), 50), rng.integers(3, size=50)
    a = 2 * a[:, 0] if name in ("ood_auroc", "fpr_at_tpr") else a
    chunks = (torch.tensor(whole).split(size) for whole in (a, b))
    assert metric(*chunks) == metric(a, b) == metric(a.tolist(), b[:, None])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: evaluation.ood_auroc([], [1]), "known is empty"),
        (lambda: evaluation.ood_auroc([1], [2, np.nan]), "unknown has NaN at index 1"),
        (lambda: evaluation.nll([[2.0, -1.0]], [0]), "not logits"),
        (lambda: evaluation.nll([[0.5, 0.5]], [2]), "label 2"),
        (lambda: evaluation.average_accuracy([[1, np.nan], [np.nan, 1]]), "evaluate='all'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@given(st.integers(0, 99), st.sampled_from([0.1, 3, 1000]), st.integers(1, 9))
def test_uncertainties_equal_their_definitions(seed, scale, samples):
    logits = scale * np.random.default_rng(seed).standard_normal((samples, 6, 4))
    probs, found = special.softmax(logits, axis=2), evaluation.uncertainties(logits)
    np.testing.assert_allclose(found.total, stats.entropy(probs.mean(0), axis=1), atol=1e-12)
    np.testing.assert_allclose(found.aleatoric, stats.entropy(probs, axis=2).mean(0), atol=1e-12)
    assert (found.epistemic >= 0).all()
    assert not evaluation.uncertainties(logits[:1].repeat(samples, 0)).epistemic.any()


def test_continual_metrics_on_a_worked_case():
    matrix = [[0.9, np.nan, np.nan], [0.7, 0.8, np.nan], [0.5, 0.6, 0.7]]
    np.testing.assert_allclose(evaluation.average_accuracy(matrix), [0.9, 0.75, 0.6])
    np.testing.assert_allclose(evaluation.average_accuracy(matrix, last=2), [0.9, 0.75, 0.65])
    np.testing.assert_allclose(evaluation.accumulated_accuracy(matrix), [0.9, 0.825, 0.75])
    np.testing.assert_allclose(evaluation.backward_transfer(matrix), [np.nan, -0.2, -0.3])
    np.testing.assert_allclose(
        evaluation.forward_transfer(matrix, [1, 0.9, 1]), [np.nan, -0.1, -0.2]
    )
    np.testing.assert_allclose(evaluation.memory_rigidity(matrix), [np.inf, 10, 5])


def test_diagnostics_on_a_worked_case():
    model = plain((2, 4, 1))
    for weight in model.parameters():
        weight.data.zero_()
    model[0].weight.data = torch.tensor([[1.0, 0], [-1, 0], [0.005, 0], [0, 2]])
    assert evaluation.dormant_units(model, np.ones((3, 2))) == 0.5
    assert evaluation.stable_rank(model[0]) == 2
    assert evaluation.weight_magnitude(model) == pytest.approx(4.005 / 17)
    assert evaluation.weight_magnitude(mlp()) == pytest.approx(evaluation.weight_magnitude(plain()))


def test_the_sigma_tracker_is_bounded_and_evenly_spaced():
    tracker, model = evaluation.SigmaTracker(capacity=8), mlp()
    fit_stream(model, blobs(49), callback=tracker, every=1)
    assert tracker.steps == [1, 9, 17, 25, 33, 41, 49]
    assert tracker.sigmas["2.weight"][-1] == pytest.approx(
        model[2].posterior.weight.sigma.mean().item()
    )


def test_the_abstainer_takes_one_score_at_a_time():
    abstainer = evaluation.Abstainer(0.5)
    rejected = [abstainer.update(score).tolist() for score in (1.0, 2.0, 0.0)]
    assert rejected == [[False], [True], [False]] and abstainer.rejects(9).tolist() == [True]


def test_abstention_keeps_its_rate_under_drift_and_in_any_chunks():
    novelty = (
        np.random.default_rng(0).standard_normal(12_000)
        + np.r_[np.linspace(0, 8, 6000), np.linspace(8, 0, 6000)]
    )
    rejected, chunked = evaluation.Abstainer(0.2).update(novelty), evaluation.Abstainer(0.2)
    np.testing.assert_allclose(rejected.reshape(4, -1).mean(1), 0.2, atol=0.035)
    np.testing.assert_array_equal(
        np.concatenate([chunked.update(p) for p in np.array_split(novelty, 7)]), rejected
    )
