"""Name a user's subclass in a checkpoint, and find it again among those that are imported."""

from collections.abc import Iterator
from typing import Any

from bayesfly.common.state import CheckpointError

Name = dict[str, str]


def describe(kind: type) -> Name | None:
    """None for a class of this package."""
    if kind.__module__.partition(".")[0] == "bayesfly":
        return None
    return {"module": kind.__module__, "name": kind.__qualname__}


def find(base: type, stored: Name | None) -> Any:
    """The subclass of ``base`` that `describe` named. It imports nothing.

    The module only decides among classes of one name, since a script is ``__main__`` when it is
    run and has its own name when it is imported. A class that was defined again is the later one.
    """
    if stored is None:
        return base
    named = [kind for kind in _below(base) if kind.__qualname__ == stored["name"]]
    named = [kind for kind in named if kind.__module__ == stored["module"]] or named
    if len({kind.__module__ for kind in named}) != 1:
        raise CheckpointError(
            f"the checkpoint holds your own {base.__name__}, {stored['name']} from the module "
            f"{stored['module']}: import or define it before load"
        )
    return named[-1]


def _below(base: Any) -> Iterator[type]:
    for kind in base.__subclasses__():
        if describe(kind) is not None:
            yield kind
        yield from _below(kind)
