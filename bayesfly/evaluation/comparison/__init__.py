"""`compare`: methods by seeds on a scenario, to a table."""
