"""Find out by trying how a general module takes its samples, and what it puts out."""

import itertools
import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from bayesfly.common.batch import BadInputError, Bundle, Inputs, Shape
from bayesfly.inference.prepared.calling import own_randomness


class Probed(NamedTuple):
    """The shape in which to pass a sample, unless it is the given one, and its output's shape."""

    layout: Shape | None
    outputs: Shape


class OperationTracer(TorchDispatchMode):
    """Notices whether the code under it draws random numbers, and whether it ends by squashing.

    Random numbers are taken from a borrowed generator, which is put back.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.drew_noise = device, False
        self._squashed: list[tuple[str, Tensor, Tensor]] = []

    def squashing(self, outputs: Tensor) -> str | None:
        """The softmax or sigmoid whose result these outputs are, if they are one."""
        memory = outputs.untyped_storage().data_ptr()
        for name, result, copy in self._squashed:  # a later step may have worked in place
            if result.untyped_storage().data_ptr() == memory and torch.equal(result, copy):
                return name
        return None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else torch would take seconds to import its compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Attention carries the tag for the sake of its dropout, which evaluation mode turns off.
        random = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.name()
        self.drew_noise |= random
        with own_randomness(self._device) if random else nullcontext():
            result = func(*args, **(kwargs or {}))
        if (name := func.overloadpacket.__name__.strip("_")) in ("softmax", "sigmoid"):
            self._squashed.append((name, result, result.clone()))
        return result


def uncompiled() -> AbstractContextManager[object]:
    """Have compiled blocks run as plain code, which a `OperationTracer` can see into."""
    compiler_is_loaded = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if compiler_is_loaded else nullcontext()


def probe(x: Inputs, run: Callable[[Inputs], Shape]) -> Probed:
    """Try two rows like those of ``x``. ``run`` gives the shape of their outputs.

    Real numbers are made up, since they may be faulty. Tokens are the user's own, which a model may
    need, or else made up too.
    """
    first: Exception | None = None
    arrays = x.arrays if isinstance(x, Bundle) else [x]
    tokens = len(x) and any(array.dtype.kind in "iu" for array in arrays)
    layouts = [None] if isinstance(x, Bundle) else _layouts(x.shape[1:])
    for layout, own in itertools.product(layouts, (True, False) if tokens else (False,)):
        rows = partial(_two_rows, shape=layout, own=own)
        try:
            shape = run(x.map(rows) if isinstance(x, Bundle) else rows(x))
            if len(shape) >= 2 and shape[0] == 2:
                return Probed(layout, shape[1:])
            raise ValueError(f"two rows gave the shape {shape}, not (2, outputs)")
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            first = first or error
    shapes = [a.shape[1:] for a in x.arrays] if isinstance(x, Bundle) else x.shape[1:]
    raise BadInputError(
        f"the model cannot take samples whose features have the shape {shapes}: {first}"
    ) from first


def _layouts(shape: Shape) -> list[Shape | None]:
    """The shape as given, then the others in which the same image or vector could be meant."""
    size = math.prod(shape)
    side = math.isqrt(size)
    others: list[Shape | None] = [(size,)]
    if len(shape) > 2 and shape[0] == 1:
        others.append(shape[1:])
    if len(shape) == 2:
        others.append((1, *shape))
    if len(shape) == 1 and side * side == size:
        others.append((1, side, side))
    return [None, *others]


def _two_rows(like: np.ndarray, shape: Shape | None, own: bool) -> np.ndarray:
    whole, shape = like.dtype.kind in "biu", (2, *(shape or like.shape[1:]))
    if whole and own:
        return like[[0, 0]].reshape(shape)
    return np.ones(shape, like.dtype if whole else float)
