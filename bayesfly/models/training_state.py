"""What training leaves on a model, for the next ``fit_stream`` or ``predict`` to pick up."""

import copy
import json
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from bayesfly.common.lock import ModelLock
from bayesfly.common.state import LOAD_HOOKS
from bayesfly.likelihoods import registry
from bayesfly.likelihoods.base import Likelihood
from bayesfly.likelihoods.categorical import Categorical
from bayesfly.models.scaling import RunningScale
from bayesfly.ood.detector import InputSketch, OODDetector

_ATTRIBUTE = "_bayesfly_state"
COLUMNS_KEY = "_columns"  # in a state_dict, and only if the model has learned from a table
SKETCH_KEY = "_sketch_"  # how the keys of its sketch begin, if it has one
SCALE_KEY = "_scale_of_"


@dataclass(eq=False)
class TrainingState:
    """What a model keeps of its training, beside its weights.

    Attributes:
        steps: The clock that times forgetting and keys the noise.
        likelihood: The one under which it last learned.
        columns: The names of the features, if the model has learned from a table.
        learner: The `LearnerState` with which it last learned: the rule, options, seed and replay.
        detector: What is familiar to it.
        scales: The running scales of its "inputs" and "targets", if it sets those by itself.
        loads: How often a ``state_dict`` has replaced all this, so that learners can follow.
        backlog: The latest single rows, if the learner has yet to show them to all of the above.
        lock: The lock that every call on the model takes.
    """

    steps: int = 0
    likelihood: Likelihood = field(default_factory=Categorical)
    columns: list[str] | None = None
    learner: Any = None
    detector: OODDetector = field(default_factory=OODDetector)
    scales: dict[str, RunningScale] = field(default_factory=dict)
    loads: int = 0
    backlog: Any = None
    lock: ModelLock = field(default_factory=ModelLock)

    @property
    def sketch(self) -> InputSketch | None:
        """What the model remembers of its inputs."""
        with self.lock:
            if self.backlog is not None:
                self.backlog.feed_detector()
            return self.detector.sketch

    @sketch.setter
    def sketch(self, sketch: InputSketch | None) -> None:
        with self.lock:
            self.settle()
            self.detector.sketch = sketch

    def settle(self) -> None:
        """Work off the ``backlog``, before anything reads or replaces the scales or the replay."""
        with self.lock:
            if (backlog := self.backlog) is not None:
                self.backlog = None
                backlog.close()

    def __getstate__(self) -> dict[str, Any]:
        self.settle()
        return vars(self)

    def merge_sketch(self, other: "TrainingState") -> None:
        """Add another shard's, before its steps are added. A sketch of only a part is dropped."""
        if self.sketch and other.sketch and self.sketch.kind == other.sketch.kind:
            self.sketch.merge(copy.deepcopy(other.sketch))
        elif other.steps:
            self.sketch = None if self.steps else copy.deepcopy(other.sketch)

    def sketch_tensors(self, prefix: str) -> dict[str, Tensor]:
        arrays = {} if self.sketch is None else self.sketch.arrays()
        return {prefix + name: torch.tensor(array) for name, array in arrays.items()}


def pop_sketch(tensors: dict[str, Any], prefix: str) -> InputSketch | None:
    """Take out of ``tensors`` what `TrainingState.sketch_tensors` put there."""
    keys = [key for key in tensors if key.startswith(prefix)]
    arrays = {key.removeprefix(prefix): tensors.pop(key).cpu().double().numpy() for key in keys}
    return InputSketch.from_arrays(arrays) if arrays else None


def training_state(model: nn.Module) -> TrainingState:
    """The record of any module. It is a plain attribute, so a ``state_dict`` keeps its keys.

    A module that only puts frozen layers around a fly model shares that model's record.
    """
    record: TrainingState | None = vars(model).get(_ATTRIBUTE)
    if record is None:
        lender = _lender(model)
        record = vars(model).setdefault(
            _ATTRIBUTE, training_state(lender) if lender else TrainingState()
        )
    return record


def training_states(model: nn.Module) -> list[TrainingState]:
    """Those that the model and its parts have so far."""
    return [vars(part)[_ATTRIBUTE] for part in model.modules() if _ATTRIBUTE in vars(part)]


def _lender(model: nn.Module) -> nn.Module | None:
    found = [m for m in model.modules() if isinstance(m, StatefulModel) and m._shares_state]
    if len(found) != 1 or isinstance(model, StatefulModel):
        return None
    inside = set(found[0].parameters())
    trained_outside = any(p.requires_grad and p not in inside for p in model.parameters())
    return None if inside and trained_outside else found[0]


class StatefulModel(nn.Module):
    """Base of the package's own networks, whose ``state_dict`` carries their record too."""

    _shares_state = False
    # How keys begin that may come and go.
    _optional_state: tuple[str, ...] = (COLUMNS_KEY, SKETCH_KEY, SCALE_KEY)

    def get_extra_state(self) -> Tensor:
        record = training_state(self)
        numbers = [record.steps, *registry.to_numbers(record.likelihood)]
        return torch.tensor(numbers, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        record, (steps, *numbers) = training_state(self), state.tolist()
        record.steps = int(steps)
        record.likelihood = registry.from_numbers(numbers, record.likelihood)
        record.loads += 1

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        training_state(self).settle()
        super()._save_to_state_dict(state, prefix, keep_vars)
        columns = training_state(self).columns
        if columns and columns != list(map(str, range(len(columns)))):
            text = bytearray(json.dumps(columns), "ascii")
            state[prefix + COLUMNS_KEY] = torch.frombuffer(text, dtype=torch.uint8).clone()
        elif columns:  # a table without names gives the same tensors as an array
            getattr(state, "_metadata", {}).setdefault(prefix[:-1], {})[COLUMNS_KEY] = columns
        state.update(training_state(self).sketch_tensors(prefix + SKETCH_KEY))
        for name, scale in training_state(self).scales.items():
            state[prefix + SCALE_KEY + name] = torch.from_numpy(scale.array())

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        for hook in LOAD_HOOKS:
            hook(self, state, prefix)
        if (text := state.pop(prefix + COLUMNS_KEY, None)) is not None:
            training_state(self).columns = json.loads(bytes(text.to(torch.uint8).tolist()))
        elif COLUMNS_KEY in metadata:
            training_state(self).columns = list(metadata[COLUMNS_KEY])
        # A sketch belongs to the weights that it came with, so an old one goes when they do.
        if (sketch := pop_sketch(state, prefix + SKETCH_KEY)) or f"{prefix}_extra_state" in state:
            training_state(self).sketch = sketch
            keys = {name: prefix + SCALE_KEY + name for name in ("inputs", "targets")}
            (scales := training_state(self).scales).clear()  # in place, since a `Scaler` holds it
            for name in (name for name, key in keys.items() if key in state):
                scales[name] = RunningScale.from_array(state.pop(keys[name]).cpu().double().numpy())
        super()._load_from_state_dict(state, prefix, metadata, *args)
