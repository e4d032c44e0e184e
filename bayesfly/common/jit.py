"""Compile kernels with numba, and keep the compiled code between runs."""

import functools
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import platformdirs

_SOURCES = (
    "common/jit.py",
    "inference/engines/fused/*.py",
    "inference/rules/*.py",
    "likelihoods/gaussian.py",
    "models/layer.py",
    "models/heads/kernels.py",
)
_lock = threading.Lock()


@functools.cache
def _cache_folder() -> str:
    """A folder named after every source file that can end up inside a kernel.

    numba notices edits only in the file that defines a kernel, not in what it calls.
    """
    package = Path(__file__).parents[1]
    sources = [path for pattern in _SOURCES for path in package.glob(pattern)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources)))
    root = numba.config.CACHE_DIR or platformdirs.user_cache_dir("bayesfly")  # type: ignore[attr-defined]
    return str(Path(root, "kernels", digest.hexdigest()[:16]))


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """A serial numba function that releases the GIL and is compiled on its first call."""
    return _decorate(
        functools.partial(numba.njit, nogil=True, error_model="numpy", **options), function, True
    )


def c_function(function: Callable[..., Any], arguments: int, *, cache: bool) -> Any:
    """Compile a function of int64 arguments, for kernels to call by its address."""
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
