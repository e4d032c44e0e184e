import os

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
