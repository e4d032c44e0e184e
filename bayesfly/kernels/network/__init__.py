"""Train and run stacks of linear layers in place, on the tensors' own memory."""

from typing import Any

Rule = Any  # a `bayesfly.inference.Rule`, whose methods the kernels trace
MAX_SLOTS = 8  # tensors a rule may change, the weights included


def slot_names(rule: Rule) -> tuple[str, ...]:
    """Everything that the rule may change: the weights, then its own state."""
    return (*(("mu", "sigma") if rule.bayesian else ("weight",)), *rule.slots)
