"""Long streams, load, signals and damaged files."""
