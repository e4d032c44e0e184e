"""The papers' experiments. Run each from a checkout, as ``python -m evaluation.<name>``."""
