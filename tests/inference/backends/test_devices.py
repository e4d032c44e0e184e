"""What can be checked of other devices without one: their refusals are simulated."""

import numpy as np
import pytest
import torch
import torch._dynamo  # dispatch modes load it, which has to happen before anything is patched
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from bayesfly import Learner, data, fit_stream, models
from bayesfly.common import checks
from bayesfly.inference import MESUOptimizer
from tests.helpers import HEADS, RULES, blobs, fly, mlp

X, Y = blobs(8)
DEVICE = torch.device("meta")


class OnDevice(torch.Tensor):
    """Claims to be on another device, and keeps its values on the CPU."""

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("this device has no float64")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        new = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        new.held = values
        return new

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("used outside the simulation")

    def numpy(self, *, force=False):
        return self.held.detach().numpy().copy()

    def tolist(self):
        return self.held.tolist()


class WithoutFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        there = any(isinstance(leaf, OnDevice) for leaf in tree_leaves((args, kwargs)))
        if kwargs.get("device") is not None:
            there, kwargs["device"] = kwargs["device"] == DEVICE, torch.device("cpu")
        inner, options = tree_map(
            lambda t: t.held if isinstance(t, OnDevice) else t, (args, kwargs)
        )
        result = func(*inner, **options)
        if func._schema.is_mutable and isinstance(result, torch.Tensor):
            return args[0]
        return tree_map(lambda t: OnDevice(t) if there and torch.is_tensor(t) else t, result)


@pytest.fixture
def device(monkeypatch):
    """It stands in for MPS, so the library is told what it knows of MPS."""
    widest, generator = checks.widest_float, torch.Generator
    assert widest(torch.device("mps")) == torch.float32
    monkeypatch.setattr(
        checks, "widest_float", lambda d: torch.float32 if d == DEVICE else widest(d)
    )
    monkeypatch.setattr(torch, "Generator", lambda device="cpu": generator())
    monkeypatch.setattr(torch.amp.autocast_mode, "is_autocast_available", lambda kind: True)
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda kind, **options: autocast("cpu", **options))
    with WithoutFloat64():
        yield DEVICE


def test_the_simulation_refuses_float64(device):
    assert (torch.ones(2).to(device) + 1).cpu().tolist() == [2, 2]
    with pytest.raises(TypeError, match="no float64"):
        torch.ones(2).to(device).double()


@pytest.mark.parametrize("rule", RULES)
def test_no_rule_makes_float64_on_the_device(rule, device):
    learner = Learner(mlp().to(device), rule, batch_size=2, **RULES[rule])
    learner.fit(data.Scenario([((X, Y), (X, Y))]))
    assert np.isfinite(learner.predict(X).probs).all() and learner.steps == 4


@pytest.mark.parametrize("head", HEADS)
def test_no_head_makes_float64_on_the_device(head, device):
    result = fit_stream(fly(head).to(device), (X, Y), N=5)
    assert np.mean(result.learner.predict(X).labels == Y) > 0.6


def test_nor_do_regression_converted_networks_and_optimizers(device, tmp_path):
    network = nn.Sequential(nn.Linear(5, 4), nn.LayerNorm(4), nn.Linear(4, 2))
    model = models.bayesianize(network).to(device)
    result = fit_stream(model, (X, X[:, :2]), likelihood="gaussian", N=5, batch_size=2)
    assert np.isfinite(result.learner.predict(X).interval(0.9)).all()
    before = model[0].weight.detach().cpu().clone()
    optimizer = MESUOptimizer(model, reduction="sum", batch_size=8, N=5)
    model(torch.tensor(X).to(device)).sum().backward()
    optimizer.step()
    assert not torch.equal(model[0].weight.cpu(), before)
    model(torch.tensor(X * np.nan).to(device)).sum().backward()
    with pytest.raises(ValueError, match="NaN"):
        optimizer.step()


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(1, 4, 2, dropout=0.5, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.out(self.lstm(x[..., None])[0][:, -1])


@pytest.mark.parametrize("rule", ["mesu", "ewc"])
def test_an_lstm_in_evaluation_mode_is_called_as_cudnn_needs(rule, monkeypatch):
    lstm, seen = torch._VF.lstm, set()

    def watched(x, state, weights, bias, layers, dropout, training, *rest):
        if torch.is_grad_enabled():
            seen.add((training, dropout))
        return lstm(x, state, weights, bias, layers, dropout, training, *rest)

    monkeypatch.setitem(vars(torch._VF), "lstm", watched)
    model = models.bayesianize(Reader(), kinds="recurrent").eval()
    fit_stream(model, data.Scenario([(X, Y)]), rule, batch_size=4)
    assert seen == {(True, 0.0)} and not model.lstm.training and model.lstm.dropout == 0.5


@pytest.mark.skipif(
    not hasattr(torch.backends.cudnn, "conv"), reason="this torch has no such flags"
)
def test_ewc_runs_whatever_cudnns_precision_flags_are():
    flags = torch.backends.cudnn.conv
    before, flags.fp32_precision = flags.fp32_precision, "ieee"
    try:
        learner = Learner(nn.Sequential(nn.Linear(5, 3), nn.LayerNorm(3)), "ewc", batch_size=4)
        learner.fit(data.Scenario([(X, Y)]))
        assert learner.tasks == 1 and flags.fp32_precision == "ieee"
    finally:
        flags.fp32_precision = before
