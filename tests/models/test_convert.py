import copy
import logging

import pytest
import torch
import torchvision
from torch import nn

from bayesfly import Learner, fit_stream, models
from bayesfly.inference import MESUOptimizer
from tests.helpers import assert_same, blobs, weights


def vit():
    model = torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=10)
    nn.init.normal_(model.heads.head.weight, std=0.1)  # it starts at zero, which hides the body
    return model


def encoder():
    layer = nn.TransformerEncoderLayer(32, 2, 16, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), layer, nn.Flatten(), nn.Linear(96 * 32, 10))


NETWORKS = {
    "resnet18": lambda: torchvision.models.resnet18(num_classes=10),
    "mobilenet_v3": lambda: torchvision.models.mobilenet_v3_small(num_classes=10),
    "vit": vit,
    "encoder": encoder,
}


@pytest.mark.parametrize("name", NETWORKS)
def test_real_networks_convert_learn_and_come_back(name):
    original, x = NETWORKS[name]().eval(), torch.randn(4, 3, 32, 32)
    before = weights(original)
    with torch.no_grad(), models.sampling():
        torch.testing.assert_close(
            models.bayesianize(original, sigma=1e-9)(x), original(x), atol=1e-4, rtol=1e-4
        )
    model = models.bayesianize(original).train()
    layers = [m for m in original.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    start = models.gaussians(copy.deepcopy(model))
    assert sum(key.endswith("weight") for key in start) == len(layers)
    fit_stream(model, (x, torch.arange(4)), batch_size=4, samples=2, epochs=2)
    for key, new in models.gaussians(model).items():
        if key.endswith("weight"):
            assert not torch.equal(new.mu, start[key].mu) and not torch.equal(
                new.sigma, start[key].sigma
            ), key
    back = models.to_deterministic(model.eval())
    assert list(back.state_dict()) == list(before) and not back._forward_hooks
    torch.testing.assert_close(back(x), model(x), atol=1e-4, rtol=1e-4)
    assert_same(original, before)


@pytest.mark.parametrize("sampling", ["local", "weights"])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (32, 1), "groups": 2, "bias": False},
        {"kernel_size": 3, "dilation": 2, "stride": (2, 1), "padding": (1, 2)},
        {"kernel_size": (2, 3), "padding": "same", "padding_mode": "reflect"},
        {"kernel_size": 3, "padding": 2, "padding_mode": "circular", "groups": 4},
    ],
)
def test_every_convolution_equals_its_original(options, sampling):
    original, x = nn.Conv2d(4, 8, **options), torch.randn(2, 4, 33, 6)
    converted = models.bayesianize(original, sigma=1e-9, sampling=sampling)
    assert isinstance(converted, models.BayesianConv2d) and converted.sampling == sampling
    torch.testing.assert_close(converted(x), original(x))
    torch.testing.assert_close(models.to_deterministic(converted)(x), original(x))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(7, 4), nn.LSTM(4, 4, batch_first=True)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.first, self.second, self.out = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 7)
        self.second.weight, self.out.weight = self.first.weight, self.embed.weight

    def forward(self, tokens):
        h = self.lstm(self.embed(tokens))[0]
        return self.out(self.second(self.first(self.frozen(self.attention(h, h, h)[0].mean(1)))))


def test_ties_and_frozen_layers_survive_and_the_rest_is_listed(caplog):
    original, tokens = Language(), torch.randint(7, (6, 3))
    with caplog.at_level(logging.WARNING, "bayesfly"):
        model = models.bayesianize(original)
    for listed in (
        "embed (Embedding)",
        "lstm (LSTM)",
        "attention (MultiheadAttention)",
        "frozen (frozen)",
    ):
        assert listed in caplog.text
    Learner(model, N=10).step(tokens, tokens[:, 0])
    for network in (model, models.to_deterministic(model)):
        assert (
            network.first.weight is network.second.weight
            and network.out.weight is network.embed.weight
        )
        assert torch.equal(network.frozen.weight, original.frozen.weight)
        assert not torch.equal(network.first.weight, original.first.weight)


class Listed(nn.Module):
    """It calls its layer through a plain list, and reads what it has put on that layer."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3, bias=False)
        self.layer.gain, self.order = 2.0, [self.layer]
        self.layer.register_buffer("mask", torch.tensor([1.0, 0.0, 1.0]))

    def forward(self, x):
        return self.order[0](x) * self.layer.gain * self.layer.mask


def test_a_layer_keeps_its_attributes_and_whatever_refers_to_it():
    original, x = Listed(), torch.ones(1, 3)
    model = models.bayesianize(original)
    assert not torch.equal(model(x), model(x))
    back = models.to_deterministic(model)
    assert torch.equal(back(x), original(x))
    assert vars(back.layer).keys() == vars(original.layer).keys()
    assert list(back.state_dict()) == list(original.state_dict())
    original.layer.register_buffer("input_scale", torch.ones(2, 3))
    with pytest.raises(ValueError, match="attribute named 'input_scale'"):
        models.bayesianize(original)


def test_layers_that_were_never_plain_become_plain():
    layer, x = models.BayesianConv2d(2, 3, 3, 1, 1, padding_mode="reflect"), torch.randn(1, 2, 4, 4)
    plain = models.to_deterministic(layer)
    assert repr(plain) == repr(nn.Conv2d(2, 3, 3, 1, 1, padding_mode="reflect"))
    torch.testing.assert_close(plain(x), layer.eval()(x))
    head = models.to_deterministic(models.MBONHead(4, 2))
    assert type(head) is nn.Linear and list(head.state_dict()) == ["weight"] and head.bias is None


def test_attention_samples_in_a_users_own_loop():
    model = models.bayesianize(Language())
    model(torch.randint(7, (6, 3))).square().sum().backward()
    sigma = models.gaussians(model)["attention.out_proj.weight"].sigma
    before = sigma.clone()
    MESUOptimizer(model, reduction="sum", batch_size=6).step()
    assert sigma.grad.any() and not torch.equal(sigma, before)
    with pytest.raises(IndexError):
        model(torch.tensor([[99]]))
    assert model.first.weight is models.gaussians(model)["first.weight"].mu  # the pass has ended


def test_trained_layers_get_less_noise_than_untrained_ones():
    network = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 3))
    fit_stream(network, blobs(), lr=0.1)
    network.append(nn.Linear(3, 30))
    sigmas = {
        k: g.sigma.mean().item() for k, g in models.gaussians(models.bayesianize(network)).items()
    }
    assert [sigmas[f"{i}.weight"] for i in (0, 2, 3)] == pytest.approx([0.02, 0.02, 0.25 / 3**0.5])


def test_include_picks_layers_by_name():
    network = nn.Sequential(
        nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 4, False)), nn.Linear(4, 3, False)
    )
    assert list(models.gaussians(models.bayesianize(network, include="1"))) == ["1.weight"]
    assert len(models.gaussians(models.bayesianize(network, include=["0"]))) == 3
    with pytest.raises(ValueError, match="'fc'.*0.0, 0.1, 1"):
        models.bayesianize(network, include=["fc"])
    assert fit_stream(models.bayesianize(network), blobs()).engine == "fused"
