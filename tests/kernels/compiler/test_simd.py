"""Traced code computes what Python does, on vectors of any width."""

import json
import os
import platform

import numba
import numpy as np
import pytest

from bayesfly.kernels.compiler.tracing import traced
from tests.helpers import python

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


def arithmetic(a, b):
    """Every operator that a rule of one's own may use."""
    numbers = a + b, 2 - a, a * b, 3 / b, -a, +a, abs(a), a**3, abs(a) ** b, 2**a
    return (*numbers, a // b, 7 // b, a % b, 7 % b, (a < b) * a, ((a >= b) | ~(a != 0)) * b)


def test_operators_follow_numpy_on_whole_vectors_and_on_the_tail(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    @traced
    def apply(code, a, b, out):
        for span in code.spans(a.shape[0]):
            for row, value in enumerate(arithmetic(a[span], b[span])):
                (out + row * out.shape[1])[span] = value

    a, b = 3 * np.random.default_rng(0).standard_normal((2, 19), np.float32)
    expected = np.array(arithmetic(a, b))
    out = np.zeros((len(expected), 24), np.float32)
    apply(a, b, out)
    np.testing.assert_allclose(out[:, :19], expected, rtol=1e-5, atol=1e-6)
    assert not out[:, 19:].any()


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
