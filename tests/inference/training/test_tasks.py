"""However tasks are handed over, each trains its own head."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from bayesfly import data, fit_stream, models, predict
from tests.helpers import assert_same, blobs, differs, mlp

X, Y = blobs(60)
# The same rows under other labels, so that no head can pass for another.
SCENARIO = data.Scenario([data.Task((X, (Y + turn) % 3)) for turn in range(3)])


def heads():
    return models.MultiHead(mlp((5, 11)), [mlp((11, 3), seed=seed) for seed in range(3)])


def learned(*streams):
    model = heads()
    for stream in streams:
        fit_stream(model, stream, batch_size=5, seed=0, samples=1, lr_mu=5)
    return model


@pytest.mark.parametrize(
    "streams",
    [
        (SCENARIO[:1], SCENARIO[1:]),
        (SCENARIO[:2], SCENARIO[1:][1:]),
        list(SCENARIO),
        [list(SCENARIO)],
    ],
    ids=["slices", "a slice of a slice", "one task a call", "a list"],
)
def test_parts_of_a_scenario_train_what_the_whole_does(streams):
    assert_same(learned(*streams), learned(SCENARIO))


def test_a_slice_leaves_the_other_heads_alone():
    model, fresh = learned(SCENARIO[2:]), heads()
    assert [differs(model.head(task), fresh.head(task)) for task in range(3)] == [0, 0, 1]


def test_a_loader_of_triples_may_mix_its_tasks():
    tasks = np.arange(3).repeat(len(Y))
    columns = np.tile(X, (3, 1)), (np.tile(Y, 3) + tasks) % 3, tasks
    loader = DataLoader(TensorDataset(*map(torch.tensor, columns)), batch_size=15, shuffle=True)
    model = learned(loader, loader)
    for task in range(3):
        assert np.mean(predict(model, X, task=task).labels == (Y + task) % 3) > 0.9
