"""The fused engine: numba kernels that train linear stacks in place on the CPU.

Only `engine` may be imported eagerly. The other modules load numba.
"""
