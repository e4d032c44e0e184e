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
