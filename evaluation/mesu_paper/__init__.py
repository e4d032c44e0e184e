"""The MESU paper's experiments."""
