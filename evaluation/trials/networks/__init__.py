"""Trials of `fit_stream` and `fit_posterior` on networks and fly models."""
