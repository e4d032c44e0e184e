import warnings

import numpy as np
import pytest
import torch
from torch import nn

import bayesfly
from bayesfly import data, fit_stream, models
from bayesfly.common.batch import Batch
from bayesfly.inference.backends.base import Steps
from tests.helpers import HEADS, RULES, blobs, fly, mlp
from tests.models.heads.test_on_device import CASES, assert_alike, lifetime

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_learns(rule):
    result = fit_stream(mlp().cuda(), data.Scenario([(blobs(200), blobs())]), rule, **RULES[rule])
    assert result.engine == "autograd" and result.accuracy_matrix[0, 0] > 0.9


@pytest.mark.parametrize("head", HEADS)
def test_every_head_learns_and_loads_on_the_cpu(head, tmp_path):
    x, y = blobs(200)
    fit_stream(fly(head).cuda(), (x, y)).learner.save(tmp_path / "file")
    assert np.mean(bayesfly.load(tmp_path / "file").predict(x).labels == y) > 0.9


@pytest.mark.parametrize(("head", "real", "options"), CASES)
def test_the_conjugate_heads_work_on_the_device_as_on_the_host(head, real, options):
    assert any(sums.is_cuda for sums in fly(head).cuda().head.buffers())
    assert_alike(*(lifetime(head, real, device, **options) for device in ("cuda", "cpu")))


def test_codes_equal_the_cpus_ties_included():
    layer, x = (
        models.FlyExpansion(50, 2000, 6, 0.01, weights="signed"),
        torch.randint(3, (64, 50)).float(),
    )
    assert torch.equal(layer(x), layer.cuda()(x.cuda()).cpu())


def test_synchronisations_do_not_grow_with_the_steps():
    learner = bayesfly.Learner(nn.Sequential(nn.BatchNorm1d(5), *mlp()).cuda(), N=10)
    learner.fit(blobs(8), batch_size=4)
    backend, counts = learner._chosen[4], []
    torch.cuda.set_sync_debug_mode("warn")
    try:
        for rows in (8, 80):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                backend.learn(Batch(*blobs(rows)), Steps(4, np.empty((rows // 4, 2))))
            counts.append(len(caught))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert counts[1] <= counts[0]
