"""What no draw changes runs once, and the answers are those of running everything each time."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

from bayesfly import fit_stream, models, predict
from bayesfly.inference.prepared.activation_cache import ActivationCache, extra_pass
from tests.helpers import assert_same, blobs

X, Y = blobs(12)


def count_calls(*layers):
    calls = []
    for layer in layers:
        layer.register_forward_hook(lambda layer, inputs, output: calls.append(layer))
    return calls


@pytest.mark.parametrize("frozen", [False, True])
def test_the_trunk_of_a_resnet_runs_once(frozen):
    network = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 3).eval()
    network.layer4, network.fc = nn.Conv2d(256, 4, 1), nn.Linear(4, 3)
    network.requires_grad_(not frozen)
    for part in (network.layer4, network.fc):
        part.requires_grad_()
    model = models.bayesianize(network, include=["layer4", "fc"])
    calls = count_calls(model.conv1, model.relu, model.layer3[0].conv2)
    x = torch.randn(4, 3, 20, 20)  # so large that ood_score reads features, in one more pass
    assert predict(model, x, samples=8).epistemic.min() > 0
    fit_stream(
        model, (x, torch.arange(4) % 3), batch_size=4, samples=2, epochs=4
    )  # meets the shapes
    for act, passes in (
        (lambda: predict(model, x, samples=8), 1),
        (lambda: fit_stream(model, (x, Y[:4]), batch_size=4, samples=8), 1 if frozen else 9),
    ):
        calls.clear()
        act()
        assert len(calls) == 3 * passes


class Awkward(nn.Module):
    """In-place work, a part that is used twice, a second tower, and a hook that it reads."""

    def __init__(self):
        super().__init__()
        self.shared, self.tower, self.after = (nn.Linear(5, 5).requires_grad_(False) for _ in "abc")
        self.tapped = nn.Sequential(nn.Linear(5, 5), nn.Tanh()).requires_grad_(False)
        self.relu, self.drop = nn.ReLU(inplace=True), nn.Dropout(0.3)
        self.middle, self.out = nn.Linear(5, 5), nn.Linear(5, 3)
        self.seen = []
        self.tapped[0].register_forward_hook(self.keep)

    def keep(self, layer, inputs, output):
        self.seen.append(output)

    def forward(self, x):
        h = self.shared(self.shared(x))
        self.relu(h)
        h += self.tapped(x)
        h = self.middle(self.drop(h) + self.seen.pop())
        return self.out(self.after(h) + self.shared(h) + self.tower(x))


def test_skipping_changes_no_result(monkeypatch):
    model, found = models.bayesianize(Awkward()), []
    for skipping in (True, False):
        twin = copy.deepcopy(model)
        if not skipping:
            monkeypatch.setattr(ActivationCache, "_is_fixed", lambda self, module: False)
        fit_stream(twin, (X, Y), batch_size=4, samples=3, seed=0)
        pickle.dumps(twin)
        assert not any("_call_impl" in vars(module) for module in twin.modules())
        calls = count_calls(twin.tower, twin.after)
        predict(twin, X, 1)  # the first call also tries the shapes
        calls.clear()
        found.append((twin, predict(twin, X, 5, seed=0).probs))
        assert (calls.count(twin.tower), calls.count(twin.after)) == (1 if skipping else 5, 5)
    assert_same(found[0][0], found[1][0])
    np.testing.assert_array_equal(found[0][1], found[1][1])


def test_an_extra_pass_shares_the_trunk_and_sees_the_weights_before_the_step():
    network = nn.Sequential(nn.Linear(5, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 3))
    model = models.bayesianize(network).eval()
    calls, seen = count_calls(model[0]), []
    predict(model, X, 1)
    calls.clear()
    with extra_pass(lambda: seen.append(model(torch.tensor(X)))):
        fit_stream(model, (X, Y), batch_size=12)
    assert len(calls) == 1
    torch.testing.assert_close(seen, [network(torch.tensor(X))])


def test_a_trunk_that_is_random_on_purpose_stays_random():
    class Noisy(nn.Linear):
        def forward(self, x):
            return nn.functional.dropout(super().forward(x), training=True)

    model = models.bayesianize(nn.Sequential(Noisy(5, 8), nn.Linear(8, 3)), sigma=1e-9)
    assert predict(model, X).epistemic.min() > 1e-4


@pytest.mark.parametrize("rule", ["mesu", "ewc-stream"])
def test_a_network_that_starts_in_place_equals_its_twin(rule):
    twins = []
    for inplace in (False, True):
        torch.manual_seed(0)
        layers = nn.LeakyReLU(0.5, inplace), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)
        twins.append(models.bayesianize(nn.Sequential(*layers)))
        fit_stream(twins[-1], (X, Y), rule, batch_size=4, samples=3, seed=0)
    assert_same(*twins)
    np.testing.assert_array_equal(*(predict(model, X, seed=0).probs for model in twins))
