"""A learner as plain data and tensors, and back."""

import dataclasses
import json
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.inference.checkpoint import architecture
from bayesfly.inference.checkpoint.container import CheckpointError
from bayesfly.inference.prepared import calling
from bayesfly.inference.rules.base import Rule
from bayesfly.inference.rules.catalogue import RULES, option_names
from bayesfly.models.multihead import MultiHead
from bayesfly.models.record import Record, record_of

if TYPE_CHECKING:
    from bayesfly.inference.training.learner import Learner

Contents = dict[str, Any]


def plain(value: Any) -> Any:
    """``value`` as JSON would bring it back, with NumPy's and torch's numbers as Python's."""

    def convert(item: Any) -> Any:
        if isinstance(item, np.generic | np.ndarray | Tensor):
            return item.tolist()
        raise TypeError(f"a checkpoint holds only JSON data, and no {type(item).__name__}")

    return json.loads(json.dumps(value, default=convert))


def take(learner: "Learner", extra: Any) -> tuple[Contents, dict[str, Tensor]]:
    model, rule, built_in = learner.model, learner.rule, type(learner.rule) in RULES.values()
    dtype = learner._current().binding.dtype
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}: a checkpoint holds only tensors")
    for name, slots in learner._state.items():
        tensors |= {f"rule/{slot}/{name}": tensor for slot, tensor in slots.items()}
    options = {name: getattr(rule, name) for name in option_names(rule)} if built_in else None
    contents = {
        "kind": "learner",
        "architecture": architecture.describe(model),
        "float64": dtype == torch.float64,
        "frozen": [name for name, tensor in model.named_parameters() if not tensor.requires_grad],
        "evaluating": [name for name, module in model.named_modules() if not module.training],
        "records": {name: dataclasses.asdict(record) for name, record in _records(model).items()},
        "rule": {"name": rule.name, "options": options},
        "settings": learner._settings,
        "position": learner.position,
        "tasks": learner.tasks,
        "task_samples": learner._task_samples,
        "extra": extra,
    }
    return plain(contents), tensors


def restore(
    contents: Contents, tensors: dict[str, Tensor], model: nn.Module | None, rule: Rule | None
) -> "Learner":
    from bayesfly.inference.training.learner import Learner

    weights = {k.removeprefix("model/"): v for k, v in tensors.items() if k.startswith("model/")}
    rule = _rule(contents["rule"], rule)
    if model is None:
        model = _build(contents, sum(tensor.numel() for tensor in weights.values()))
    _check_fits(model, weights)
    model.load_state_dict(weights)
    frozen, evaluating = set(contents["frozen"]), set(contents["evaluating"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in frozen)
    for name, module in model.named_modules():
        module.training = name not in evaluating
    for name, record in _records(model).items():
        stored = Record(**contents["records"][name])
        stored.noise = np.array(stored.noise, dtype=np.float64).ravel()
        checks.count("steps", stored.steps, minimum=0)
        vars(record).update(vars(stored))

    learner = Learner(model, rule, **contents["settings"])
    state: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if key.startswith("rule/"):
            _, slot, name = key.split("/", 2)
            state.setdefault(name, {})[slot] = tensor
    learner._state, learner._parts = state, None
    learner._current()
    learner._task_samples = Counter(contents["task_samples"])
    learner.position, learner.tasks = contents["position"], contents["tasks"]
    learner.extra = contents["extra"]
    return learner


def _records(model: nn.Module) -> dict[str, Record]:
    heads = model.heads.named_children() if isinstance(model, MultiHead) else ()
    return {"": record_of(model)} | {name: record_of(head) for name, head in heads}


def _rule(stored: Contents, given: Rule | None) -> Rule:
    if given is not None and getattr(given, "name", None) != stored["name"]:
        raise CheckpointError(
            f"the checkpoint's rule is {stored['name']!r}, and rule= is {given!r}"
        )
    if given is None and stored["options"] is None:
        raise CheckpointError(
            f"the checkpoint was trained by your own rule {stored['name']!r}: pass it as rule="
        )
    return given or RULES[stored["name"]](**stored["options"])


def _build(contents: Contents, stored: int) -> nn.Module:
    spec = contents["architecture"]
    if spec is None:
        raise CheckpointError(
            "the checkpoint holds an architecture of your own: build one, and pass it as model="
        )
    if (claimed := architecture.claimed_elements(spec)) > stored:
        raise CheckpointError(
            f"the checkpoint is damaged: it claims a model of {claimed:,} numbers, "
            f"and holds {stored:,}"
        )
    with calling.own_randomness(torch.device("cpu")):
        model = architecture.build(spec)
    return model.double() if contents["float64"] else model


def _check_fits(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Refuse before anything is copied, so that the user's model is never left half loaded."""
    own = model.state_dict()
    for name in sorted(own.keys() | weights.keys()):
        here, there = (tuple(side[name].shape) if name in side else None for side in (own, weights))
        resizes = name.endswith(("mu_prior", "_extra_state")) and None not in (here, there)
        if here != there and not resizes:
            raise CheckpointError(
                f"the checkpoint does not fit the model: the shape of {name} is "
                f"{there or 'absent'} in the file and {here or 'absent'} in the model"
            )
