import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import ndimage
from torch import nn

from bayesfly import data, fit_stream, models

X = np.arange(60 * 6, dtype=np.float32).reshape(60, 2, 3)
SET = data.Dataset((X, np.arange(60) % 6), (X[:12], np.arange(12) % 6))


def test_a_permuted_task_rearranges_train_and_test_alike():
    scenario = pickle.loads(pickle.dumps(data.permuted(SET, 3, seed=0)))
    orders = [task.test[0][0].ravel() for task in scenario]
    assert len({tuple(order) for order in orders}) == 3
    for task, order in zip(scenario, orders, strict=True):
        x, y = task.train
        rows = (x.min(axis=(1, 2)) // 6).astype(int)
        assert sorted(order) == list(range(6)) and sorted(rows) == list(range(60)) != rows.tolist()
        np.testing.assert_array_equal(x, task.transform(X)[rows])
        np.testing.assert_array_equal(x.reshape(60, 6) % 6, np.tile(order, (60, 1)))
        np.testing.assert_array_equal(y, rows % 6)
    np.testing.assert_array_equal(data.permuted(SET, 9, seed=0)[2].train[0], scenario[2].train[0])


def test_permuted_tasks_are_lazy(mnist):
    tracemalloc.start()
    scenario = data.permuted(mnist, 200, seed=0)
    assert sum(len(task.train[1]) for task in scenario[::40]) == 20_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * mnist.train[0].nbytes


def test_label_permuted_renames_train_and_test_alike():
    first, second = data.label_permuted(SET, 2, seed=0, shuffle=False, samples_per_task=12)
    np.testing.assert_array_equal(first.train[0], X[:12])
    assert first.train[1].tolist() == first.test[1].tolist() != second.test[1].tolist()
    assert sorted(first.test[1][:6]) == list(range(6))


def test_class_incremental_shares_out_classes_of_any_type():
    named = [(x, np.array(list("abcdef"))[y, None]) for x, y in SET]
    scenario = data.class_incremental(named, 4, seed=0, order=list("fedcba"))
    assert ["".join(np.unique(task.train[1])) for task in scenario] == ["ef", "cd", "b", "a"]
    assert [len(task.test[1]) for task in scenario] == [4, 4, 2, 2]
    with pytest.raises(ValueError, match="7 tasks cannot be made out of 6"):
        data.class_incremental(SET, 7)


def test_imbalance_follows_the_papers_profiles():
    odours = data.odours(0, classes=5, train=800)

    def sizes(profile):
        return [
            len(task.train[1])
            for task in data.imbalanced(odours, seed=0, ratio=16, profile=profile)
        ]

    assert sizes("normal") == sizes("reverse")[::-1] == [160, 80, 40, 20, 10]
    assert sizes("random") != sorted(sizes("random"), reverse=True) == sizes("normal")


def test_odours_are_noisy_uniform_prototypes():
    x, y = data.odours(0).train
    centres = np.array([x[y == label].mean(0) for label in range(10)])
    assert x.shape == (50_000, 50) and (x - centres[y]).std() == pytest.approx(0.5, rel=0.01)
    assert centres.min() > -0.05 and centres.max() < 1.05 and centres.std() > 0.25


@pytest.mark.parametrize("layout", ["plain", "first", "last", "flat", "bytes"])
def test_a_quarter_turn_is_numpys_in_every_layout(layout):
    images = np.random.default_rng(0).integers(256, size=(6, 3, 8, 8)).astype(np.float32)
    arrange = {
        "plain": lambda x: x[:, 0],
        "first": lambda x: x,
        "last": lambda x: np.moveaxis(x, 1, 3),
        "flat": lambda x: x[:, 0].reshape(6, 64),
        "bytes": lambda x: x.astype(np.uint8),
    }[layout]
    split = arrange(images), np.arange(6)
    first, second = data.rotated((split, split), tasks=2, seed=0)
    (x, y), expected = second.train, arrange(np.rot90(images, axes=(2, 3)))
    np.testing.assert_allclose(x, expected[y], atol=1e-3)
    np.testing.assert_array_equal(first.test[0], arrange(images))
    assert x.dtype == expected.dtype


def test_any_angle_is_scipys_on_an_image_that_is_not_square():
    images = np.random.default_rng(0).random((2, 9, 14))
    (task,) = data.rotated(((images, [0, 1]), (images, [0, 1])), tasks=[25])
    expected = ndimage.rotate(images, 25, (1, 2), reshape=False, order=1, mode="nearest")
    np.testing.assert_allclose(task.transform(images), expected, atol=1e-5)
    with pytest.raises(ValueError, match="needs images"):
        data.rotated(data.odours(train=10, test=10))


@pytest.mark.parametrize("overlap", [0, 0.4, 1])
def test_blurring_keeps_every_sample_and_fades_one_task_into_the_next(overlap):
    tasks = [(np.arange(4000)[:, None] + 4000 * t, np.full(4000, t)) for t in range(3)]
    blurred = data.blurry(data.Scenario(tasks), overlap, seed=0)
    x, y = (np.concatenate(side) for side in zip(*(task.train for task in blurred), strict=True))
    assert sorted(x[:, 0]) == list(range(12_000)) and (x[:, 0] // 4000 == y).all()
    middles = np.arange(4200, 10_000, 400) / 4000  # of stretches of 400 rows, in tasks
    expected = sum(((middles - edge) / max(overlap, 1e-9) + 0.5).clip(0, 1) for edge in (1, 2))
    np.testing.assert_allclose(y[4000:10_000].reshape(-1, 400).mean(1), expected, atol=0.07)


def test_renumbered_classes_fit_a_head_a_task():
    odours = data.odours(0, classes=6, train=600, test=120)
    model = models.MultiHead(nn.Identity(), [models.BayesianLinear(50, 2) for _ in range(3)])
    with pytest.raises(ValueError, match="label [23].*renumber=True"):
        fit_stream(model, data.class_incremental(odours, 3))
    scenario = data.class_incremental(odours, 3, order=[5, 0, 1, 4, 3, 2], renumber=True)
    assert fit_stream(model, scenario, epochs=3).accuracy_matrix[-1].min() > 0.85
    x, y = scenario[0].test
    np.testing.assert_array_equal(x[y == 0], odours.test[0][odours.test[1] == 5])
