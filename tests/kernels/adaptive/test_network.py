"""The network readout, against autograd and dense algebra."""

import numba
import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from bayesfly.kernels.adaptive import network, storage, vectors
from bayesfly.kernels.adaptive.state import KNOTS, NETWORK_GRADIENTS, NETWORK_OUTPUTS

read = numba.njit(lambda *given: network.read(*given))
step = numba.njit(lambda *given: network.step(*given))
shrink = numba.njit(lambda *given: vectors.shrink(*given))


def forward(first, second, last, embeddings, relevance, x, category):
    """Three numbers, with one column of categories."""

    def activate(z):
        return torch.cat([((z + (z * z + 0.09).sqrt() - 0.3) / 2)[:-1], torch.ones(1)])

    z = first[0] + relevance[1] * embeddings[3 * KNOTS + category]
    for i, value in enumerate(x):
        knots = [np.interp(value, np.linspace(-3, 3, KNOTS), one) for one in np.eye(KNOTS)]
        own = torch.tensor(knots).float() @ embeddings[i * KNOTS : (i + 1) * KNOTS]
        z = z + relevance[i - 3] * (value * first[1 + i] + own)
    return last @ activate(activate(z) @ second)


@given(seed=st.integers(0, 999))
def test_outputs_and_the_first_step_follow_autograd(seed):
    rng, net = np.random.default_rng(seed), storage.fresh_network(1, 3, 4, 2)
    rows, work = storage.blank_rows(1, 3, 1, 1, 1), storage.network_work_for(net, 1)
    net.embeddings[:] = 0.3 * rng.standard_normal(net.embeddings.shape)
    rows.inputs[:], rows.categories[:], rows.amounts[:] = rng.uniform(-4, 4, 3), 2, 1
    parts = [array[0] for array in (*net[:4], net.relevance[:, 0])]
    before = [torch.tensor(part, dtype=torch.float32, requires_grad=True) for part in parts]
    outputs = forward(*before, rows.inputs[0].tolist(), 2)
    read(net, 0, 1, rows, 0, 2, work)
    np.testing.assert_allclose(work.outputs[NETWORK_OUTPUTS], outputs.detach(), atol=1e-4)

    slope = work.outputs[NETWORK_GRADIENTS] = rng.standard_normal(2)
    gradients = torch.autograd.grad(outputs @ torch.tensor(slope).float(), before)
    step(net, 0, 2, 1.0, 0.5, 1.0, 0.0, True, work)
    # Under the prior, each of the four tables moves along its gradient.
    for new, old, gradient in zip(parts[:4], before, gradients, strict=False):
        moved = (torch.tensor(new) - old.detach()).flatten()
        assert torch.cosine_similarity(moved, gradient.flatten(), 0) > 0.999


@given(seed=st.integers(0, 999))
def test_shrinking_adds_the_rows_precision(seed):
    rng, covariance = np.random.default_rng(seed), np.eye(32, dtype=np.float32)
    rows = rng.standard_normal((20, 32)).astype(np.float32)
    for row in rows:
        gain = covariance @ row
        shrink(covariance, 0, gain, float(1 + row @ gain) ** -0.5, 0.0)
    np.testing.assert_allclose(covariance, np.linalg.inv(np.eye(32) + rows.T @ rows), atol=1e-4)
