"""The updates of a root, against the dense formulas in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bayesfly.inference.backends.matrix import algebra
from bayesfly.models.matrix import block_shape, in_blocks, joined

sizes, seeds = st.integers(1, 9), st.integers(0, 1000)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def some_root(size, seed, blocks=1):
    torch.manual_seed(seed)
    return 0.1 * normal(blocks, size, size) + torch.eye(size)


def close(a, b):
    torch.testing.assert_close(a, b, rtol=1e-7, atol=1e-9)


@given(sizes, sizes, st.integers(1, 3), st.booleans(), seeds)
def test_conditioning_is_bayes_rule(size, count, blocks, whole, seed):
    root = some_root(size, seed, blocks)
    rows, grads, before = normal(count, blocks * size), normal(count, 3), root @ root.mT
    gradient = normal(3, blocks * size) if whole else grads.T @ rows
    given = (None, in_blocks(gradient, root)) if whole else (grads, None)
    step, trace = algebra.condition(root, parts := in_blocks(rows, root), *given)
    dense = torch.block_diag(*before)
    close(root @ root.mT, (before.inverse() + parts.mT @ parts).inverse())
    close(joined(step, blocks * size), gradient @ (dense.inverse() + rows.T @ rows).inverse())
    close(trace, (rows @ dense @ rows.T).trace())


@given(sizes, st.floats(0.01, 1), st.floats(0.1, 10), seeds)
def test_forgetting_is_the_dense_formula(size, kept, prior, seed):
    root = some_root(size, seed)
    means, before = normal(1, 3, size), root @ root.mT
    mixing = (kept * torch.eye(size, dtype=torch.float64) + (1 - kept) * before / prior).inverse()
    close(means - algebra.forget(root, means, kept, prior), kept * means @ mixing)
    close(root @ root.mT, before @ mixing)


@given(sizes, sizes, seeds)
def test_a_sum_of_precisions_is_conditioning_on_its_rows(size, count, seed):
    root, rows = some_root(size, seed), normal(1, count, size)
    expected = ((root @ root.mT).inverse() + rows.mT @ rows).inverse()
    algebra.add_precision(root, rows.mT @ rows)
    close(root @ root.mT, expected)


def test_the_outputs_covariance_is_the_formula_and_at_first_the_identity():
    rows, identity = normal(1, 7, 4), torch.eye(4, dtype=torch.float64)
    root = algebra.output_root(fisher := rows.mT @ rows, 4)
    close(root @ root.mT, ((fisher / fisher[0].diag().mean() + identity) / 2).inverse())
    close(algebra.output_root(0 * fisher, 4)[0], identity)


@pytest.mark.parametrize("count", [2, 16])
@pytest.mark.parametrize("scale", [1, 1e4])
def test_constant_duplicated_and_dead_inputs_leave_it_definite_in_float32(count, scale):
    torch.manual_seed(0)
    root, means = torch.eye(6)[None].clone(), torch.zeros(1, 1, 6)
    for step in range(2000):
        free = torch.randn(count, 2)
        rows = torch.cat([free, free[:, :1], torch.ones(count, 2), torch.zeros(count, 1)], 1)
        algebra.condition(root, scale * rows[None], torch.zeros(count, 1), None)
        if step % 100 == 99:
            algebra.forget(root, means, 0.9, 1.0)
    roots = torch.linalg.svdvals(root[0].double())
    assert roots.min() > 0
    # The three directions that no row has touched are still as wide as the prior.
    torch.testing.assert_close(roots[:3], torch.ones_like(roots[:3]), rtol=0.05, atol=0)


@given(st.integers(1, 200_000), st.integers(1, 5000))
def test_blocks_cover_a_side_within_the_stated_memory(width, other):
    blocks, size = block_shape(width, other)
    assert width <= blocks * size < width + blocks
    assert width * size <= max(1024**2, 4 * width * other)
