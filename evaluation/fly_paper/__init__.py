"""The fly paper's experiments."""
