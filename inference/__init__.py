"""Measurements of the package. Run each as ``python -m inference.<subject>.<name>``."""
