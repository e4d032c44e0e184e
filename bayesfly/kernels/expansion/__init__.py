"""Find the active cells of a fly expansion."""
