"""scikit-learn estimators for tables that keep arriving."""
