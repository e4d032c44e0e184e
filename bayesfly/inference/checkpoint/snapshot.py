"""A learner's state as plain data and tensors, and back."""

import dataclasses
import json
import math
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.inference.checkpoint import architecture, memories
from bayesfly.inference.checkpoint.container import CheckpointError
from bayesfly.inference.replay import registry as replays
from bayesfly.inference.rules.base import Rule, Slots
from bayesfly.inference.rules.registry import RULES, option_names
from bayesfly.inference.training.budget import Budget
from bayesfly.inference.training.state import LearnerState, Settings
from bayesfly.likelihoods import registry as likelihoods
from bayesfly.likelihoods.base import Likelihood
from bayesfly.models.multihead import MultiHead
from bayesfly.models.structure import placement
from bayesfly.models.training_state import TrainingState, pop_sketch, training_state

Contents = dict[str, Any]


def plain(value: Any) -> Any:
    """``value`` as JSON would bring it back, with NumPy's and torch's numbers as Python's."""

    def convert(item: Any) -> Any:
        if isinstance(item, np.generic | np.ndarray | Tensor):
            return item.tolist()
        raise TypeError(f"a checkpoint holds only JSON data, and no {type(item).__name__}")

    return json.loads(json.dumps(value, default=convert))


def take(model: nn.Module, state: LearnerState, extra: Any) -> tuple[Contents, dict[str, Tensor]]:
    """The tensors are the live ones, so the caller keeps the model's turn while it writes them."""
    rule = state.rule
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}: a checkpoint holds only tensors")
    for name, slots in state.slots.items():
        tensors |= {f"rule/{slot}/{name}": tensor for slot, tensor in slots.items()}
    replay, remembered = memories.take(model, state.rehearsal)
    built_in = type(rule) in RULES.values()
    options = {name: getattr(rule, name) for name in option_names(rule)} if built_in else None
    is_the_models = state.likelihood is training_state(model).likelihood
    contents = {
        "kind": "learner",
        "architecture": architecture.describe(model),
        "configuration": architecture.configuration(model),
        "float64": placement(model)[1] == torch.float64,
        "frozen": [name for name, tensor in model.named_parameters() if not tensor.requires_grad],
        "evaluating": [name for name, module in model.named_modules() if not module.training],
        "records": {name: _describe(record) for name, record in _records(model).items()},
        "rule": {"name": rule.name, "options": options},
        "likelihood": None if is_the_models else likelihoods.describe(state.likelihood),
        "replay": replay,
        "settings": dataclasses.asdict(state.settings),
        "position": state.position,
        "tasks": state.tasks,
        "task_samples": state.task_samples,
        "budget": state.budget and dataclasses.asdict(state.budget),
        "extra": state.extra if extra is None else extra,
    }
    return plain(contents), tensors | remembered


def restore(
    contents: Contents,
    tensors: dict[str, Tensor],
    model: nn.Module | None,
    rule: Rule | None,
    likelihood: likelihoods.Choice = None,
    replay: replays.Choice = None,
) -> tuple[nn.Module, LearnerState]:
    """All that can be refused is refused first, so that a user's model is never half loaded."""
    weights = {k.removeprefix("model/"): v for k, v in tensors.items() if k.startswith("model/")}
    rule, settings = _rule(contents["rule"], rule), Settings(**contents["settings"])
    budget = None if contents["budget"] is None else Budget(**contents["budget"])
    stored_records, stored_own = contents["records"], contents["likelihood"]
    records = {name: _record(stored, likelihood) for name, stored in stored_records.items()}
    own = records[""].likelihood if stored_own is None else _likelihood(stored_own, likelihood)
    rehearsal = memories.restore_rehearsal(contents["replay"], tensors, replay)
    sketch = pop_sketch(dict(tensors), memories.SKETCH)
    if model is None:
        model = _build(contents, sum(tensor.numel() for tensor in weights.values()))
    else:
        _check_configuration(model, contents["configuration"])
    _check_fits(model, weights)

    with training_state(model).lock:
        model.load_state_dict(weights)
        frozen, evaluating = set(contents["frozen"]), set(contents["evaluating"])
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in frozen)
        for name, module in model.named_modules():
            module.training = name not in evaluating
        for name, record in _records(model).items():
            for field in ("steps", "likelihood", "columns"):
                setattr(record, field, getattr(records[name], field))

        if not memories.state_dict_has_sketch(model):
            training_state(model).sketch = sketch

    slots: Slots = {}
    for key, tensor in tensors.items():
        if key.startswith("rule/"):
            _, slot, name = key.split("/", 2)
            slots.setdefault(name, {})[slot] = tensor
    task_samples: Counter[str] = Counter(contents["task_samples"])
    progress = task_samples, contents["position"], contents["tasks"]
    return model, LearnerState(
        rule, own, settings, slots, *progress, contents["extra"], budget, rehearsal
    )


def _records(model: nn.Module) -> dict[str, TrainingState]:
    heads = model.heads.named_children() if isinstance(model, MultiHead) else ()
    return {"": training_state(model)} | {name: training_state(head) for name, head in heads}


def _describe(record: TrainingState) -> Contents:
    return {
        "steps": record.steps,
        "likelihood": likelihoods.describe(record.likelihood),
        "columns": record.columns,
    }


def _record(stored: Contents, given: likelihoods.Choice) -> TrainingState:
    steps = checks.count("steps", stored["steps"], minimum=0)
    likelihood = _likelihood(stored["likelihood"], given)
    return TrainingState(steps, likelihood, stored["columns"])


def _likelihood(stored: Contents, given: likelihoods.Choice) -> Likelihood:
    try:
        return likelihoods.build(stored, given if stored["own"] else None)
    except likelihoods.MismatchError as error:
        raise CheckpointError(str(error)) from None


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
    model = architecture.build(spec)
    return model.double() if contents["float64"] else model


def _check_configuration(model: nn.Module, stored: dict[str, Contents]) -> None:
    for path, options in architecture.configuration(model).items():
        for name, here in plain(options).items():
            there = stored.get(path, {}).get(name, here)
            numbers = isinstance(here, float) and isinstance(there, float)
            if not (math.isclose(here, there, rel_tol=1e-6) if numbers else here == there):
                label = "prior (sigma)" if name == "sigma" else name
                raise CheckpointError(
                    f"the checkpoint does not fit the model: the {label} of {path} is "
                    f"{there!r} in the file and {here!r} in the model"
                )


def _check_fits(model: nn.Module, weights: dict[str, Tensor]) -> None:
    own = model.state_dict()
    optional = tuple(
        f"{path}.{key}".lstrip(".")
        for path, module in model.named_modules()
        for key in getattr(module, "_optional_state", ())
    )
    for name in sorted(own.keys() | weights.keys()):
        here, there = (tuple(side[name].shape) if name in side else None for side in (own, weights))
        resizes = name.endswith(("mu_prior", "_extra_state")) and None not in (
            here,
            there,
        )
        if here != there and not resizes and not name.startswith(optional):
            raise CheckpointError(
                f"the checkpoint does not fit the model: the shape of {name} is "
                f"{there or 'absent'} in the file and {here or 'absent'} in the model"
            )
