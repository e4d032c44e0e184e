"""What training leaves on a model, for the next ``fit_stream`` or ``predict`` to pick up."""

import copy
import json
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.common.lock import ModelLock
from bayesfly.common.state import LOAD_HOOKS, State, prefixed, section
from bayesfly.likelihoods import registry
from bayesfly.likelihoods.base import Likelihood
from bayesfly.likelihoods.categorical import Categorical
from bayesfly.models.scaling import RunningScale
from bayesfly.ood.detector import InputSketch, OODDetector

_ATTRIBUTE = "_bayesfly_state"
_STEPS_KEY = "_extra_state"
_COLUMNS_KEY = "_columns"  # in a state_dict, and only if the model has learned from a table
_SKETCH_KEY = "_sketch_"  # how the keys of its sketch begin, if it has one
_SCALE_KEY = "_scale_of_"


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

    def state_dict(self) -> State:
        """What is plain data. The sketch and the scales are stored beside the weights."""
        likelihood = registry.state_dict(self.likelihood)
        return {"steps": self.steps, "likelihood": likelihood, "columns": self.columns}

    @classmethod
    def from_state_dict(cls, state: State, likelihood: registry.Choice) -> Self:
        steps = checks.count("steps", state["steps"], minimum=0)
        likelihood = registry.from_state_dict(state["likelihood"], likelihood)
        return cls(steps, likelihood, state["columns"])


def training_state(model: nn.Module) -> TrainingState:
    """That of any module. It is a plain attribute, so a ``state_dict`` keeps its keys.

    A module that only puts frozen layers around a fly model shares that model's.
    """
    training: TrainingState | None = vars(model).get(_ATTRIBUTE)
    if training is None:
        lender = _lender(model)
        training = vars(model).setdefault(
            _ATTRIBUTE, training_state(lender) if lender else TrainingState()
        )
    return training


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
    """Base of the package's own networks, whose ``state_dict`` carries their training state too."""

    _shares_state = False
    # How keys begin that may come and go.
    _optional_state: tuple[str, ...] = (_COLUMNS_KEY, _SKETCH_KEY, _SCALE_KEY)

    def _save_to_state_dict(self, state: State, prefix: str, keep_vars: bool) -> None:
        (training := training_state(self)).settle()
        super()._save_to_state_dict(state, prefix, keep_vars)
        state.setdefault(prefix + _STEPS_KEY, _steps_and_likelihood(training))
        columns = training.columns
        if columns and columns != list(map(str, range(len(columns)))):
            text = bytearray(json.dumps(columns), "ascii")
            state[prefix + _COLUMNS_KEY] = torch.frombuffer(text, dtype=torch.uint8).clone()
        elif columns:  # a table without names gives the same tensors as an array
            getattr(state, "_metadata", {}).setdefault(prefix[:-1], {})[_COLUMNS_KEY] = columns
        parts = {_SKETCH_KEY: training.sketch} | prefixed(_SCALE_KEY, training.scales)
        for key, part in parts.items():
            for name, array in ({} if part is None else part.state_dict()).items():
                state[prefix + key + name] = torch.tensor(array)

    def _load_from_state_dict(self, state: State, prefix: str, metadata: State, *args: Any) -> None:
        for hook in LOAD_HOOKS:
            hook(self, state, prefix)
        training, key = training_state(self), prefix + _STEPS_KEY
        # A sketch belongs to the weights that it came with, so an old one goes when they do.
        if (sketch := _pop_arrays(state, prefix + _SKETCH_KEY)) or key in state:
            training.sketch = InputSketch.from_state_dict(sketch) if sketch else None
            training.scales.clear()  # in place, since a `Scaler` holds it
            for name in ("inputs", "targets"):
                if scale := _pop_arrays(state, prefix + _SCALE_KEY + name):
                    training.scales[name] = RunningScale.from_state_dict(scale)
        if (text := state.pop(prefix + _COLUMNS_KEY, None)) is not None:
            training.columns = json.loads(bytes(text.to(torch.uint8).tolist()))
        elif _COLUMNS_KEY in metadata:
            training.columns = list(metadata[_COLUMNS_KEY])
        if type(self).set_extra_state is nn.Module.set_extra_state:  # else a subclass has the key
            if key in state:
                _set_steps_and_likelihood(training, state.pop(key))
            else:
                args[1].append(key)  # torch's list of missing keys
        super()._load_from_state_dict(state, prefix, metadata, *args)


def _steps_and_likelihood(training: TrainingState) -> Tensor:
    """The steps, the likelihood's position in its table or -1, and the likelihood's state."""
    stored = registry.state_dict(training.likelihood)
    position = -1 if stored["own"] else list(registry.LIKELIHOODS).index(stored["name"])
    return torch.tensor([training.steps, position, *stored["state"]], dtype=torch.float64)


def _set_steps_and_likelihood(training: TrainingState, numbers: Tensor) -> None:
    """A user's likelihood comes back only on a model that has it already."""
    (steps, position, *state), present = numbers.tolist(), training.likelihood
    name = registry.Unknown.name if position < 0 else list(registry.LIKELIHOODS)[int(position)]
    given = present if registry.state_dict(present)["own"] else registry.Unknown
    stored = {"name": name, "own": position < 0, "state": state}
    training.steps, training.likelihood = int(steps), registry.from_state_dict(stored, given)
    training.loads += 1


def _pop_arrays(state: State, prefix: str) -> State:
    return {
        name: state.pop(prefix + name).cpu().double().numpy() for name in section(prefix, state)
    }
