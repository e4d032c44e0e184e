"""Networks of "Bayesian continual learning and forgetting in neural networks" (Bonnet et al.)."""

from itertools import pairwise

import torch
from torch import nn

from bayesfly import models

BAYESIAN_RULES = ("mesu", "foo-vb")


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


def cifar_body() -> nn.Sequential:
    """The convolutional network, up to the 512 features that the heads read."""
    layers: list[nn.Module] = []
    for inputs, filters in ((3, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, filters, 3, padding=1), nn.ReLU()]
        layers += [nn.Conv2d(filters, filters, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2304, 512), nn.ReLU(), nn.Dropout(0.5))
