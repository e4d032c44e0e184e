"""The prediction kernel against torch, for any rows and threads."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bayesfly
from bayesfly import models
from tests.helpers import blobs, on_threads


@pytest.mark.parametrize("kind", ["network", "fly"])
def test_a_prediction_depends_neither_on_threads_nor_on_other_rows(kind):
    x, y = blobs(211, 200)
    model = models.FlyModel(200, 3) if kind == "fly" else models.BayesianMLP([200, 300, 40, 3])
    bayesfly.fit_stream(model, (x[:20], y[:20]))
    whole = bayesfly.predict(model, x)
    shared = on_threads(3, lambda: bayesfly.predict(model, x))
    for name in ("probs", "epistemic"):
        np.testing.assert_array_equal(getattr(shared, name), getattr(whole, name))
        for part in (slice(7, 8), slice(100, 103), slice(150, 211)):
            alone = bayesfly.predict(model, x[part])
            np.testing.assert_array_equal(getattr(alone, name), getattr(whole, name)[part])


@given(
    sizes=st.lists(st.integers(2, 40), min_size=2, max_size=4),
    rows=st.integers(1, 70),
    samples=st.sampled_from([1, 3, 10, 32, 45]),
    bias=st.booleans(),
    coded=st.booleans(),
)
def test_the_prediction_kernel_makes_the_draws_of_torch(sizes, rows, samples, bias, coded):
    model = models.BayesianMLP(sizes, bias=bias, seed=rows, init="deep")
    if coded:
        model = nn.Sequential(models.FlyExpansion(sizes[0], sizes[0], 2, 0.5, seed=0), model)
    x = np.random.default_rng(rows).standard_normal((rows, sizes[0]), np.float32)
    fused = bayesfly.predict(model, x, samples, seed=1)
    plain = bayesfly.predict(model.double(), x, samples, seed=1)  # which no kernel reads
    np.testing.assert_allclose(fused.probs, plain.probs, atol=1e-5)
    np.testing.assert_allclose(fused.epistemic, plain.epistemic, atol=1e-5)


def test_an_overflow_in_a_hidden_layer_is_reported_for_its_row():
    model, x = models.BayesianMLP([2, 5, 2], seed=0), np.ones((40, 2))
    with torch.no_grad():
        next(model.children()).posterior.weight.mu.copy_(torch.tensor([1e30, -1e30]))
    x[35] = 1e14, 0
    with pytest.raises(ValueError, match=r"index 35\) overflows"):
        bayesfly.predict(model, x)
