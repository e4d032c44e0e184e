"""The full head's sums and solution, against dense algebra."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bayesfly import Learner, fit_stream, models, predict
from bayesfly.models.heads.full import factoring
from bayesfly.models.heads.full.solution import Solution
from tests.helpers import HEADS, assert_same, blobs, fly, on_threads, random_codes

FIELDS = ("labels", "probs", "novelty", "epistemic")


def block(model, x, weights=None):
    cells, values = model.expansion.encode(torch.tensor(x))
    return models.CodeBlock(cells.int().numpy(), values.numpy(), weights=weights)


@pytest.fixture
def inversions(monkeypatch):
    """Counts them, and lets small heads give their labels first."""
    calls, invert = [], factoring.invert
    monkeypatch.setattr(factoring, "_LEAST_REFINED", 0)
    monkeypatch.setattr(factoring, "invert", lambda *given: calls.append(1) or invert(*given))
    return calls


def test_a_long_stream_gives_the_same_sums_in_one_block_and_row_by_row():
    (x, y), whole, single = (
        blobs(1700),
        fly("full", coding_level=0.4),
        fly("full", coding_level=0.4),
    )
    code = block(whole, x)
    whole.head.learn(code, y, 1, 500.0)
    for row in range(len(y)):
        single.head.learn(code[row : row + 1], y[row : row + 1], 1, 500.0)
    assert_same(whole, single)


@pytest.mark.parametrize("rows", [1, 31, 32, 33, 100])
def test_rank_one_updates_give_the_inverse(rows):
    rng = np.random.default_rng(rows)
    code, asked = random_codes(rng, rows, 70, 9), random_codes(rng, 20, 70, 9)
    targets, weights = rng.standard_normal((rows, 2)), rng.uniform(0.5, 2, rows)
    solution = Solution(None, np.zeros((70, 2)), 0.3)
    for row in range(rows):
        one = code[row : row + 1]
        solution.spread(one.cells, one.values)
        solution.add(one.cells, one.values, targets[row], weights[row])
    z, test = code.dense(70).astype(float), asked.dense(70)
    covariance = np.linalg.inv(0.3 * np.eye(70) + z.T * weights @ z)
    np.testing.assert_allclose(solution.mean, covariance @ (z.T * weights) @ targets, atol=1e-10)
    assert solution.fitted == pytest.approx(np.trace(z.T * weights @ z @ covariance))
    for few in (1, 5, 20):  # the last subtracts the held terms
        found = solution.spread(asked.cells[:few], asked.values[:few])
        np.testing.assert_allclose(found, (test @ covariance * test).sum(1)[:few])


def test_a_stream_that_alternates_from_its_start_never_solves(inversions):
    (x, y), learner = blobs(120, classes=6), Learner(fly("full", classes=1))
    for row, label in zip(x, y, strict=True):
        learner.model.add_classes(max(0, label + 1 - learner.model.n_classes))
        learner.step(row, label)
    found = learner.predict(x).probs
    assert not inversions
    np.testing.assert_allclose(found, predict(copy.deepcopy(learner.model), x).probs, atol=1e-6)


@pytest.mark.parametrize("window", [np.inf, 3.0])
def test_labels_need_no_inverse_and_the_rest_is_that_of_their_moment(inversions, window):
    (x, y), model = blobs(290), fly("full")
    fit_stream(model, (x, y), N=window)
    early = predict(model, x)
    assert np.mean(early.labels == y) > 0.9 and not inversions
    twin = copy.deepcopy(model)
    twin(torch.tensor(x[:1]))  # which inverts, so that nothing is put off
    expected = predict(twin, x)
    for rows in (slice(1), slice(None)):  # by rank one, and then by a new solve
        fit_stream(model, (x[rows], (y[rows] + 1) % 3), N=window)
        assert not np.array_equal(predict(model, x).probs, expected.probs)
    for name in FIELDS:
        np.testing.assert_array_equal(getattr(early, name), getattr(expected, name))


def test_threads_and_pickles_can_read_what_was_put_off(inversions):
    (x, y), model = blobs(200), fly("full")
    fit_stream(model, (x, y))
    found = [predict(model, x) for _ in range(5)]
    with ThreadPoolExecutor(4) as pool:
        probs = list(pool.map(lambda one: one.probs, found[:4]))
    probs.append(pickle.loads(pickle.dumps(found[4])).probs)
    assert len(inversions) == 1
    np.testing.assert_array_equal(probs, [predict(model, x).probs] * 5)


def test_unread_predictions_hold_on_to_one_old_matrix_at_most(inversions):
    def alive():
        gc.collect()
        return sum(type(thing) is Solution for thing in gc.get_objects())

    (x, y), model, kept, before = blobs(), fly("full"), [], alive()
    for _ in range(5):
        fit_stream(model, (x, y))
        kept.append(predict(model, x))
    assert alive() - before == 2


def test_refinement_converges_or_gives_up(inversions):
    rng = np.random.default_rng(0)
    z, right = rng.standard_normal((150, 200)), rng.standard_normal((200, 3))
    gram = (z.T @ z)[np.tril_indices(200)]
    found = factoring.refined_solve(1e40 * gram, 1e40, 1e40 * right)
    np.testing.assert_allclose(found, np.linalg.solve(z.T @ z + np.eye(200), right), atol=1e-6)
    assert factoring.refined_solve(gram, 1e-7, right) is None


@given(cells=st.integers(1, 450), threads=st.integers(1, 2))
def test_the_blocked_factor_and_inverse_equal_lapacks(cells, threads):
    rng = np.random.default_rng(cells)
    z, right = rng.standard_normal((cells // 2, cells)), rng.standard_normal((cells, 3))
    matrix = z.T @ z + 0.1 * np.eye(cells)
    root, inverse, mean = np.tril(matrix), np.tril(matrix), np.zeros_like(right)
    assert on_threads(
        threads, lambda: factoring.factor(root) and factoring.invert(inverse, right, mean)
    )
    np.testing.assert_allclose(np.tril(root), np.linalg.cholesky(matrix), atol=1e-9)
    np.testing.assert_allclose(inverse, np.linalg.inv(matrix), atol=1e-9)
    np.testing.assert_allclose(mean, np.linalg.solve(matrix, right), atol=1e-8)
    matrix[-1, -1] = -1
    assert not factoring.invert(matrix, right, mean)


@pytest.mark.parametrize(("head", "real"), [("full", False), ("full", True), ("dirichlet", False)])
@given(seed=st.integers(0, 99))
def test_a_weight_counts_like_repeating_the_row(head, real, seed):
    (x, y), counts = blobs(40), np.random.default_rng(seed).integers(0, 4, 40)
    y = np.sin(x[:, :3]).astype(float) if real else y
    weighted, repeated = fly(head), fly(head)
    options = {"likelihood": "gaussian"} if real else {}
    learner = Learner(weighted, **options)
    learner.predict(x)
    for rows in (slice(10), slice(10, None)):
        weighted.head.learn(block(weighted, x[rows], counts[rows] * 1.0), y[rows], 1, np.inf)
        found = learner.predict(x)
    other = Learner(repeated, **options)  # fed at its head too, so that neither judges rows far
    repeated.head.learn(block(repeated, x.repeat(counts, 0)), y.repeat(counts, 0), 1, np.inf)
    expected = other.predict(x)
    names = ("mean", "total") if real else ("probs",) if head == "full" else ("labels",)
    for name in ("novelty", *names):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), 1e-5, 1e-6)


@pytest.mark.parametrize("head", HEADS)
def test_classes_added_one_by_one_seldom_move_the_tables(head):
    (x, y), grown, whole = blobs(300, classes=150), fly(head, classes=1), fly(head, classes=150)
    moves, place = 0, None
    for _ in range(149):
        grown.add_classes(1)
        tensors = [*grown.head.buffers(), *grown.head.parameters()]
        table = next(t for t in tensors if t.ndim >= 2 and 200 <= max(t.shape) < 210)
        moves, place = moves + (table.data_ptr() != place), table.data_ptr()
    assert moves < 25
    for model in (grown, whole):
        fit_stream(model, (x, y), seed=0)
    assert all(tensor.is_contiguous() for tensor in grown.state_dict().values())
    for model in (grown, copy.deepcopy(grown), pickle.loads(pickle.dumps(grown))):
        assert_same(model, whole)
        np.testing.assert_array_equal(predict(model, x).probs, predict(whole, x).probs)
        model.add_classes(1)
        assert predict(model, x).probs.shape == (300, 151)
