"""Experiments with the matrix posterior."""
