"""The experiments. Run each from a checkout, as ``python -m evaluation.<subject>.<name>``."""
