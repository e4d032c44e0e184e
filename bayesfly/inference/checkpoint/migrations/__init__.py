"""Bring what an earlier release stored up to the present format. No other code reads an old one."""

from typing import Any

from torch import Tensor, nn

from bayesfly.inference.checkpoint.migrations import compartments, estimators, learners, tensors


def upgrade(
    contents: dict[str, Any], stored: dict[str, Tensor], version: int, model: nn.Module | None
) -> None:
    """Change a checkpoint's contents and tensors in place. ``model`` is the user's, if given."""
    if version < 2:
        learners.from_1(contents, stored, model)
    if version < 3:
        contents.setdefault("subclass", None)
    if contents["kind"] == "estimator":
        estimators.upgrade(contents["estimator"], stored, version)
    for path in compartments.merge(model, stored, "model/"):
        compartments.describe_as_merged(contents, stored, path)
    tensors.complete(stored)


def upgrade_optimizer_group(group: dict[str, Any]) -> None:
    """What an optimizer stored before it had these options goes on with the paper's step."""
    group.update({"temperature": 1.0, "adaptive": False, "betas": (0.9, 0.999)} | group)
