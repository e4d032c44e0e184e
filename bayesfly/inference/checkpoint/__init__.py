"""Checkpoints, in the format that docs/checkpoints.md specifies."""
