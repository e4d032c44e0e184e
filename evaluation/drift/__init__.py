"""Streams in time order: `comparison` measures the answers, and `timing` their cost."""

from evaluation.drift.comparison import main

__all__ = ["main"]
