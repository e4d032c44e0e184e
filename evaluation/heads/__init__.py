"""The fly model's heads, beside each other and beside simpler learners."""
