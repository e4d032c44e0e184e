"""A transposed copy of the first layer changes no result."""

import pytest

import bayesfly
from bayesfly.kernels.network import by_cell
from tests.helpers import assert_same, blobs, fly


@pytest.mark.parametrize(("rule", "batch"), [("mesu", 1), ("mesu", 3), ("sgd", 1)])
def test_a_long_block_learns_on_a_transposed_head_what_single_steps_do(rule, batch, monkeypatch):
    used, transposed = [], by_cell.transposed
    monkeypatch.setattr(by_cell, "transposed", lambda *given: used.append(1) or transposed(*given))
    (x, y), options = blobs(120, 5, 41), {"N": 9000} if rule == "mesu" else {}
    stepped, fitted = (
        bayesfly.Learner(fly(classes=41, kenyon_cells=7001), rule, seed=0, **options)
        for _ in range(2)
    )
    for at in range(0, len(y), batch):
        stepped.step(x[at : at + batch], y[at : at + batch])
    assert not used
    fitted.fit((x, y), batch_size=batch)
    assert used
    assert_same(fitted.model, stepped.model)
