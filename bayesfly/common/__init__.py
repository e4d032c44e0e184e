"""What every part of the package shares. Nothing here is public."""
