"""Checkpoints: one safetensors file with a version and a checksum. docs/checkpoints.md has the format."""
