"""What users store, as small cases. They use public names alone, so any release can write them.

``python -m tests.release.cases FOLDER`` writes the fixtures of the release that is installed.
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import nn

import bayesfly
from bayesfly import FlyClassifier, Learner, data, models
from tests.helpers import RULES, blobs, fly, mlp, plain

X, Y = blobs(60)
TARGETS = np.column_stack([X[:, 0] - X[:, 1], np.sin(X[:, 2])])
FRAME = pd.DataFrame(X * [1e-3, 1e3, 1, 1, 1] + [0, 0, 7, 1e6, 0], columns=list("abcde"))
NAMES = np.array(["dry", "rain", "snow"])[Y]
BEFORE, AFTER, ASKED = slice(0, 30), slice(30, 54), slice(54, 60)
MODULES = ("", ".models", ".data", ".evaluation", ".inference", ".inference.rules", ".estimator")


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
    "compartments": (lambda: small_fly(compartments=2), {"N": 500}, {}),
    "full": (lambda: small_fly("full"), {"N": 100}, {}),
    "dirichlet": (lambda: small_fly("dirichlet", balanced=True), {}, {}),
}
STATE_DICTS = ("mesu", "regression", "converted", "multihead", "mean_field", "full", "dirichlet")
ESTIMATORS = {
    "estimator_warming": {"head": "full", "warm_up": 48},
    "estimator_warm": {"head": "mean-field", "compartments": 2, "warm_up": 16},
    "estimator_dirichlet": {"head": "dirichlet", "warm_up": 16},
}


def learn(name, learner, rows):
    _, options, call = LEARNERS[name]
    y = TARGETS if "likelihood" in options else Y
    learner.fit(data.Scenario([(X[rows], y[rows])]), **call)
    return learner


def trained(name):
    build, options, _ = LEARNERS[name]
    return learn(name, Learner(build(), seed=1, **options), BEFORE)


def answers(name, model):
    found = bayesfly.predict(model, X[ASKED], seed=1, **LEARNERS[name][2])
    fields = ["mean"] if "likelihood" in LEARNERS[name][1] else ["probs", "labels"]
    fields += ["total", "epistemic", "novelty"]
    return {field: getattr(found, field).tolist() for field in fields}


def estimator_answers(estimator):
    return {
        "probs": estimator.predict_proba(FRAME[ASKED]).tolist(),
        "labels": estimator.predict(FRAME[ASKED]).tolist(),
        "novelty": estimator.novelty(FRAME[ASKED]).tolist(),
    }


def public_names():
    """Each public function, class and member, with the parameters of those that can be called."""
    for suffix in MODULES:
        module = importlib.import_module(f"bayesfly{suffix}")
        for name in getattr(module, "__all__", ["FlyClassifier"]):
            thing, path = getattr(module, name), f"{module.__name__}:{name}"
            yield path, parameters(thing)
            ours = [b for b in getattr(thing, "__mro__", ()) if b.__module__.startswith("bayesfly")]
            for member in sorted({m for base in ours for m in vars(base) if m[0] != "_"}):
                yield f"{path}.{member}", parameters(getattr(thing, member))


def parameters(thing):
    if inspect.isclass(thing) and inspect.isfunction(thing.__init__):
        thing = thing.__init__
    if not inspect.isfunction(thing):
        return []
    found = inspect.signature(thing).parameters.values()
    return [[p.name, p.kind.name, p.default is p.empty] for p in found if p.name[0] != "_"]


def write(folder):
    folder.mkdir(exist_ok=True)
    pinned = {}
    for name in LEARNERS:
        learner = trained(name)
        learner.save(folder / f"{name}.safetensors")
        if name in STATE_DICTS:
            tensors = {key: value.clone() for key, value in learner.model.state_dict().items()}
            safetensors.torch.save_file(tensors, folder / f"{name}.state_dict")
        pinned[name] = {"stored": answers(name, learner.model)}
        pinned[name]["further"] = answers(name, learn(name, learner, AFTER).model)
    for name, options in ESTIMATORS.items():
        estimator = FlyClassifier(kenyon_cells=30, random_state=0, **options)
        estimator.fit(FRAME[BEFORE], NAMES[BEFORE]).save(folder / f"{name}.safetensors")
        pinned[name] = {"stored": estimator_answers(estimator)}
        estimator.partial_fit(FRAME[AFTER], NAMES[AFTER])
        pinned[name]["further"] = estimator_answers(estimator)
    for file, entries in (("answers", pinned), ("names", dict(public_names()))):
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
        (folder / f"{file}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
