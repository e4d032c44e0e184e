"""Compile kernels with numba, and keep the compiled code between runs."""

import functools
import hashlib
import platform
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import platformdirs
from llvmlite import ir

from bayesfly.inference.engines.fused.simd import I32, Code, Value, inner

_lock = threading.Lock()


@functools.cache
def _cache_folder() -> str:
    """A folder named after every source file that can end up inside a kernel.

    numba notices edits only in the file that defines a kernel, not in what it calls.
    """
    inference = Path(__file__).parents[2]
    sources = [*Path(__file__).parent.glob("*.py"), *inference.glob("rules/*.py")]
    sources += [inference / "likelihoods.py", inference.parent / "models" / "layer.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources)))
    root = numba.config.CACHE_DIR or platformdirs.user_cache_dir("bayesfly")  # type: ignore[attr-defined]
    return str(Path(root, "kernels", digest.hexdigest()[:16]))


def kernel(function: Callable[..., Any], *, cache: bool = True) -> Any:
    """A serial numba function that releases the GIL and is compiled on its first call."""
    return _decorate(
        functools.partial(numba.njit, nogil=True, error_model="numpy"), function, cache
    )


def c_function(function: Callable[..., Any], arguments: int, *, cache: bool) -> Any:
    """Compile a function of int64 arguments, for kernels to reach through `call`."""
    signature = numba.void(*[numba.int64] * arguments)
    return _decorate(functools.partial(numba.cfunc, signature), function, cache)


def _decorate(decorator: Callable[..., Any], function: Callable[..., Any], cache: bool) -> Any:
    config: Any = numba.config
    with _lock:
        before, config.CACHE_DIR = config.CACHE_DIR, _cache_folder()
        try:
            return decorator(cache=cache)(function)
        except RuntimeError as error:
            if "no locator available" not in str(error):
                raise
            return decorator(cache=False)(function)  # nowhere to write: compile in each process
        finally:
            config.CACHE_DIR = before


@inner
def call(code: Code, address: Value, *arguments: Value) -> None:
    """Call the `c_function` at ``address``."""
    kind = ir.FunctionType(ir.VoidType(), [argument.ir.type for argument in arguments])
    target = code.builder.inttoptr(address.ir, kind.as_pointer())
    code.builder.call(target, [argument.ir for argument in arguments])


@inner
def flush_denormals(code: Code, enabled: Value) -> Value:
    """Set whether this thread treats denormal floats as zero, and return the former setting.

    Decaying state drifts into that range, where x86 arithmetic can be a hundred times slower.
    """
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return enabled
    flags = 0x8040  # flush-to-zero and denormals-are-zero, in the MXCSR register
    register = code.variable(code.constant(0, I32))
    code.call("llvm.x86.sse.stmxcsr", ir.VoidType(), register.address)
    before = register.value
    register.value = (enabled != 0).select(before | flags, before & ~flags)
    code.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), register.address)
    return before & flags
