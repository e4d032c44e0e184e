"""For each case, the fields that the release got wrong. Its labels and novelty still hold."""

CORRECTED = {}
