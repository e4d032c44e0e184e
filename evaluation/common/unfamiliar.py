"""Pairs of familiar and unfamiliar data, and the usual detectors to hold `ood_score` against."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import entr
from torch import nn

import bayesfly
from bayesfly import data, evaluation
from evaluation.common import files, report, text

PAIRS = (
    "MNIST, Fashion",
    "Fashion, MNIST",
    "digits 0-4, 5-9",
    "garments 0-4, 5-9",
    "CIFAR 80, 20",
    "CLINC150",
)
HEADER = ("AUROC of `ood_score`", "flagged at 0.95, %", "false alarms, %")
TRAINING_ROWS, TEST_ROWS = 20_000, 2000
_STEPS, _BATCH, _WIDTH, _DROPOUT, _PASSES = 400, 128, 100, 0.3, 16


class Pair(NamedTuple):
    """Shuffled training rows, and test rows of both kinds."""

    x: np.ndarray
    y: np.ndarray
    familiar: np.ndarray
    unfamiliar: np.ndarray


def like(images: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Images of one set, standardised as the other's are. Both sets span black to white."""
    return (images - images.min()) * (np.ptp(reference) / np.ptp(images)) + reference.min()


def flagged(prediction: bayesfly.Prediction) -> float:
    return float(np.mean(prediction.ood_score > 0.95))


def figures(known: bayesfly.Prediction, unknown: bayesfly.Prediction) -> dict[str, float]:
    auroc = evaluation.ood_auroc(known.ood_score, unknown.ood_score)
    return {"ood_score": auroc, "flagged": flagged(unknown), "alarms": flagged(known)}


def cells(runs: list[dict[str, Any]]) -> list[str]:
    """The runs' `figures`, to stand under `HEADER`."""
    if "ood_score" not in runs[0]:
        return [""] * len(HEADER)
    shares = (report.spread(run[name] for run in runs) for name in ("flagged", "alarms"))
    return [report.spread((run["ood_score"] for run in runs), 3, 1), *shares]


def load(pair: str, seed: int, tiny: bool, full: bool, cache: Path) -> Pair:
    index = PAIRS.index(pair)
    if index < 4:
        names = ("mnist", "fashion-mnist")[:: -1 if index % 2 else 1]
        dataset, other = (data.load(name, sample=tiny) for name in names)
        found = Pair(*dataset.train, dataset.test[0], like(other.test[0], dataset.test[0]))
        found = found if index < 2 else _first_classes(dataset, 0.5)
    elif index == 4:
        found = _first_classes(files.vit_features("cifar100", tiny), 0.8)
    else:
        ((x, y), (familiar, _)), unfamiliar = text.intents("clinc150", cache, tiny)
        scale = 1 / math.sqrt(np.square(x).mean())
        found = Pair(x * scale, y, familiar * scale, unfamiliar * scale)
    rng = np.random.default_rng(seed)
    most = (None, None) if full else (600, 150) if tiny else (TRAINING_ROWS, TEST_ROWS)
    rows = rng.permutation(len(found.y))[: most[0]]
    x, *tests = found.x[rows], *(part[rng.permutation(len(part))[: most[1]]] for part in found[2:])
    x, familiar, unfamiliar = (part.reshape(len(part), -1) for part in (x, *tests))
    return Pair(x, found.y[rows], familiar, unfamiliar)


def _first_classes(dataset: data.Dataset, share: float) -> Pair:
    (x, y), (test, labels) = dataset
    known = round(share * (y.max() + 1))
    return Pair(x[y < known], y[y < known], test[labels < known], test[labels >= known])


def baseline_scores(pair: Pair, seed: int, tiny: bool) -> dict[str, list[np.ndarray]]:
    """For each detector, its candidate scores of the familiar and then the unfamiliar rows."""
    rows = np.concatenate([pair.familiar, pair.unfamiliar])
    with torch.no_grad():
        tested = torch.tensor(rows)
        members = [_network(pair, 5 * seed + i, 0, tiny)(tested) for i in range(5)]
        dropping = _network(pair, seed, _DROPOUT, tiny)
        hidden = dropping[:2](tested)
        draws = [dropping[2:](hidden) for _ in range(_PASSES)]
    known, asked = (nn.functional.normalize(torch.tensor(part)) for part in (pair.x, rows))
    cosines = torch.cat([(part @ known.T).max(1).values for part in asked.split(500)])
    return {
        "largest softmax": [-members[0].double().softmax(1).max(1).values.numpy()],
        "ensemble of five": _of_draws(members),
        "MC dropout": _of_draws(draws),
        "nearest neighbour": [-cosines.numpy()],
    }


def _network(pair: Pair, seed: int, dropout: float, tiny: bool) -> nn.Sequential:
    torch.manual_seed(seed)
    layers = nn.Linear(pair.x.shape[1], _WIDTH), nn.ReLU(), nn.Dropout(dropout)
    network = nn.Sequential(*layers, nn.Linear(_WIDTH, int(pair.y.max()) + 1))
    batches = np.random.default_rng(seed).integers(
        len(pair.y), size=(10 if tiny else _STEPS, _BATCH)
    )
    stream = ((pair.x[rows], pair.y[rows]) for rows in batches)
    bayesfly.fit_stream(network, stream, "adam", lr=3e-3, seed=seed, progress=False)
    return network


def _of_draws(logits: list[torch.Tensor]) -> list[np.ndarray]:
    """Total entropy, mutual information, and the largest probability."""
    probs = torch.stack(logits).double().softmax(2).numpy()
    total = entr(probs.mean(0)).sum(1)
    return [total, total - entr(probs).sum(2).mean(0), -probs.mean(0).max(1)]
