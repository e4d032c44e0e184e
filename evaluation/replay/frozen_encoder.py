"""The full head behind a frozen encoder, one class at a time. `comparison` runs this."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import bayesfly
from bayesfly import data, models
from evaluation.common import report, sweep, text

ADAPT_ROWS = 1000  # unlabelled training images of all classes
PENALTIES = (10, 100, 1000)  # scikit-learn's C
_BATCH = 64


def convolutions(seed: int, tiny: bool) -> dict[str, Any]:
    """32 random 5 x 5 filters, a ReLU, and average pooling by 4."""
    (x, y), (test, labels) = data.load("mnist", sample=tiny)
    torch.manual_seed(seed)
    encoder = nn.Sequential(nn.Conv2d(1, 32, 5), nn.ReLU(), nn.AvgPool2d(4), nn.Flatten())
    sizes: dict[str, Any] = {"kenyon_cells": 300} if tiny else {}
    fly = models.FlyModel(32 * 6 * 6, 10, head="full", seed=seed, **sizes)
    rows = np.random.default_rng(seed).permutation(len(y))[: 1000 if tiny else None]
    fly.adapt(encoder.requires_grad_(False)(torch.tensor(x[rows[:ADAPT_ROWS]])))
    rows, model = rows[np.argsort(y[rows], kind="stable")], nn.Sequential(encoder, fly)
    bayesfly.fit_stream(model, (x[rows], y[rows]), batch_size=_BATCH, seed=seed)
    return {"accuracy": float(np.mean(bayesfly.predict(model, test, 1).labels == labels))}


def intents(name: str, seed: int, tiny: bool, raw: bool, cache: str) -> dict[str, Any]:
    """Unless ``raw``, the encoder's outputs come from the cache."""
    (x, y), (test, labels) = text.intents(name, Path(cache), tiny).dataset
    sizes: dict[str, Any] = {"kenyon_cells": 300} if tiny else {}
    model: nn.Module = models.FlyModel(
        x.shape[1], int(y.max()) + 1, head="full", seed=seed, **sizes
    )
    order = np.argsort(y, kind="stable")
    batches = np.array_split(order, len(order) // _BATCH)
    tests: list[Any] = [test]
    stream = ((x[rows], y[rows]) for rows in batches)
    if raw:
        model, splits = nn.Sequential(text.Encoder(), model), text.messages(name)
        known, asked = (np.array([m for m, _ in splits[part]]) for part in ("train", "test"))
        stream = ((text.tokens(known[rows].tolist()), y[rows]) for rows in batches)
        tests = [text.tokens(part.tolist()) for part in np.array_split(asked, 20)]
    bayesfly.fit_stream(model, stream, seed=seed)
    found = np.concatenate([bayesfly.predict(model, part, 1).labels for part in tests])
    return {"accuracy": float(np.mean(found == labels))}


def logistic(name: str, tiny: bool, cache: str) -> dict[str, Any]:
    """On all the embeddings at once, with the penalty that does best on every fifth row."""
    (x, y), test = text.intents(name, Path(cache), tiny).dataset
    held = np.arange(len(y)) % 5 == 0

    def score(penalty: float, rows: Any, tested: tuple[np.ndarray, np.ndarray]) -> float:
        fitted = LogisticRegression(C=penalty, max_iter=300, tol=1e-5).fit(x[rows], y[rows])
        return float(fitted.score(*tested))

    best = max(PENALTIES, key=lambda penalty: score(penalty, ~held, (x[held], y[held])))
    return {"accuracy": score(best, slice(None), test), "C": best}


def table(args: Any) -> str:
    seeds = [{"seed": seed, "tiny": args.tiny} for seed in range(args.seeds)]
    runs = sweep.run(convolutions, seeds, "replay", args)
    rows = [["MNIST", "random convolutions", report.spread(r["accuracy"] for r in runs), ""]]
    for name in text.NAMES:
        case = {"name": name, "tiny": args.tiny, "cache": str(args.out / "cache")}
        runs = sweep.run(intents, [case | s | {"raw": args.raw} for s in seeds], "replay", args)
        (joint,) = sweep.run(logistic, [case], "replay", args)
        ours = report.spread(run["accuracy"] for run in runs)
        rows.append([name, "MiniLM", ours, f"{100 * joint['accuracy']:.1f} (C = {joint['C']})"])
    header = ["data", "frozen encoder", "full head, a class at a time, %", "logistic regression, %"]
    note = "" if args.raw else " The embeddings were computed beforehand."
    return f"{report.table(header, rows)}\n\n{report.seeds(args.seeds).capitalize()}.{note}"
