"""A digest of all that decides a run's result, which is the same in every process.

A pickle will not do: it names a user's function without its code, and a lambda not at all.
"""

import dis
import hashlib
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype)
_INSTALLED = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_INSTALLED.append(Path(__file__).parents[2])


class Fingerprints:
    """Remembers each object's digest, since all tasks of a scenario may share one data set."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, str]] = {}

    def __call__(self, thing: Any) -> str:
        if isinstance(thing, _PLAIN):
            return repr(thing)
        if id(thing) not in self._known:
            self._known[id(thing)] = thing, "itself"
            if isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
                digest = hashlib.sha256(np.ascontiguousarray(thing).ravel().view(np.uint8).data)
                digest.update(repr((thing.dtype, thing.shape)).encode())
            else:
                parts = [type(thing).__name__, *map(self, _parts(thing))]
                ordered = sorted(parts) if isinstance(thing, set | frozenset) else parts
                digest = hashlib.sha256(repr(ordered).encode())
            self._known[id(thing)] = thing, digest.hexdigest()
        return self._known[id(thing)][1]


def _parts(thing: Any) -> list[Any]:
    if isinstance(thing, torch.Tensor):
        numbers = thing.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return [numbers, str((thing.dtype, thing.device.type)), thing.shape, thing.requires_grad]
    if type(thing) in (list, tuple, set, frozenset):
        return list(thing)
    if type(thing) is dict:
        return list(thing.items())
    if isinstance(thing, types.ModuleType):
        return [thing.__name__]
    if isinstance(thing, types.CodeType):
        return [thing.co_code, thing.co_consts, thing.co_names]
    if isinstance(thing, type | types.FunctionType):
        return [thing.__module__, thing.__qualname__, *_definition(thing)]
    if isinstance(thing, property):
        return [thing.fget]
    if isinstance(thing, types.MethodType | staticmethod | classmethod):
        return [thing.__func__, getattr(thing, "__self__", None)]
    reduced = thing.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _definition(thing: Any) -> list[Any]:
    """The code of a user's class or function, with the values that it reads."""
    file = getattr(sys.modules.get(thing.__module__), "__file__", None)
    is_installed = thing.__module__ in sys.builtin_module_names or (
        file is not None and any(map(Path(file).is_relative_to, _INSTALLED))
    )
    if isinstance(thing, type):
        kept = (*_PLAIN, tuple, types.FunctionType, property, staticmethod, classmethod)
        members = {k: v for k, v in vars(thing).items() if isinstance(v, kept) and _matters(k)}
        return [] if is_installed else [thing.__bases__, members]
    cells = [cell.cell_contents for cell in thing.__closure__ or ()]
    if is_installed:
        return cells
    read = [thing.__globals__.get(name) for name in _globals(thing.__code__)]
    return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, cells, read]


def _matters(member: str) -> bool:
    return not member.startswith("__") or member in (
        "__init__",
        "__call__",
        "__getitem__",
        "__iter__",
    )


def _globals(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _globals(inner)
