import pickle
import tracemalloc

import numpy as np
import pytest

from bayesfly import data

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
