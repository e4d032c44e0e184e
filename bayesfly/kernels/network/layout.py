"""The table through which kernels find a layer's tensors and working memory.

Each layer is one row of int64 entries, sizes and addresses, so that one compiled kernel serves
any depth and width. Working buffers have their rows padded to whole vectors. Weights are the
tensors' own unpadded memory.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

from bayesfly.kernels.compiler.simd import F32, I64, Emitter, Pointer, Value
from bayesfly.kernels.memory import padded
from bayesfly.kernels.network import MAX_SLOTS


class Field(IntEnum):
    """Positions in a layer's row."""

    N_IN = 0
    N_OUT = 1
    ROWS = 2  # of input: the batch in the first layer, and batch x samples after it
    COPIES = 3  # of output for each input row: the samples in the first layer, else 1
    RELU = 4
    GAUSSIAN = 5
    X = 6  # (rows, n_in): the input
    X2 = 7  # (rows, n_in): its squares
    MEAN = 8  # (rows, n_out): the mean of each pre-activation
    VARIANCE = 9  # (rows, n_out)
    NOISE = 10  # (rows x copies, n_out)
    OUT = 11  # (rows x copies, n_out): the output, which is the next layer's X
    OUT2 = 12  # (rows x copies, n_out): the next layer's X2
    DELTA = 13  # (rows x copies, n_out): the loss's gradient in the output
    A = 14  # (rows, n_out): the weight's gradient is A^T X
    B = 15  # (rows, n_out): B^T X2 is sigma's gradient over sigma, or the squared gradient
    UNITS = 16  # (n_out,) int64: a list of output units
    WIDE = 17  # whether it has enough work to share among threads
    WEIGHT = 18  # a tensor's entries start here
    BIAS = WEIGHT + MAX_SLOTS + 3
    SIZE = BIAS + MAX_SLOTS + 3


# A tensor's entries are the addresses of its slots, means first and then sigma, followed by these.
MU_PRIOR = MAX_SLOTS  # an address
MU_PRIOR_VARIES = MAX_SLOTS + 1  # whether each weight has its own, or all share one number
SIGMA_PRIOR = MAX_SLOTS + 2  # an address


class Plan(IntEnum):
    """Positions in the settings of a run."""

    BATCH = 0
    SAMPLES = 1
    SEED = 2
    DRAWS = 3  # random numbers a step
    PERIOD = 4  # steps between two applications of forgetting, or 0
    DEPTH = 5  # the number of layers
    OPTIONS = 6  # address of the rule's numeric options
    UPDATE = 7  # addresses of the rule's tasks, or 0 for those that are not needed
    UPDATE_AND_PROJECT = 8
    FORGET = 9
    LOSS = 10  # address of the likelihood's kernel
    TOTAL = 11  # address of working memory for it: one padded output row
    SCORE = 12  # address of its float64 results
    PROJECT = 13  # addresses of the tasks that all rules share
    PROPAGATE = 14


class Layer:
    """A row of the table, as seen from inside a kernel."""

    def __init__(self, code: Emitter, address: Value) -> None:
        self.code = code
        self.row = row = code.pointer(address, I64)
        self.n_in, self.n_out = row[Field.N_IN], row[Field.N_OUT]
        self.rows, self.copies = row[Field.ROWS], row[Field.COPIES]
        self.relu, self.gaussian = row[Field.RELU] != 0, row[Field.GAUSSIAN] != 0
        self.has_bias, self.wide = row[Field.BIAS] != 0, row[Field.WIDE] != 0
        self.units = code.pointer(row[Field.UNITS], I64)
        self.x, self.x2 = self._buffer(Field.X, self.n_in), self._buffer(Field.X2, self.n_in)
        self.mean = self._buffer(Field.MEAN, self.n_out)
        self.variance = self._buffer(Field.VARIANCE, self.n_out)
        self.noise = self._buffer(Field.NOISE, self.n_out)
        self.out = self._buffer(Field.OUT, self.n_out)
        self.out2 = self._buffer(Field.OUT2, self.n_out)
        self.delta = self._buffer(Field.DELTA, self.n_out)
        self.a, self.b = self._buffer(Field.A, self.n_out), self._buffer(Field.B, self.n_out)

    def slots(self, tensor: Field, count: int) -> list[Pointer]:
        """The first ``count`` slots of the weight or the bias."""
        return [self.code.pointer(self.row[tensor + slot]) for slot in range(count)]

    def _buffer(self, field: Field, width: Value) -> Callable[[Any], Pointer]:
        """A function from a row's number to its start."""
        start, stride = self.code.pointer(self.row[field], F32), padded(width)
        return lambda row: start + stride * row
