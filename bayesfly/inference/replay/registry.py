"""Replay by name, and as plain data."""

from typing import Any, Literal

from bayesfly.common import checks
from bayesfly.inference.replay.automatic import AutomaticReplay
from bayesfly.inference.replay.base import Replay
from bayesfly.inference.replay.dark import DarkExperience
from bayesfly.inference.replay.gaussian import GaussianReplay
from bayesfly.inference.replay.reservoir import Reservoir

Choice = str | Replay | type[Replay] | Literal[False] | None
REPLAYS: dict[str, type[Replay]] = {
    kind.name: kind for kind in (GaussianReplay, Reservoir, DarkExperience)
}
_BUILT_IN = REPLAYS | {AutomaticReplay.name: AutomaticReplay}


def resolve(choice: Choice, present: Replay | None = None) -> Replay | None:
    """An instance is used as it is, and so is ``present`` if that is of the kind asked for."""
    if choice is None or choice is False:
        return present if choice is None else None
    if isinstance(choice, Replay):
        return choice
    is_class = isinstance(choice, type) and issubclass(choice, Replay)
    kind: Any = choice if is_class else _BUILT_IN[checks.one_of("replay", choice, _BUILT_IN)]
    return present if type(present) is kind else kind()


def describe(replay: Replay) -> dict[str, Any]:
    built_in = type(replay) in _BUILT_IN.values()
    options = replay.options() if built_in else None
    return {"name": replay.name, "options": options, "seen": replay.seen}


def build(stored: dict[str, Any], given: Choice) -> Replay:
    """The kind of replay that `describe` described, not yet with its memory."""
    name, options = stored["name"], stored["options"]
    replay = resolve(given)
    if replay is not None and replay.name != name:
        raise ValueError(f"the checkpoint's replay is {name!r}, and replay= is {replay!r}")
    if options is not None:  # the memory has the sizes of the stored options
        return _BUILT_IN[name](**options)
    if replay is None:
        raise ValueError(f"the checkpoint used your own replay {name!r}: pass it as replay=")
    return replay
