"""Trials in which every way of handing over a stream has to leave the same model."""

import copy
import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayesfly
from evaluation.trials import oracles
from evaluation.trials.networks.streams import Stream
from evaluation.trials.networks.subjects import SUBJECTS, Subject
from evaluation.trials.runner import Trial

ROWS, CUTS = 700, [10, 250, 530]
STREAMS = {
    "classes-in-turn": Stream(False, scenario="in-turn"),
    "wide-pixels": Stream(False, 80, "new-inputs", "pixels"),
    "numbers": Stream(True),
    "numbers-in-units": Stream(True, scale="units"),
}
Way = Callable[[nn.Module, np.ndarray, np.ndarray, dict[str, Any]], nn.Module]


def _in_one_call(form: Callable[..., Any]) -> Way:
    def learn(model: nn.Module, x: np.ndarray, y: np.ndarray, options: dict[str, Any]) -> nn.Module:
        bayesfly.fit_stream(model, form(x, y), progress=False, **options)
        return model

    return learn


def _in_calls(between: Callable[[bayesfly.Learner, np.ndarray], nn.Module]) -> Way:
    """Only the first call is given any option."""

    def learn(model: nn.Module, x: np.ndarray, y: np.ndarray, options: dict[str, Any]) -> nn.Module:
        for part in zip(np.split(x, CUTS), np.split(y, CUTS), strict=True):
            result = bayesfly.fit_stream(model, part, progress=False, **options)
            model, options = between(result.learner, x), {}
        return model

    return learn


def _in_steps(model: nn.Module, x: np.ndarray, y: np.ndarray, options: dict[str, Any]) -> nn.Module:
    learner, size = bayesfly.Learner(model, **options), options["batch_size"]
    for at in range(0, len(y), size):
        learner.step(*((x[at], y[at]) if size == 1 else (x[at : at + size], y[at : at + size])))
    return model


def _saved(learner: bayesfly.Learner, x: np.ndarray) -> nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        learner.save(path := f"{folder}/run.safetensors")
        return bayesfly.load(path, model=copy.deepcopy(learner.model)).model


def _asked(learner: bayesfly.Learner, x: np.ndarray) -> nn.Module:
    oracles.finite(learner.predict(7 * x[:20]).ood_score, "scores")
    return learner.model


def _refused(learner: bayesfly.Learner, x: np.ndarray) -> nn.Module:
    oracles.refused(lambda: bayesfly.fit_stream(learner.model, (x[:10] * np.nan, [0] * 10)))
    return learner.model


WAYS: dict[str, Way] = {
    "arrays": _in_one_call(lambda x, y: (x, y)),
    "generator": _in_one_call(zip),
    "loader": _in_one_call(
        lambda *arrays: DataLoader(TensorDataset(*map(torch.tensor, arrays)), batch_size=50)
    ),
    "steps": _in_steps,
    "calls": _in_calls(lambda learner, x: learner.model),
    "saved": _in_calls(_saved),
    "pickled": _in_calls(lambda learner, x: pickle.loads(pickle.dumps(learner.model))),
    "asked": _in_calls(_asked),
    "refused": _in_calls(_refused),
}


@cache
def _answers(subject: Subject, stream: Stream, way: str, seed: int) -> dict[str, np.ndarray]:
    problem, options = stream.problem(seed, ROWS), subject.options(stream, seed)
    model = WAYS[way](subject.new(stream, seed), problem.x, problem.y, options)
    found = bayesfly.predict(model, problem.test_x[:100], 4, seed)
    if stream.regression:
        return {"intervals": np.array(found.interval(0.9)), "ood_score": found.ood_score}
    return {"probs": found.probs, "sets": 1.0 * found.sets(0.9), "ood_score": found.ood_score}


def as_arrays(subject: Subject, stream: Stream, way: str, seed: int) -> None:
    expected = _answers(subject, stream, "arrays", seed)
    for name, found in _answers(subject, stream, way, seed).items():
        oracles.same(found, expected[name], name)


def trials() -> Iterator[tuple[str, Trial]]:
    for subject, (name, stream), way in itertools.product(SUBJECTS, STREAMS.items(), WAYS):
        scaled = subject.own or stream.scale == "standard"
        if way != "arrays" and scaled and (subject.regresses or not stream.regression):
            trial = partial(as_arrays, subject, stream, way)
            yield f"networks/same/{name}/{way}/{subject.name}", trial
