"""Replay by name, and as plain data."""

from typing import Any

from bayesfly.common import checks
from bayesfly.inference.replay.base import Replay
from bayesfly.inference.replay.dark import DarkExperience
from bayesfly.inference.replay.gaussian import GaussianReplay
from bayesfly.inference.replay.reservoir import Reservoir

Choice = str | Replay | type[Replay] | None
REPLAYS: dict[str, type[Replay]] = {
    kind.name: kind for kind in (GaussianReplay, Reservoir, DarkExperience)
}


def resolve(choice: Choice) -> Replay | None:
    """An instance is used as it is, with whatever it already remembers."""
    if choice is None or isinstance(choice, Replay):
        return choice
    if isinstance(choice, type) and issubclass(choice, Replay):
        return choice()
    return REPLAYS[checks.one_of("replay", choice, REPLAYS)]()


def describe(replay: Replay) -> dict[str, Any]:
    built_in = type(replay) in REPLAYS.values()
    options = replay.options() if built_in else None
    return {"name": replay.name, "options": options, "seen": replay.seen}


def build(stored: dict[str, Any], given: Choice) -> Replay:
    """The kind of replay that `describe` described, not yet with its memory."""
    name, options = stored["name"], stored["options"]
    replay = resolve(given)
    if replay is not None and replay.name != name:
        raise ValueError(f"the checkpoint's replay is {name!r}, and replay= is {replay!r}")
    if options is not None:  # the memory has the sizes of the stored options
        return REPLAYS[name](**options)
    if replay is None:
        raise ValueError(f"the checkpoint used your own replay {name!r}: pass it as replay=")
    return replay
