"""The adaptive head's readouts, and the stack that weighs them."""
