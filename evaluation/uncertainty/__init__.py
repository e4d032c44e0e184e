"""Whether OOD scores, intervals and sets hold at default settings, and what they are good for."""
