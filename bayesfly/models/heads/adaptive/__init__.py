"""The adaptive head: several readouts with different memories, and a stack that weighs them."""
