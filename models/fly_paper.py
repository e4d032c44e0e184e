"""Networks of "Structural features of the fly olfactory circuit ..." (Zou, Zang and Ji)."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from bayesfly import models

HEADS = ("mean-field", "dirichlet", "full")
ODOUR_CIRCUIT = {"kenyon_cells": 2000, "synaptic_degree": 6, "coding_level": 0.01}
# The paper gives no damping for SI. Each of these did best on held-out training odours.
ODOUR_RULES = {
    "sgd": {"lr": 0.005},
    "sgd-fly": {"lr": 0.005},
    "si": {"lr": 0.005, "c": 5.0, "damping": 0.1},
    "si-fly": {"lr": 0.005, "c": 5.0, "damping": 0.001},
}
ODOUR_BATCH = 64


class Setting(NamedTuple):
    """A row of the paper's Supplementary Table 1."""

    lr: float
    degree: int
    coding_level: float
    lam: float
    c: float

    def circuit(self, cells: int = 30_000) -> dict[str, Any]:
        """With fewer cells than the paper's, as many of them fire."""
        level = min(self.coding_level * 30_000 / cells, 0.5)
        return {"kenyon_cells": cells, "synaptic_degree": self.degree, "coding_level": level}

    def options(self, rule: str) -> dict[str, Any]:
        own: dict[str, dict[str, float]] = {
            "ewc": {"lam": self.lam},
            "si": {"c": self.c, "damping": DAMPING},
            "l2-init": {"alpha": 1e-5},
            "shrink-perturb": {"shrink": 1e-4, "perturb": 1e-3},
        }
        extra = {"anchors": "separate"} if rule == "ewc" else {}
        return {"lr": self.lr, **own.get(rule, {}), **extra}


class ImageSet(NamedTuple):
    tasks: int
    images: int  # for training, in the whole data set
    readout: Setting  # Figures 4 and 5
    multilayer: Setting  # Supplementary Figure 2
    gains: dict[str, int]  # from the expansion, in points, as published


DAMPING = 0.1  # SI's, which the paper does not give
FEATURE_BATCH, FEATURE_EPOCHS = 128, 5
IMAGE_SETS = {
    "cifar100": ImageSet(
        10,
        50_000,
        Setting(0.001, 40, 0.001, 5000, 1000),
        Setting(0.005, 80, 0.01, 50, 100),
        {"sgd": 22, "si": 8},
    ),
    "cub200": ImageSet(
        10,
        5994,
        Setting(0.004, 40, 0.001, 500, 1000),
        Setting(0.02, 80, 0.01, 10, 20),
        {"sgd": 25, "si": 15},
    ),
    "vtab": ImageSet(
        5,
        1796,
        Setting(0.01, 40, 0.005, 50, 50),
        Setting(0.05, 40, 0.005, 10, 20),
        {"sgd": 7, "si": 5},
    ),
}
IMBALANCED = {
    (profile, ratio): Setting(lr, 40, 0.001, lam, c)
    for profile in ("normal", "reverse")
    for ratio, lr, lam, c in ((2, 0.002, 2000, 1000), (5, 0.003, 500, 1000), (10, 0.005, 50, 10))
} | {
    ("random", 2): Setting(0.002, 40, 0.001, 5000, 1000),
    ("random", 5): Setting(0.003, 40, 0.001, 500, 1000),
    ("random", 10): Setting(0.005, 40, 0.001, 500, 100),
}
STREAMS = {"input": Setting(0.05, 40, 0.001, 10, 0.01), "label": Setting(0.01, 40, 0.001, 1, 0.1)}
STREAM_BATCH = 100


def readout(features: int, classes: int, seed: int, **circuit: float) -> nn.Sequential:
    """A plain linear readout, behind the paper's expansion if ``circuit`` gives its sizes."""
    torch.manual_seed(seed)
    if not circuit:
        return nn.Sequential(nn.Linear(features, classes))
    expansion = models.FlyExpansion(features, seed=seed, **circuit)  # type: ignore[arg-type]
    return nn.Sequential(expansion, nn.Linear(expansion.kenyon_cells, classes))


def multilayer(
    widths: list[int], classes: int, seed: int, bayesian: bool = False, **circuit: Any
) -> nn.Sequential:
    """Trainable layers with a ReLU after the first, then a `readout` or the mean-field head."""
    torch.manual_seed(seed + 1)
    first, *rest = (nn.Linear(*pair) for pair in pairwise(widths))
    if not bayesian:
        return nn.Sequential(
            first, nn.ReLU(), *rest, *readout(widths[-1], classes, seed, **circuit)
        )
    expansion = models.FlyExpansion(
        widths[-1], weights="signed", subtract_kth=True, unit_length=True, seed=seed, **circuit
    )
    head = models.MBONHead(expansion.kenyon_cells, classes)
    return nn.Sequential(first, nn.ReLU(), *rest, expansion, head)
