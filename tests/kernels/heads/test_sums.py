"""Both routes to the sum of outer products, against dense algebra."""

import itertools
from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bayesfly.kernels.heads import sums
from tests.helpers import on_threads, random_codes


@given(st.integers(1, 250), st.integers(1, 330), st.floats(0, 1), st.integers(1, 3))
def test_both_routes_give_the_same_sums_for_any_cut_and_thread_count(rows, width, share, threads):
    rng = np.random.default_rng(rows)
    code, weights = random_codes(rng, rows, width, max(1, int(share * width))), rng.random(rows)
    scattered, panelled = np.zeros((2, width * (width + 1) // 2))
    sums.by_scattering(scattered, width, code.cells, code.values, weights, 0)
    routes = itertools.cycle([sums.by_panels, sums.by_scattering])
    for part, route in zip(np.array_split(np.arange(rows), min(rows, 3)), routes, strict=False):
        given = code.cells[part], code.values[part], weights[part]
        on_threads(threads, partial(route, panelled, width, *given, 1e6))
    np.testing.assert_array_equal(panelled, scattered)
    z = code.dense(width).astype(float)
    np.testing.assert_allclose(scattered, (z.T * weights @ z)[np.tril_indices(width)], atol=1e-11)
