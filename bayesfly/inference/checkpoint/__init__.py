"""Checkpoints, in the format that docs/checkpoint-format.md specifies."""
