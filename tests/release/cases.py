"""What users store, as small cases. They use public names alone, so any release can write them.

``python -m tests.release.cases FOLDER [CASE ...]`` writes the fixtures of the release that is
installed. A case's data and options must stay as they are, since the stored answers depend
on them.
"""

import functools
import inspect
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import safetensors.torch
import scipy.sparse
import torch
from torch import nn

import bayesfly
from bayesfly import FlyClassifier, FlyRegressor, Learner, data, models
from examples.own_head import ClassGaussians
from tests.helpers import ROOT, RULES, blobs, fly, mlp, plain

X, Y = blobs(60)
TARGETS = np.column_stack([X[:, 0] - X[:, 1], np.sin(X[:, 2])])
FLAGS = np.column_stack([Y == 0, Y != 1]).astype(np.float32)
BEFORE, AFTER, ASKED = slice(0, 30), slice(30, 54), slice(54, 60)


def small_fly(head="mean-field", **options):
    return fly(head, kenyon_cells=30, **options)


def converted():
    torch.manual_seed(0)
    layers = nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Tanh(), nn.Linear(6, 3)
    return models.bayesianize(nn.Sequential(*layers))


def multihead():
    return models.MultiHead(nn.Sequential(*mlp((5, 4)), nn.ReLU()), [mlp((4, 3)), mlp((4, 3))])


def network():
    return mlp((5, 4, 3))


def convolutional():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, (1, 2)), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)
    return models.bayesianize(nn.Sequential(*layers))


def behind_an_encoder():
    return nn.Sequential(plain((5, 5)).requires_grad_(False), small_fly("full"))


def with_compartments(build):
    """``build(**options)``, with ``compartments=2`` in the releases that have it."""
    has_them = "compartments" in inspect.signature(models.FlyModel).parameters
    return functools.partial(build, **{"compartments": 2} if has_them else {})


def deterministic(**options):
    return models.to_deterministic(small_fly(**options))


def evaluating_behind_an_encoder(**options):
    return nn.Sequential(plain((5, 5)).requires_grad_(False), small_fly(**options).eval())


def own_architecture(**options):
    return nn.Sequential(nn.Softsign(), small_fly(**options))


REGRESSION = {"likelihood": "gaussian"}
# name: how to build the model, the learner's options, and the options of each call.
LEARNERS = {
    **{rule: (network, {"rule": rule, **options}, {}) for rule, options in RULES.items()},
    "mesu_autograd": (network, {"N": 40, "engine": "autograd", "batch_size": 2}, {}),
    "si_over_adam": (lambda: plain((5, 4, 3)), {"rule": "si", "optimizer": "adam", "c": 1.0}, {}),
    "regression": (lambda: mlp((5, 4, 2)), {"likelihood": "gaussian"}, {}),
    "known_noise": (lambda: mlp((5, 4, 2)), {"likelihood": "gaussian", "noise": 0.5}, {}),
    "converted": (converted, {"batch_size": 6}, {}),
    "multihead": (multihead, {"N": 50, "samples": 2}, {"task": 1}),
    "mean_field": (small_fly, {"N": 100}, {}),
    "compartments": (with_compartments(small_fly), {"N": 500}, {}),
    "compartments_adam": (with_compartments(small_fly), {"rule": "adam", "lr": 0.1}, {}),
    "compartments_deterministic": (with_compartments(deterministic), {"rule": "sgd"}, {}),
    "compartments_encoder": (with_compartments(evaluating_behind_an_encoder), {}, {}),
    "compartments_own_architecture": (with_compartments(own_architecture), {}, {}),
    "float64": (lambda: network().double(), {}, {}),
    "weight_sampling": (lambda: mlp((5, 4, 3), sampling="weights"), {}, {}),
    "own_head": (lambda: small_fly(ClassGaussians), {}, {}),
    "own_architecture": (lambda: nn.Sequential(nn.Softsign(), *network()), {}, {}),
    "wrapped": (lambda: nn.DataParallel(network()), {"rule": "adam"}, {}),
    "full": (lambda: small_fly("full"), {"N": 100}, {}),
    "dirichlet": (lambda: small_fly("dirichlet", balanced=True), {}, {}),
    "bernoulli": (lambda: mlp((5, 4, 2)), {"likelihood": "bernoulli"}, {}),
    "budget": (network, {"budget": 0.5}, {}),
    "gaussian_replay": (network, {"replay": "gaussian"}, {}),
    "reservoir": (network, {"replay": "reservoir"}, {}),
    "der++": (network, {"replay": "der++"}, {}),
    "convolutional": (convolutional, {"batch_size": 6}, {}),
    "behind_an_encoder": (behind_an_encoder, {}, {}),
    "mean_field_regression": (lambda: small_fly(classes=2), REGRESSION, {}),
    "full_regression": (lambda: small_fly("full", classes=2), REGRESSION, {}),
    "adaptive": (lambda: small_fly("adaptive"), {}, {}),
    "adaptive_delay": (lambda: small_fly("adaptive", delay=4), {}, {}),
    "adaptive_regression": (lambda: small_fly("adaptive", classes=2), REGRESSION, {}),
    "adaptive_regression_delay": (
        lambda: small_fly("adaptive", classes=2, delay=4),
        REGRESSION,
        {},
    ),
}
ADAPTIVE = [name for name in LEARNERS if name.startswith("adaptive")]
STATE_DICTS = (
    *("mesu", "regression", "converted", "multihead", "mean_field", "full", "dirichlet"),
    *("bernoulli", "full_regression", *ADAPTIVE),
    *("compartments", "compartments_deterministic", "compartments_encoder"),
)
NEED_A_MODEL = ("own_head", "own_architecture", "compartments_own_architecture", "wrapped")


def inputs(name, rows):
    return X[rows].reshape(-1, 1, 1, 5) if name == "convolutional" else X[rows]


def targets(name):
    return {None: Y, "gaussian": TARGETS, "bernoulli": FLAGS}[LEARNERS[name][1].get("likelihood")]


def learn(name, learner, rows):
    learner.fit(data.Scenario([(inputs(name, rows), targets(name)[rows])]), **LEARNERS[name][2])
    return learner


def trained(name):
    build, options, _ = LEARNERS[name]
    return learn(name, Learner(build(), seed=1, **options), BEFORE)


def answers(name, model):
    found = bayesfly.predict(model, inputs(name, ASKED), seed=1, **LEARNERS[name][2])
    fields = ["mean"] if targets(name) is TARGETS else ["probs", "labels"]
    fields += ["total", "epistemic", "novelty"]
    return {field: getattr(found, field).tolist() for field in fields}


class Table(NamedTuple):
    """Rows with targets. The first are learned before saving, and the last are asked about."""

    x: Any
    y: np.ndarray
    before: slice = slice(0, 160)
    after: slice = slice(160, 288)
    asked: slice = slice(288, 300)


def sales():
    """A frame with every kind of column, and the class and the amount of each row.

    Most columns tell of the class, so that a model of thirty cells can learn it.
    """
    (x, y), rng, row = blobs(300), np.random.default_rng(1), np.arange(300)
    shop = np.array(["north", "south", "harbour"], object)[(y + (row % 5 == 0)) % 3]
    shop[row % 17 == 0], shop[-1] = None, "never seen"
    when = pd.Timestamp("2024-02-27") + pd.to_timedelta(24 * (row % 7) + 8 * y, unit="h")
    columns = {
        "small": 1e-3 * x[:, 0],
        "large": 1e6 + 1e3 * x[:, 1].astype(float),
        "gaps": np.where(row % 7 == 3, np.nan, x[:, 2]),
        "count": np.round(10 * x[:, 3]).astype(int),
        "skewed": np.exp(3 * y + rng.standard_normal(300)),
        "flag": x[:, 4] > 0,
        "shop": shop,
        "integers in text": (2 * y + rng.integers(1, 3, 300)).astype(str),
        "decimals in text": [f"{value:.2f}" for value in x[:, 4]],
        "when": when.where(row % 29 != 2),
        "time in text": (when.normalize() - pd.to_timedelta(row // 4 % 3, unit="D")).astype(str),
        "wait": pd.to_timedelta(200 * y + rng.integers(200, size=300), unit="s"),
        "constant": 1.0,
        "late": [None if i < 100 else value for i, value in enumerate(x[:, 0].tolist())],
        "late text": [None if i < 110 else "ab"[i % 2] for i in row],
    }
    amount = 50 + 20 * y + 3 * x[:, 1].astype(float) + rng.standard_normal(300)
    return pd.DataFrame(columns), y, amount


def words(y):
    """A bag of 5,000 words, in which each class has five of its own."""
    rng, counts = np.random.default_rng(2), scipy.sparse.lil_array((len(y), 5000))
    for row, label in enumerate(y):
        counts[row, 1000 * label + rng.choice(5, 3, replace=False)] = rng.integers(1, 4, 3)
        counts[row, 4990 + rng.integers(10)] = 1
    return counts.tocsr()


WEATHER = np.array(["dry", "rain", "snow"])
SALES, KINDS, AMOUNTS = sales()
NUMBERS = Table(
    pd.DataFrame(X * [1e-3, 1e3, 1, 1, 1] + [0, 0, 7, 1e6, 0], columns=list("abcde")),
    *(WEATHER[Y], BEFORE, AFTER, ASKED),
)
CLASSES, VALUES = Table(SALES, WEATHER[KINDS]), Table(SALES, AMOUNTS)
TWO_VALUES = Table(SALES, np.column_stack([AMOUNTS, 1e3 * SALES["small"]]))
DICTS = [{k: v for k, v in row.items() if pd.notna(v)} for row in SALES.to_dict("records")]
WORDS = Table(words(KINDS), KINDS)


def classifier(head, **options):
    return functools.partial(FlyClassifier, head, kenyon_cells=30, random_state=0, **options)


def regressor(head, **options):
    return functools.partial(FlyRegressor, head, kenyon_cells=30, random_state=0, **options)


# name: how to build the estimator, and its table.
ESTIMATORS = {
    "estimator_warming": (classifier("full", warm_up=48), NUMBERS),
    "estimator_warm": (with_compartments(classifier("mean-field", warm_up=16)), NUMBERS),
    "compartments_warming": (with_compartments(classifier("mean-field", warm_up=48)), NUMBERS),
    "estimator_dirichlet": (classifier("dirichlet", warm_up=16), NUMBERS),
    **{
        f"classifier_{head}_{stage}": (classifier(head, warm_up=rows), CLASSES)
        for head in ("full", "dirichlet", "mean-field")
        for stage, rows in (("warming", 256), ("warm", 64))
    },
    "classifier_adaptive_early": (classifier("adaptive"), CLASSES._replace(before=slice(12))),
    "classifier_adaptive": (classifier("adaptive"), CLASSES),
    "classifier_delay": (classifier("adaptive", delay=8), CLASSES),
    "classifier_dicts": (classifier("full", warm_up=64), CLASSES._replace(x=DICTS)),
    "classifier_codes": (classifier("full", warm_up=64, categorical=["count"]), CLASSES),
    "classifier_sparse": (classifier("full", warm_up=64), WORDS),
    "classifier_adaptive_sparse": (classifier("adaptive"), WORDS),
    "regressor_full_warming": (regressor("full", warm_up=256), VALUES),
    "regressor_full_warm": (regressor("full", warm_up=64), VALUES),
    "regressor_full_two_outputs": (regressor("full", warm_up=64), TWO_VALUES),
    "regressor_adaptive_early": (regressor("adaptive"), VALUES._replace(before=slice(12))),
    "regressor_adaptive": (regressor("adaptive"), VALUES),
    "regressor_delay": (regressor("adaptive", delay=8), VALUES),
    "regressor_dicts": (regressor("adaptive"), VALUES._replace(x=DICTS)),
    "regressor_two_outputs": (regressor("adaptive"), TWO_VALUES),
}
# name: the case that b80cdeb saved, which is loaded and saved again.
SAVED_AGAIN = {"saved_again_warm": "estimator_warm", "saved_again_warming": "estimator_warming"}
# Those that were stored with compartments, and load as one mean-field head.
MERGED = [name for name in (*LEARNERS, *ESTIMATORS) if name.startswith("compartments")]
MERGED += ["estimator_warm", "saved_again_warm"]


def table_of(name):
    return ESTIMATORS[SAVED_AGAIN.get(name, name)][1]


def fitted(name):
    if name in SAVED_AGAIN:
        return bayesfly.load(ROOT / f"tests/fixtures/b80cdeb/{SAVED_AGAIN[name]}.safetensors")
    build, table = ESTIMATORS[name]
    return build().fit(table.x[table.before], table.y[table.before])


def estimator_answers(name, estimator):
    table = table_of(name)
    x = table.x[table.asked]
    if isinstance(estimator, FlyClassifier):
        found = {"probs": estimator.predict_proba(x), "labels": estimator.predict(x)}
    else:
        low, high = estimator.predict_interval(x, level=0.9)
        found = {"mean": estimator.predict(x), "low": low, "high": high}
    found |= estimator.uncertainty(x)._asdict() | {"novelty": estimator.novelty(x)}
    return {field: values.tolist() for field, values in found.items()}


def store(name, folder):
    """Save a case, and return its answers."""
    if name not in LEARNERS:
        (estimator := fitted(name)).save(folder / f"{name}.safetensors")
        return {"stored": estimator_answers(name, estimator)}
    (learner := trained(name)).save(folder / f"{name}.safetensors")
    if name in STATE_DICTS:
        tensors = {key: value.clone() for key, value in learner.model.state_dict().items()}
        safetensors.torch.save_file(tensors, folder / f"{name}.state_dict")
    pinned = {"stored": answers(name, learner.model)}
    if name not in ADAPTIVE:
        pinned["further"] = answers(name, learn(name, learner, AFTER).model)
    return pinned


def write(folder, names):
    """Add these cases to the folder's. The files are mostly zeros, and so are kept packed."""
    folder.mkdir(exist_ok=True)
    path = folder / "answers.json"
    pinned = json.loads(path.read_text()) if path.exists() else {}
    with tempfile.TemporaryDirectory() as files:
        unpack(folder, Path(files))
        pinned |= {name: store(name, Path(files)) for name in names}
        shutil.make_archive(folder / "stored", "xztar", files)
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in pinned.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def unpack(folder, target):
    if (path := folder / "stored.tar.xz").exists():
        with tarfile.open(path) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                (target / member.name).write_bytes(archive.extractfile(member).read())


if __name__ == "__main__":
    write(Path(sys.argv[1]), sys.argv[2:] or [*LEARNERS, *ESTIMATORS, *SAVED_AGAIN])
