"""Generated trials that look for wrong answers at default settings."""
