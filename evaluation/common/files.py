"""The data files of the experiments, as docs/figures/README.md describes them."""

import os
from pathlib import Path

import numpy as np

from bayesfly import data


def data_file(name: str) -> Path:
    path = Path(os.environ.get("BAYESFLY_DATA", "."), name)
    if not path.is_file():
        raise SystemExit(f"{path} is missing: see docs/figures/README.md, or run with --tiny")
    return path


def _arrays(name: str) -> dict[str, np.ndarray]:
    with np.load(data_file(name)) as stored:
        return dict(stored)


def vit_features(name: str, tiny: bool) -> data.Dataset:
    """ViT-B/16 features. A tiny run gets synthetic odours in their place."""
    if tiny:
        return data.odours(0, classes=20, features=128, train=400, test=100)
    found = _arrays(f"{name}-vit.npz")
    splits = ((found[f"x_{s}"].astype(np.float32), found[f"y_{s}"]) for s in ("train", "test"))
    return data.Dataset(*splits)


def drifting_stream(name: str, tiny: bool) -> tuple[np.ndarray, np.ndarray]:
    """Rows in time order. A tiny run gets a turning boundary in their place."""
    if tiny:
        x, angle = np.random.default_rng(0).standard_normal((150, 2)), np.linspace(0, 2, 150)
        return x, (x[:, 0] * np.cos(angle) + x[:, 1] * np.sin(angle) > 0).astype(int)
    found = _arrays(f"streams/{name}.npz")
    return found["x"], found["y"]


def numeric_table(name: str, tiny: bool) -> tuple[np.ndarray, np.ndarray]:
    """A regression's columns of numbers, and its target. A tiny run gets a made-up one."""
    if tiny:
        x = np.random.default_rng(0).standard_normal((1000, 4))
        return 10 * x[:, 1:] + 50, 1000 + 100 * x[:, 1] + 30 * x[:, 0]
    import pandas as pd

    numbers = (
        pd.read_csv(data_file(f"tables/{name}.csv.gz")).select_dtypes("number").to_numpy(float)
    )
    return numbers[:, :-1], numbers[:, -1]


def held_out(dataset: data.Dataset, fraction: float = 0.2) -> data.Dataset:
    """The training split, with its last part as the test split. Settings are tuned on this."""
    x, y = dataset.train
    cut = round(len(y) * (1 - fraction))
    return data.Dataset((x[:cut], y[:cut]), (x[cut:], y[cut:]))
