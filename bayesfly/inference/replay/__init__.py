"""Replay: what is remembered of the stream, and rehearsed beside its new rows."""

from bayesfly.inference.replay.base import Replay
from bayesfly.inference.replay.dark import DarkExperience
from bayesfly.inference.replay.gaussian import GaussianReplay
from bayesfly.inference.replay.reservoir import Reservoir

__all__ = ["DarkExperience", "GaussianReplay", "Replay", "Reservoir"]
