"""Put rows of numbers and keys on a scale, and through a fly model."""
