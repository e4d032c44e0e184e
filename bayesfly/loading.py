"""Read a checkpoint, of a learner or of the estimator."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from bayesfly.common.state import State
from bayesfly.inference.checkpoint import container, parts, snapshot, subclasses
from bayesfly.inference.replay import registry as replays
from bayesfly.inference.rules.base import Rule
from bayesfly.inference.training.learner import Learner
from bayesfly.likelihoods import registry as likelihoods
from bayesfly.models.structure import unwrapped


def load(
    path: container.FilePath,
    model: nn.Module | None = None,
    *,
    rule: Rule | None = None,
    likelihood: likelihoods.Choice = None,
    replay: replays.Choice = None,
) -> Any:
    """Bring back the `Learner` or estimator that ``save`` wrote, running no stored code.

    Training goes on bit for bit as if it had not stopped. What was saved as ``extra`` is the
    result's ``extra`` attribute (``extra_`` on the estimator). A subclass comes back as itself,
    and so does a head of your own: import them first.

    Args:
        path: The checkpoint.
        model: Receives the weights, and decides the device. It is needed for an architecture of
            your own. By default the model is built on the CPU.
        rule: The rule object, if it is one of your own.
        likelihood: The likelihood, if it is one of your own.
        replay: The replay, if it is one of your own.

    Raises:
        ValueError: The file is damaged, comes from a newer release, or does not fit ``model``.

    >>> import tempfile, bayesfly
    >>> learner = bayesfly.Learner(bayesfly.models.BayesianMLP([4, 8, 2]), N=1000)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     learner.save(f"{folder}/run.safetensors", extra={"day": 3})
    ...     back = load(f"{folder}/run.safetensors")
    >>> back.rule.N, back.extra
    (1000, {'day': 3})
    """
    inner, replay = None if model is None else unwrapped(model), replays.resolve(replay)
    path = Path(path)  # here, where a wrong type does not count as damage
    with torch.inference_mode(False), container.understood(path):
        state = parts.read(path, inner)
        kind = subclasses.find(_base_class(state), state["subclass"])
        module, learner = snapshot.from_state_dict(state, inner, rule, likelihood, replay)
        if state["kind"] == "learner":
            return kind._from_state(module if model is None else model, learner)
        return kind._from_state_dict(state["estimator"], module, learner)


def _base_class(state: State) -> type:
    if state["kind"] == "learner":
        return Learner
    from bayesfly.tables.classifier import FlyClassifier
    from bayesfly.tables.regressor import FlyRegressor

    kinds = {"FlyClassifier": FlyClassifier, "FlyRegressor": FlyRegressor}
    return kinds[state["estimator"]["class"]]
