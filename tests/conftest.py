import os

import numpy as np
import pytest
import torch
from hypothesis import settings

os.environ["MPLBACKEND"] = "Agg"
os.environ["SCIPY_ARRAY_API"] = "1"  # without it scikit-learn skips one of its checks
os.environ["OMP_NUM_THREADS"] = "1"  # for child processes: on a busy machine their threads stall
os.environ.pop("BAYESFLY_DATA", None)
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["fused", "autograd"])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def mnist():
    from bayesfly import data

    return data.load("mnist", sample=True)


@pytest.fixture(scope="session")
def fashion():
    from bayesfly import data

    return data.load("fashion-mnist", sample=True).test[0]


@pytest.fixture(scope="session")
def fused_noise():
    import numba

    from bayesfly.kernels.compiler.tracing import inner
    from bayesfly.kernels.network import maths

    fill_normal = inner(maths.fill_normal)

    @numba.njit
    def fill(out, count, seed, step):
        fill_normal(out, count, seed, step)

    def draw(count, seed, step):
        out = np.zeros(count + 16, np.float32)
        fill(out, count, seed, step)
        return out[:count]

    return draw


@pytest.fixture
def shared_noise(monkeypatch, fused_noise):
    """Make the autograd backend draw the compiled one's noise. Returns that noise, by layer."""
    from bayesfly.inference import step_seed
    from bayesfly.inference.backends.autograd import AutogradBackend
    from bayesfly.kernels.memory import padded

    def by_layer(seed, step, batch, samples, widths):
        sizes = [batch * samples * padded(width) for width in widths]
        parts = np.split(fused_noise(sum(sizes), seed, step), np.cumsum(sizes)[:-1])
        shaped = (part.reshape(batch, samples, -1).swapaxes(0, 1) for part in parts)
        return [part[..., :width] for part, width in zip(shaped, widths, strict=True)]

    def noise(self, mean):
        widths = [layer.module.out_features for layer in self.binding.model.structure.stack.layers]
        if not getattr(self, "waiting", None):  # the backend has just keyed torch on the step
            step = torch.initial_seed() - step_seed(self.binding.seed, 0)
            self.waiting = by_layer(
                self.binding.seed, step, mean.shape[-2], self.binding.samples, widths
            )
        return torch.from_numpy(self.waiting.pop(0))

    monkeypatch.setattr(AutogradBackend, "_noise", noise)
    return by_layer
