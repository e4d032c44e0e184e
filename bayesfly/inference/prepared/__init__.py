"""A model as training and prediction both see it: how it is called, and what input it takes."""
