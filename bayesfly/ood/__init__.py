"""The out-of-distribution detector: low-rank Gaussians of a model's inputs, and their scores."""
