"""Find out by trying how a general module takes its samples, and what it puts out."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from bayesfly.common.inputs import BadInputError, Bundle, Inputs, Shape
from bayesfly.inference.prepared.calling import own_randomness


class Probed(NamedTuple):
    """The shape in which to pass a sample, unless it is the given one, and its output's shape."""

    layout: Shape | None
    outputs: Shape


class Watch(TorchDispatchMode):
    """Notices whether the code under it draws random numbers, and whether it ends by squashing.

    Random numbers are taken from a borrowed generator, which is put back.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.drew_noise = device, False
        self._squashed: list[tuple[str, Tensor]] = []

    def squashing(self, outputs: Tensor) -> str | None:
        """The softmax or sigmoid whose result these outputs are, if they are one."""
        memory = outputs.untyped_storage().data_ptr()
        found = (name for name, t in self._squashed if t.untyped_storage().data_ptr() == memory)
        return next(found, None)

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
            self._squashed.append((name, result))
        return result


def probe(x: Inputs, run: Callable[[Inputs], Shape]) -> Probed:
    """Try two made-up rows like those of ``x``. ``run`` gives the shape of their outputs."""
    first: Exception | None = None
    for layout in [None] if isinstance(x, Bundle) else _layouts(x.shape[1:]):
        try:
            shape = run(x.map(_two_rows) if isinstance(x, Bundle) else _two_rows(x, layout))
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


def _two_rows(like: np.ndarray, shape: Shape | None = None) -> np.ndarray:
    dtype = like.dtype if like.dtype.kind in "biu" else float
    return np.ones((2, *(shape or like.shape[1:])), dtype)
