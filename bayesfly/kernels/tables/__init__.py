"""Scale a table's columns, and find outliers and drift."""
