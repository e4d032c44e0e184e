"""The architectures on trial, each at its default settings."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

import bayesfly
from bayesfly import models
from evaluation.trials.networks.streams import CLASSES, Problem, Stream


class Subject(NamedTuple):
    """An architecture.

    Attributes:
        build: Takes the numbers of inputs and outputs, and a seed.
        own: Whether it is one of the package's models, which set their own scale.
        forgets: Whether it can follow a stream whose targets change.
        rule: Its rule, if that is not the model's own. It then rehearses as the model's own does.
    """

    name: str
    build: Callable[[int, int, int], nn.Module]
    own: bool = True
    forgets: bool = True
    regresses: bool = True
    rule: str | None = None

    def new(self, stream: Stream, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        return self.build(stream.width, 1 if stream.regression else CLASSES, seed)

    def options(self, stream: Stream, seed: int) -> dict[str, Any]:
        likelihood = "gaussian" if stream.regression else None
        size = 1 if self.own and self.rule is None else 10
        options = {"likelihood": likelihood, "batch_size": size, "seed": seed}
        if self.rule is not None:
            options |= {"rule": self.rule, "replay": None if stream.regression else "gaussian"}
        return options

    def fitted(self, stream: Stream, problem: Problem, seed: int, epochs: int = 1) -> nn.Module:
        model, options = self.new(stream, seed), self.options(stream, seed)
        bayesfly.fit_stream(model, problem[:2], epochs=epochs, progress=False, **options)
        return model


def plain(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, outputs))


def converted(network: nn.Module) -> nn.Module:
    logging.getLogger("bayesfly").setLevel(logging.ERROR)
    return models.bayesianize(network)


SUBJECTS = (
    Subject("mlp", lambda n, m, seed: models.BayesianMLP([n, 50, m], bias=True, seed=seed)),
    Subject("deep", lambda n, m, seed: models.BayesianMLP([n, 32, 32, m], bias=True, seed=seed)),
    Subject(
        "matrix",
        lambda n, m, seed: models.BayesianMLP([n, 50, m], bias=True, seed=seed),
        forgets=False,
        rule="matrix-mesu",
    ),
    Subject("mean-field", lambda n, m, seed: models.FlyModel(n, m, seed=seed)),
    Subject(
        "full",
        lambda n, m, seed: models.FlyModel(n, m, head="full", kenyon_cells=500, seed=seed),
        forgets=False,
    ),
    Subject("converted", lambda n, m, seed: converted(plain(n, m)), own=False),
    Subject(
        "softmax",
        lambda n, m, seed: converted(plain(n, m).append(nn.Softmax(1))),
        own=False,
        regresses=False,
    ),
)
