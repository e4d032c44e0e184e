import os
import threading

import pytest
import torch

from bayesfly.common.threads import share
from tests.helpers import python

FORK = """
import os, signal, numpy as np, torch, bayesfly
from bayesfly import models
torch.set_num_threads(2)
x, y = np.random.default_rng(0).standard_normal((300, 784), "f4"), np.arange(300) % 10
fused = [models.FlyModel(784, 10, kenyon_cells=9000), models.BayesianMLP([784, 200, 10])]
other = torch.nn.Sequential(models.BayesianMLP([784, 200, 10]), torch.nn.Tanh())
for model in fused:
    bayesfly.fit_stream(model, (x[:20], y[:20]))
before = [bayesfly.predict(model, x, 4).probs for model in (*fused, other)]
if not os.fork():
    signal.alarm(120)
    for model, probs in zip(fused, before):
        assert np.array_equal(bayesfly.predict(model, x, 4).probs, probs)
    torch.set_num_threads(1)
    assert np.allclose(bayesfly.predict(other, x, 4).probs, before[-1], atol=1e-5)
    assert bayesfly.fit_stream(fused[1], (x, y)).steps == 300
    os._exit(0)
print(os.wait()[1])
"""


OUTLIVING = """
import threading, torch
from bayesfly.common.threads import share
torch.set_num_threads(2)
def serve():
    threading.main_thread().join()
    print(sum(share(lambda part: part.stop - part.start, 100, 1e6)))
threading.Thread(target=serve).start()
"""


@pytest.fixture
def three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


def test_slices_cover_the_rows_in_order_each_on_its_own_thread(three_threads):
    everyone = threading.Barrier(3, timeout=60)

    def work(part):
        everyone.wait()
        return part.start, part.stop, len(share(str, 100, 1e6))

    assert share(work, 70, 1e6, multiple=16) == [(0, 16, 1), (16, 48, 1), (48, 70, 1)]
    assert share(lambda part: part, 70, 1) == [slice(0, 70)]


def test_the_earliest_failure_is_raised_and_no_thread_is_left(three_threads):
    def work(part):
        if part.start:
            raise ValueError(f"from {part.start}")

    before = threading.active_count()
    with pytest.raises(ValueError, match="from 3"):
        share(work, 9, 1e6)
    assert threading.active_count() == before


def test_a_thread_that_outlives_the_main_one_is_still_served():
    assert python("-c", OUTLIVING).split() == ["100"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_after_threads_goes_on():
    assert python("-c", FORK).split() == ["0"]
