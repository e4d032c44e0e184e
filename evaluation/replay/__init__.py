"""Classes that come in turn, with replay and without."""
