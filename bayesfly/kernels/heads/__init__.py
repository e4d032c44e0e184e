"""The loops of the full, Dirichlet and mean-field heads."""
