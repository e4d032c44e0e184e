"""Streams in time order: `comparison` measures the answers, and `timing` their cost."""
