"""For each case, the fields that the release got wrong. Its labels and novelty still hold."""

# The full head's softmax ignored the classes' frequencies, and was too sure among many classes.
CORRECTED = {"full": ("probs", "total", "epistemic"), "estimator_warming": ("probs",)}
