"""Replay by name."""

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
BUILT_IN = REPLAYS | {AutomaticReplay.name: AutomaticReplay}


def resolve(choice: Choice, present: Replay | None = None) -> Replay | None:
    """An instance is used as it is, and so is ``present`` if that is of the kind asked for."""
    if choice is None or choice is False:
        return present if choice is None else None
    if isinstance(choice, Replay):
        return choice
    is_class = isinstance(choice, type) and issubclass(choice, Replay)
    kind: Any = choice if is_class else BUILT_IN[checks.one_of("replay", choice, BUILT_IN)]
    return present if type(present) is kind else kind()
