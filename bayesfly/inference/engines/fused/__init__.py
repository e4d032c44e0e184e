"""The fused engine: numba kernels that train linear stacks in place on the CPU.

Only `engine` may be imported eagerly. The other modules load numba.
"""

MAX_SLOTS = 8  # tensors a rule may change, the weights included
