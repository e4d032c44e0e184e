"""The bridges to torch's optimizers and to Pyro, under those libraries' own utilities."""

import copy

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO
from torch import nn
from torch.distributed.checkpoint import state_dict as distributed

from bayesfly import fit_stream, models
from bayesfly.inference import MESUOptimizer, to_pyro
from tests.helpers import assert_same, blobs, differs, mlp, weights

X, Y = map(torch.tensor, blobs(12))
USUAL = {"reduction": "mean", "batch_size": 12}


def network():
    torch.manual_seed(0)
    return models.bayesianize(nn.Sequential(nn.Linear(5, 4), nn.LayerNorm(4), nn.Linear(4, 3)))


def step(model, optimizer, seed=0):
    torch.manual_seed(seed)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(X), Y).backward()
    optimizer.step()


@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch's optimizers take no names yet")
@pytest.mark.parametrize("build", [network, mlp])
def test_named_parameters_are_taken_and_each_has_a_state(build):
    named, bare = build(), build()
    optimizer = MESUOptimizer(named.named_parameters(), **USUAL)
    step(named, optimizer)
    step(bare, MESUOptimizer(bare, **USUAL))
    assert_same(named, bare)
    stored = optimizer.state_dict()
    assert stored["param_groups"][0]["param_names"] == list(dict(named.named_parameters()))
    assert sorted(stored["state"]) == stored["param_groups"][0]["params"]
    assert all(torch.is_tensor(v) for state in stored["state"].values() for v in state.values())


def test_torchs_distributed_state_dicts_resume_it():
    model = network()
    optimizer = MESUOptimizer(model, N=5, **USUAL)
    step(model, optimizer)
    twin = copy.deepcopy(model)
    resumed = MESUOptimizer(twin, N=5, **USUAL)
    stored = copy.deepcopy(distributed.get_optimizer_state_dict(model, optimizer))
    distributed.set_optimizer_state_dict(twin, resumed, stored)  # it takes a step at lr=0 first
    step(model, optimizer, 1)
    step(twin, resumed, 1)
    assert_same(model, twin)


def test_a_state_dict_from_before_the_adaptive_step_keeps_the_papers():
    model, twin = network(), network()
    stored = MESUOptimizer(model, lr_plain=0.01, **USUAL).state_dict()
    for key in ("adaptive", "temperature", "betas"):
        del stored["param_groups"][0][key]
    stored["state"] = {0: {"step": 3}}
    optimizer = MESUOptimizer(model, **USUAL)
    optimizer.load_state_dict(stored)
    step(model, optimizer)
    step(twin, MESUOptimizer(twin, adaptive=False, **USUAL))
    assert_same(model, twin)


def test_schedulers_scale_the_adaptive_step_and_groups_carry_labels():
    moves = []
    for lr in (1.0, 0.25, torch.tensor(0.0)):
        model, start = network(), models.to_deterministic(network())
        step(model, MESUOptimizer([{"params": model, "role": "all"}], lr=lr, **USUAL))
        pairs = zip(models.to_deterministic(model).parameters(), start.parameters(), strict=True)
        moves.append(torch.cat([(new - old).flatten() for new, old in pairs]))
    torch.testing.assert_close(moves[1], moves[0] / 4, atol=1e-6, rtol=0)
    assert moves[0].all() and not moves[2].any()
    optimizer = MESUOptimizer(model, **USUAL)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=4)
    for _ in range(3):
        step(model, optimizer)
        cycle.step()
    assert differs(model, network())
    for key in ("sigma_mx", "weight_decay"):
        with pytest.raises(ValueError, match=f"unknown option '{key}'"):
            MESUOptimizer([{"params": model, key: 0.1}], **USUAL)


@pytest.mark.parametrize("regression", [False, True])
def test_pyro_predicts_in_parallel_from_numpy(regression):
    model, x = mlp(), X.numpy().astype(np.float64)
    if regression:
        fit_stream(model, (x, x[:, :3]), likelihood="gaussian")
    pyro_model, guide = to_pyro(model)
    draws = Predictive(guide, num_samples=4)(x)
    serial, parallel = (Predictive(pyro_model, draws, parallel=p)(x) for p in (False, True))
    assert serial["y"].shape == parallel["y"].shape == ((4, 12, 3) if regression else (4, 12))
    torch.testing.assert_close(serial["output"], parallel["output"])
    guided = Predictive(pyro_model, guide=guide, num_samples=4, parallel=True)(x)
    assert guided["output"].shape == serial["output"].shape and guided["output"].std(0).all()


def test_pyro_takes_vectorised_particles_and_a_rate_for_each_parameter():
    model = mlp()
    export, before = to_pyro(model), weights(model)
    serial, vectorised = (Trace_ELBO(300, vectorize_particles=v) for v in (False, True))
    expected = serial.loss(*export, X, Y)
    assert vectorised.loss(*export, X.numpy(), Y.numpy()) == pytest.approx(expected, rel=0.02)
    optimizer = pyro.optim.Adam(lambda name: {"lr": 0.1 if name == "2.weight.mu" else 0.0})
    SVI(*export, optimizer, Trace_ELBO(3, vectorize_particles=True)).step(X, Y)
    export.guide.write_to(model)
    moved = [k for k, v in model.state_dict().items() if not torch.allclose(v, before[k])]
    assert moved == ["2.posterior.weight.mu"]
    assert len(optimizer.get_state()) == 8 and not pyro.get_param_store()
