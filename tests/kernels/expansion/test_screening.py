import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesfly.models import FlyExpansion, codes
from bayesfly.models.codes import compiled_search
from bayesfly.models.expansion import Code


def encode(layer, x, fused=True):
    return Code(*codes.encode(layer, x, fused))


def dense_oracle(layer, x):
    """Whole-number inputs make these float64 sums exact, and full of ties."""
    matrix = np.zeros((layer.kenyon_cells, layer.in_features))
    strengths = 1 if layer.strengths is None else layer.strengths.numpy()
    np.put_along_axis(matrix, layer.indices.numpy().astype(int), strengths, axis=1)
    sums = x @ matrix.T + (0 if layer.offsets is None else layer.offsets.numpy())
    cells = np.sort(np.argsort(-sums, axis=1, kind="stable")[:, : layer.active_cells], axis=1)
    return cells, np.take_along_axis(sums, cells, axis=1)


@settings(max_examples=60)
@given(
    features=st.integers(1, 200),
    cells=st.integers(1, 900),
    level=st.sampled_from([0.002, 0.02, 0.3, 1.0]),
    weights=st.sampled_from(["binary", "signed", "normal"]),
    offset=st.booleans(),
    rows=st.integers(1, 35),
    seed=st.integers(0, 99),
)
def test_both_engines_give_the_dense_code_ties_included(
    features, cells, level, weights, offset, rows, seed
):
    rng = np.random.default_rng(seed)
    layer = FlyExpansion(
        features,
        cells,
        rng.integers(1, features + 1),
        level,
        weights=weights,
        offset=offset,
        seed=seed,
    )
    x = rng.integers(-2, 3, (rows, features)).astype(np.float32)
    x[0] = 0
    expected_cells, expected_values = dense_oracle(layer, x)
    for fused in (True, False):
        found = encode(layer, x, fused)
        np.testing.assert_array_equal(found.cells, expected_cells)
        np.testing.assert_allclose(found.values, expected_values, atol=1e-4)


@pytest.mark.parametrize("weights", ["binary", "signed", "normal"])
@pytest.mark.parametrize("features", [784, 9000])
def test_screening_is_exact_on_any_scale_and_thread_count(weights, features):
    rng = np.random.default_rng(0)
    layer = FlyExpansion(
        features, 20_001, 40, 0.005, weights=weights, subtract_kth=True, unit_length=True, seed=0
    )
    x = rng.standard_normal((70, features)) * np.geomspace(1e-15, 1e14, 70)[:, None]
    x[1], x[2, 5], x[3] = 1, 1e6, 1000 + 1e-3 * rng.standard_normal(features)
    torch.set_num_threads(2)
    try:
        fused = encode(layer, x.astype(np.float32))
    finally:
        torch.set_num_threads(1)
    expected = encode(layer, x.astype(np.float32), fused=False)
    np.testing.assert_array_equal(fused.cells, expected.cells)
    np.testing.assert_allclose(fused.values, expected.values, atol=1e-6)


@pytest.mark.parametrize("weights", ["binary", "signed"])
@pytest.mark.parametrize("level", [0.0001, 0.005, 0.05])
def test_a_single_row_gets_its_blocks_code_however_it_is_held(weights, level):
    layer = FlyExpansion(784, 20_001, 40, level, weights=weights, seed=0)
    x = np.random.default_rng(0).standard_normal((40, 784), np.float32)
    expected = encode(layer, x, fused=False).cells
    read_only = np.frombuffer(x.tobytes(), np.float32).reshape(x.shape)
    for held in (x, np.asfortranarray(x), x.astype(np.float64), read_only):
        found = [encode(layer, row[None]).cells[0] for row in held]
        np.testing.assert_array_equal(found, expected)


def test_the_encoder_follows_a_loaded_wiring():
    layer, other = (FlyExpansion(9, 100, 3, 0.1, seed=seed) for seed in range(2))
    x = np.random.default_rng(0).random((4, 9), dtype=np.float32)
    encode(layer, x)
    layer.load_state_dict(other.state_dict())
    np.testing.assert_array_equal(encode(layer, x).cells, other.encode(torch.tensor(x))[0])


@pytest.mark.parametrize("scale", [1.0, 1e20])
def test_an_expansion_inside_a_model_gives_the_same_code_and_gradient(scale):
    layer = FlyExpansion(9, 300, 3, 0.1, weights="signed", subtract_kth=True, unit_length=True)
    x = (scale * torch.randn(9, 20)).T.requires_grad_()
    with compiled_search():
        fused = layer(x)
    plain = layer(x)
    assert torch.equal(fused, plain)
    assert torch.equal(*(torch.autograd.grad(code.sum(), x)[0] for code in (fused, plain)))


@pytest.mark.parametrize("weights", ["binary", "signed", "normal"])
@pytest.mark.parametrize(("features", "degree"), [(31, 31), (784, 40), (3000, 7), (40_000, 5)])
def test_a_row_has_the_layers_code_alone_and_in_any_block(weights, features, degree):
    layer = FlyExpansion(features, 3001, degree, 0.03, weights=weights, offset=True, seed=0)
    x = np.random.default_rng(0).standard_normal((39, features), np.float32)
    x[1], x[2], x[3], x[4, 0] = 0, 1, x[3] * 1e14, 1e9
    expected = [part.numpy() for part in layer.encode(torch.tensor(x))]
    for size in (1, 2, 5, 33):
        parts = [
            codes.encoder_for(layer).encode(x[at : at + size]) for at in range(0, len(x), size)
        ]
        for found, wanted in zip(zip(*parts, strict=True), expected, strict=True):
            np.testing.assert_array_equal(np.concatenate(found), wanted)
