"""For a release and a case, the fields that it got wrong. Its labels and novelty still hold."""

# The full head's softmax ignored the classes' frequencies, and was too sure among many classes.
# The Dirichlet head averaged over draws after choosing its power without them, and was too unsure.
# After a dozen rows, intervals took the noise for known, and were too narrow.
CORRECTED = {
    ("b27a5df", "regressor_adaptive_early"): ("low", "high"),
    ("b80cdeb", "full"): ("probs", "total", "epistemic"),
    ("b80cdeb", "dirichlet"): ("probs", "total", "epistemic"),
    ("b80cdeb", "estimator_warming"): ("probs",),
    ("b80cdeb", "estimator_dirichlet"): ("probs",),
}
