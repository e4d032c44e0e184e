"""Train and run stacks of linear layers in place, on the tensors' own memory."""

from typing import Any

RuleForm = Any  # as `inference.backends.binding` defines it: a rule, its numbers and its slots
MAX_SLOTS = 8  # tensors a rule may change, the weights included
