"""The learner, and how a stream reaches a backend."""
