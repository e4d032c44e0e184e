"""What a target is, and what draws from a model say about it."""
