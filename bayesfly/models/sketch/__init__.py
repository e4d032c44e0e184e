"""What a model remembers of its inputs: low-rank Gaussians, and the scores that they gave."""
