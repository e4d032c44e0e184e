"""Networks of "Bayesian continual learning and forgetting in neural networks" (Bonnet et al.)."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from bayesfly import models

BAYESIAN_RULES = ("mesu", "foo-vb")
DRAWS = 10  # weight samples on MNIST, in training and in testing
# Clipping gradients to 0.1 / sigma, as the authors do, caps the means' steps at 0.1 sigma.
LONG_TRAINING: dict[str, tuple[str, dict[str, Any]]] = {
    "mesu": ("mesu", {"N": 180_000, "sigma_prior": 0.06, "max_step": 0.1}),
    "mesu, N=1e15": ("mesu", {"N": 1e15, "sigma_prior": 0.06, "max_step": 0.1}),
    "foo-vb": ("foo-vb", {"max_step": 0.1}),
}
ANIMAL_RULES: dict[str, dict[str, Any]] = {
    "mesu": {
        **{"N": 5e5, "lr_sigma": 120, "sigma_prior": 0.1},
        **{"max_step": 0.5, "sigma_min": 1e-4, "sigma_max": 0.1},
    },
    "sgd": {"lr": 0.005},
}
CIFAR_RULES: dict[str, dict[str, Any]] = {
    "mesu": {
        **{"N": 5e5, "lr_mu": 5, "lr_sigma": 132, "sigma_prior": 1},
        **{"max_step": 0.02, "sigma_min": 1e-6, "sigma_max": 1},
    },
    "ewc": {"optimizer": "adam", "lr": 1e-3, "lam": 5, "anchors": "separate"},
    "si": {"optimizer": "adam", "lr": 1e-3, "c": 0.06, "damping": 1e-3},
    "adam": {"lr": 1e-3},
}
# The paper's MESU moves a weight by at most 2% of sigma a step, which suits its 30,000 steps.
CIFAR_SHORT_MESU = {"N": 5e5, "lr_sigma": 30, "max_step": 0.1, "sigma_prior": 1}


def plain_mlp(sizes: list[int], seed: int, bias: bool = False) -> nn.Sequential:
    """Plain layers with torch's initialisation, U(+-1 / sqrt(fan_in))."""
    torch.manual_seed(seed)
    layers = [m for pair in pairwise(sizes) for m in (nn.Linear(*pair, bias=bias), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def mnist_network(rule: str, seed: int, width: int = 50) -> nn.Module:
    """784-50-10 without biases: Gaussian for the Bayesian rules, plain for the baselines."""
    sizes = [784, width, 10]
    return (
        models.BayesianMLP(sizes, seed=seed) if rule in BAYESIAN_RULES else plain_mlp(sizes, seed)
    )


def sigmas(model: nn.Module) -> torch.Tensor:
    """Of all Gaussian weights, in one row."""
    return torch.cat(
        [weight.sigma.detach().flatten() for weight in models.gaussians(model).values()]
    )


def cifar_body() -> nn.Sequential:
    """The convolutional network, up to the 512 features that the heads read."""
    layers: list[nn.Module] = []
    for inputs, filters in ((3, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, filters, 3, padding=1), nn.ReLU()]
        layers += [nn.Conv2d(filters, filters, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2304, 512), nn.ReLU(), nn.Dropout(0.5))


def cifar_network(rule: str, heads: int, seed: int, short: bool = False) -> nn.Module:
    """A ``short`` run starts every rule from He's weights with small heads, and sigma 0.01.

    Under ``"adaptive"`` and ``"matrix-mesu"`` it is converted with no option set.
    """
    torch.manual_seed(seed)
    network: nn.Module = models.MultiHead(cifar_body(), [nn.Linear(512, 10) for _ in range(heads)])
    for name, layer in network.named_modules():
        if short and isinstance(layer, nn.Linear | nn.Conv2d):
            bound = math.sqrt(6 / layer.weight[0].numel()) / (10 if name.startswith("heads") else 1)
            nn.init.uniform_(layer.weight, -bound, bound)
            nn.init.zeros_(layer.get_parameter("bias"))
    if rule in ("adaptive", "matrix-mesu"):
        network = models.bayesianize(network)
    elif rule in BAYESIAN_RULES:
        network = models.bayesianize(network, sigma=0.01) if short else _gaussian(network)
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def animal_network(rule: str, features: int, families: int, seed: int) -> nn.Module:
    plain = plain_mlp([features, 64, families], seed, bias=True)
    return _gaussian(plain, "local") if rule in BAYESIAN_RULES else plain


@torch.no_grad()
def _gaussian(plain: nn.Module, sampling: str = "weights") -> nn.Module:
    """With the CIFAR initialisation: mu ~ U(+-sqrt(2 / fan_in)), sigma = 0.5 / sqrt(fan_out)."""
    network = models.bayesianize(plain, sampling=sampling)
    weights = models.gaussians(network)
    for name, gaussian in weights.items():
        kernel = weights[f"{name.rpartition('.')[0]}.weight"].mu
        bound = math.sqrt(2 / kernel[0].numel())
        gaussian.mu.uniform_(-bound, bound)
        gaussian.mu_prior.zero_()
        gaussian.converted = False  # so every rule takes the paper's step
        gaussian.sigma.fill_(0.5 / math.sqrt(kernel[:, 0].numel()))
    return network
