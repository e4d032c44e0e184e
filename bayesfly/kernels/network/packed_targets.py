"""The columns of a DER++ target: its label, the weights of its two losses, and its logits."""

LABEL, LABEL_WEIGHT, LOGIT_WEIGHT, LOGITS = 0, 1, 2, 3
