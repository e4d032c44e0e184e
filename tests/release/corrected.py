"""For each case, the fields that the release got wrong. Its labels and novelty still hold."""

# The full head's softmax ignored the classes' frequencies, and was too sure among many classes.
# The Dirichlet head averaged over draws after choosing its power without them, and was too unsure.
CORRECTED = {
    **dict.fromkeys(("full", "dirichlet"), ("probs", "total", "epistemic")),
    **dict.fromkeys(("estimator_warming", "estimator_dirichlet"), ("probs",)),
}
