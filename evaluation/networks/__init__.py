"""Whether the uncertainty of networks holds at default settings."""
