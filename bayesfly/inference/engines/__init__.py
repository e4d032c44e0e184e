"""Engines run blocks of steps. They hold no rule's maths and check no input."""
