"""Measurements of rules and engines. Run each as ``python -m inference.<name>``."""
