"""Times and their ratios. ``python -m inference.speed`` runs the main ones."""
