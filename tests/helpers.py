"""Small data, and the one table of rules that drives the shared tests."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from bayesfly import models
from bayesfly.models.heads import registry

ROOT = Path(__file__).parents[1]
# Options under which every term of each rule matters within a few dozen steps.
RULES = {
    "mesu": {"N": 40},
    "matrix-mesu": {"N": 40},
    "foo-vb": {},
    "sgd": {"lr": 0.1},
    "adam": {"lr": 0.02},
    "ewc": {"lr": 0.1, "lam": 5.0},
    "ewc-stream": {"lr": 0.1, "lam": 0.5},
    "si": {"lr": 0.1, "c": 0.5, "damping": 0.1},
    "l2-init": {"lr": 0.1, "alpha": 0.02},
    "shrink-perturb": {"lr": 0.1, "shrink": 0.1, "perturb": 0.1},
    "cbp": {"lr": 0.1, "replacement_rate": 0.005, "maturity": 5},
}
FUSED_RULES = [name for name in RULES if name not in ("adam", "cbp", "matrix-mesu")]
HEADS = list(registry.HEADS)  # first the one that a rule trains


def blobs(rows=60, features=5, classes=3, seed=0):
    """Well separated classes. Their centres do not depend on the seed."""
    centres = 1.5 * np.random.default_rng(99).standard_normal((classes, features))
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(rows) % classes)
    return (centres[y] + 0.4 * rng.standard_normal((rows, features))).astype(np.float32), y


def mlp(sizes=(5, 11, 3), **options):
    return models.BayesianMLP(sizes, **{"bias": True, "seed": 0, "init": "deep"} | options)


def plain(sizes=(5, 11, 3)):
    return nn.Sequential(*models.to_deterministic(mlp(sizes)))


def fly(head="mean-field", classes=3, **options):
    return models.FlyModel(5, classes, head=head, **{"kenyon_cells": 200, "seed": 0} | options)


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_same(a, b, tolerance=0.0):
    a, b = (side if isinstance(side, dict) else side.state_dict() for side in (a, b))
    torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance)


def differs(a, b):
    return any(not torch.equal(p, q) for p, q in zip(a.parameters(), b.parameters(), strict=True))


def python(*arguments, **options):
    options = {"cwd": ROOT, "capture_output": True, "text": True, "timeout": 600} | options
    done = subprocess.run([sys.executable, *map(str, arguments)], **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def on_threads(count, work):
    torch.set_num_threads(count)
    try:
        return work()
    finally:
        torch.set_num_threads(1)


def random_codes(rng, rows, width, active):
    cells = np.sort(rng.random((rows, width)).argsort(axis=1)[:, :active]).astype(np.int32)
    return models.CodeBlock(cells, rng.standard_normal((rows, active), dtype=np.float32))
