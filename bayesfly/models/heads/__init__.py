"""Bayesian readouts of the Kenyon-cell code."""
