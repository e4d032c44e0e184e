"""The learner, and how a stream reaches an engine."""
