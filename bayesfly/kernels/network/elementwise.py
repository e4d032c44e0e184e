"""A rule's update as one sweep over whole tensors, for gradients that torch has computed.

In torch each operation of a formula crosses memory once, and the adaptive step has some thirty.
As in `updates`, the kernel holds none of the rule's maths: it traces the rule's own method.
"""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesfly.kernels.compiler.simd import F32, F64, I64, Emitter, Value
from bayesfly.kernels.network import RuleForm
from bayesfly.kernels.network.updates import compile_for, symbolic


class Sweep:
    """For a rule that reads only its slots, one gradient, the batch size and ``sigma_prior``."""

    def __init__(self, form: RuleForm) -> None:
        self._numbers = np.array([0, 0, 0, *form.numbers.values()], np.float64)  # see `__call__`
        self._kernel = _compile(form).ctypes

    def __call__(
        self, slots: Sequence[Tensor], grad: Tensor, batch: int, factor: float, prior: float
    ) -> None:
        """All are float32, on the CPU, contiguous and of one size. ``factor`` scales ``grad``."""
        addresses = np.array([tensor.data_ptr() for tensor in (grad, *slots)], np.int64)
        numbers = self._numbers.copy()
        numbers[:3] = batch, factor, prior
        self._kernel(addresses.ctypes.data, numbers.ctypes.data, grad.numel(), 0, 0)
        for tensor in slots:  # so that autograd notices, as after any change in place
            torch.autograd.graph.increment_version(tensor)


@functools.cache
def _compile(form: RuleForm) -> Any:
    def traced(code: Emitter, addresses: Value, numbers: Value, length: Value, *_: Value) -> None:
        table, values = code.pointer(addresses, I64), code.pointer(numbers, F64)
        rule = symbolic(form, values + 3).rule
        batch, factor, grad = values[0], values[1].to(F32), code.pointer(table[0])
        slots = {name: code.pointer(table[at]) for at, name in enumerate(form.slots, start=1)}
        for span in code.spans(length):
            seen = {name: slot[span] for name, slot in slots.items()}
            seen["grad_mu" if rule.bayesian else "grad"] = grad[span] * factor
            for name, value in rule.update(
                SimpleNamespace(**seen, batch_size=batch, sigma_prior=values[2])
            ).items():
                slots[name][span] = value

    return compile_for(form, traced, "sweep")
