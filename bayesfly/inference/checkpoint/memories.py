"""What a learner remembers of its stream, as tensors: the replay's memory, and the sketch."""

from typing import Any

import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.common.batch import Batch
from bayesfly.inference.checkpoint.container import CheckpointError
from bayesfly.inference.replay import registry as replays
from bayesfly.inference.replay.rehearsal import Rehearsal
from bayesfly.models.training_state import StatefulModel, training_state

SKETCH, _MEMORY, _DRAWN = "sketch/", "replay/memory/", "replay/drawn/"


def take(
    model: nn.Module, rehearsal: Rehearsal | None
) -> tuple[dict[str, Any] | None, dict[str, Tensor]]:
    """A description of the replay, and the tensors that the model's ``state_dict`` lacks."""
    tensors = {} if state_dict_has_sketch(model) else training_state(model).sketch_tensors(SKETCH)
    if rehearsal is None:
        return None, tensors
    tensors |= {_MEMORY + name: torch.tensor(a) for name, a in rehearsal.replay.memory.items()}
    if rehearsal.drawn is not None:
        tensors |= {
            f"{_DRAWN}x": torch.tensor(rehearsal.drawn.x),
            f"{_DRAWN}y": torch.tensor(rehearsal.drawn.y),
        }
    return replays.describe(rehearsal.replay), tensors


def state_dict_has_sketch(model: nn.Module) -> bool:
    record = training_state(model)
    return any(
        isinstance(m, StatefulModel) and training_state(m) is record for m in model.modules()
    )


def restore_rehearsal(
    stored: dict[str, Any] | None, tensors: dict[str, Tensor], given: replays.Choice
) -> Rehearsal | None:
    if stored is None:
        if given:
            raise CheckpointError("the checkpoint has no replay, and replay= was given")
        return None
    try:
        replay = replays.build(stored, given)
    except ValueError as error:
        raise CheckpointError(str(error)) from None
    memory, drawn = (
        {k.removeprefix(part): v.numpy().copy() for k, v in tensors.items() if k.startswith(part)}
        for part in (_MEMORY, _DRAWN)
    )
    replay.memory, replay.seen = memory, checks.count("seen", stored["seen"], minimum=0)
    return Rehearsal(replay, Batch(drawn["x"], drawn["y"]) if drawn else None)
