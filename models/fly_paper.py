"""Networks of "Structural features of the fly olfactory circuit ..." (Zou, Zang and Ji)."""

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


def readout(features: int, classes: int, seed: int, **circuit: float) -> nn.Sequential:
    """A plain linear readout, behind the paper's expansion if ``circuit`` gives its sizes."""
    torch.manual_seed(seed)
    if not circuit:
        return nn.Sequential(nn.Linear(features, classes))
    expansion = models.FlyExpansion(features, seed=seed, **circuit)  # type: ignore[arg-type]
    return nn.Sequential(expansion, nn.Linear(expansion.kenyon_cells, classes))
