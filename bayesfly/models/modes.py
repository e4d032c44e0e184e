"""Switch modules to evaluation mode for a while, and give each its own mode back."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import nn


@contextmanager
def in_eval_mode(modules: list[nn.Module]) -> Iterator[None]:
    changed = [module for module in modules if module.training]
    try:
        for module in changed:
            module.training = False
        yield
    finally:
        for module in changed:
            module.training = True


def evaluating(model: nn.Module) -> AbstractContextManager[None]:
    """Evaluation mode throughout, after which each submodule has its own mode back."""
    return in_eval_mode(list(model.modules()))
