"""The kernels give the same results on any number of threads, and on narrower vectors."""

import json
import os
import platform

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bayesfly
from bayesfly import models
from bayesfly.kernels.network import by_cell, worker_pool
from bayesfly.models.codes import encoder_for
from tests.helpers import assert_same, blobs, fly, python

ANSWERS = """
import numpy as np, bayesfly
from bayesfly.kernels.compiler.simd import WIDE
x, y = np.random.default_rng(0).standard_normal((70, 203), "f4"), np.arange(70) % 3
network = bayesfly.models.BayesianMLP([203, 29, 3], bias=True, seed=0)
fly = bayesfly.models.FlyModel(203, 3, kenyon_cells=1001, seed=0)
found = [bayesfly.predict(m, rows, seed=0).total for m in (network, fly) for rows in (x, x[0])]
exact = np.concatenate(found).tolist()
bayesfly.fit_stream(network, (x, y), seed=0)
trained = bayesfly.predict(network, x, seed=0).total.tolist()
"""


def on_threads(count, work):
    torch.set_num_threads(count)
    try:
        return work()
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("rule", "batch"), [("mesu", 1), ("mesu", 7), ("l2-init", 1), ("ewc-stream", 7)]
)
def test_wide_layers_learn_the_same_on_three_threads(rule, batch, monkeypatch):
    sizes, run = [], worker_pool.run
    monkeypatch.setattr(
        worker_pool, "run", lambda main, size: sizes.append(size) or run(main, size)
    )
    options = {"N": 3000} if rule == "mesu" else {}

    def trained():
        model = models.BayesianMLP([301, 403, 257, 3], bias=True, seed=0, init="deep")
        stream = blobs(140, 301)
        bayesfly.fit_stream(
            model, stream, rule, batch_size=batch, engine="fused", seed=0, **options
        )
        return model

    assert_same(on_threads(3, trained), trained())
    assert sizes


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


@pytest.mark.parametrize("weights", ["binary", "signed", "normal"])
@pytest.mark.parametrize(("features", "degree"), [(31, 31), (784, 40), (3000, 7), (40_000, 5)])
def test_a_row_has_the_layers_code_alone_and_in_any_block(weights, features, degree):
    layer = models.FlyExpansion(features, 3001, degree, 0.03, weights=weights, offset=True, seed=0)
    x = np.random.default_rng(0).standard_normal((39, features), np.float32)
    x[1], x[2], x[3], x[4, 0] = 0, 1, x[3] * 1e14, 1e9
    expected = [part.numpy() for part in layer.encode(torch.tensor(x))]
    for size in (1, 2, 5, 33):
        parts = [encoder_for(layer).encode(x[at : at + size]) for at in range(0, len(x), size)]
        for found, wanted in zip(zip(*parts, strict=True), expected, strict=True):
            np.testing.assert_array_equal(np.concatenate(found), wanted)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 CPU")
def test_avx2_answers_as_avx512_does():
    exec(ANSWERS, native := {})
    if native["WIDE"] == 8:
        pytest.skip("this CPU has no AVX-512")
    settings = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "+avx2"}
    printed = python("-c", f"{ANSWERS}print([WIDE, exact, trained])", env=os.environ | settings)
    lanes, exact, trained = json.loads(printed)
    assert (lanes, exact) == (8, native["exact"])
    np.testing.assert_allclose(trained, native["trained"], atol=1e-4)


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
