"""Turn the columns of a table into the `Batch` that a learner takes."""
