"""A model as training and prediction both see it."""
