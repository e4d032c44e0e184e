"""Compile kernels with numba, and keep the compiled code between runs.

numba's own cache does not serve. It notices edits only in the file that defines a kernel, fails for
good on a damaged file, and ignores a folder that it cannot write to, such as one that was filled
while an image was built. Here each kernel has one file, named after all that went into it.
"""

import contextlib
import functools
import gc
import hashlib
import logging
import pickle
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import ccallback, compiler, compiler_lock, registry, serialize

from bayesfly.kernels.compiler.sources import source_digest

_PATIENCE_SECONDS = 2.0
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_config: Any = numba.config
if _config.DISABLE_JIT:
    raise RuntimeError(
        "bayesfly's kernels generate machine code, and cannot run as plain Python: unset "
        "NUMBA_DISABLE_JIT"
    )


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """A serial numba function that releases the GIL and is compiled on its first call.

    It is compiled anew after an edit of its module, or of any module of this package that its
    module imports, directly or not.
    """
    defaults: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    dispatcher = numba.njit(**defaults | options)(function)
    dispatcher._cache = _Cache(function, options=options)
    dispatcher.compile = _without_collecting()(dispatcher.compile)
    return dispatcher


def entry(function: Callable[..., Any]) -> Any:
    """A `kernel` that allocates nothing, so that passing an array costs no reference counting."""
    return kernel(function, _nrt=False)


def subroutine(function: Callable[..., Any]) -> Any:
    """An `entry` for other kernels. It is inlined, since tuples of arrays are slow to pass."""
    return kernel(function, _nrt=False, no_cpython_wrapper=True, forceinline=True)


def specialised(dispatcher: Any, *example: Any) -> Callable[..., Any]:
    """A `kernel` for arguments of just these types and layouts, which the caller vouches for.

    It saves numba's look at each member of each tuple, which costs as much as a small step.
    """
    compiled = dispatcher.compile(tuple(map(numba.typeof, example)))
    # Measures of a model's memory, such as River's, stop at a Python function. From a compiled one
    # they go on through all of numba, and can fail on its dead weak references.
    return lambda *arguments: compiled(*arguments)


def c_function(function: Callable[..., Any], *, cache: bool, modules: Sequence[str]) -> Any:
    """Compile a function from int64s to a float64, for kernels to call by its ``address``.

    It cannot allocate arrays. ``modules`` names further modules whose code ends up in it.
    """
    signature = (numba.int64,) * function.__code__.co_argcount, numba.float64
    compiled: Any = ccallback.CFunc(
        function, signature, {}, {"error_model": "numpy", "_nrt": False}
    )
    if cache:
        compiled._cache = _Cache(function, modules)
    with _without_collecting():
        compiled.compile()
    return compiled


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """numba's many objects set off collections that walk all of torch's, a tenth of its time."""
    with compiler_lock.global_compiler_lock:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


def cache_folder() -> Path:
    """Where compiled kernels are kept."""
    return Path(_config.CACHE_DIR or platformdirs.user_cache_dir("bayesfly"), "kernels")


def writable_cache_folder() -> Path:
    """The same folder, or an `OSError` that says why kernels cannot be kept there."""
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(
            f"cannot keep kernels in {folder} ({error.strerror}): set NUMBA_CACHE_DIR"
        ) from error
    return folder


@functools.cache
def cpu_features() -> frozenset[str]:
    """LLVM's names of the instruction sets that kernels are compiled for."""
    _, _, features = registry.cpu_target.target_context.codegen().magic_tuple()
    return frozenset(name[1:] for name in features.split(",") if name.startswith("+"))


class _Notice:
    """Says once, when compiling has gone on for a while, what the process is waiting for."""

    def __init__(self) -> None:
        self._wanted = True
        self._seconds = 0.0
        self._latest = 0.0

    @contextlib.contextmanager
    def silenced(self) -> Iterator[None]:
        """For a caller who has asked for the compiling."""
        before, self._wanted = self._wanted, False
        try:
            yield
        finally:
            self._wanted, self._seconds = before, 0.0

    def compiling_starts(self) -> None:
        self._latest = time.monotonic()

    def compiling_ends(self) -> None:
        now = time.monotonic()
        self._seconds += now - self._latest
        self._latest = now
        if self._wanted and self._seconds > _PATIENCE_SECONDS:
            self._wanted = False
            logging.getLogger("bayesfly.kernels").warning(
                "bayesfly is compiling its kernels, which takes some seconds. Later runs load them "
                "from %s, and `python -m bayesfly --compile` fills that folder in advance.",
                cache_folder(),
            )


notice = _Notice()


class _Cache:
    """What numba asks of a function's cache. A file is a checksum, then the pickled code."""

    def __init__(
        self, function: Callable[..., Any], modules: Sequence[str] = (), options: object = None
    ) -> None:
        self.cache_path = str(cache_folder())
        self._function = function
        self._modules = (__name__, function.__module__, *modules)
        self._options = options

    def load_overload(self, signature: Any, context: Any) -> Any:
        """The compiled function, or None if its file is missing, unreadable or damaged."""
        context.refresh()
        with contextlib.suppress(OSError):
            data = self._path(signature, context.codegen()).read_bytes()
            checksum, code = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
            if checksum == hashlib.sha256(code).digest():
                return compiler.CompileResult._rebuild(context, *pickle.loads(code))
        notice.compiling_starts()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        """Keep the compiled function. With nowhere to write, each process compiles its own."""
        notice.compiling_ends()
        if result.library.has_dynamic_globals:  # addresses that hold in this process alone
            return
        code = serialize.dumps(result._reduce())
        path = self._path(signature, result.codegen)
        partial = path.with_suffix(f".{uuid.uuid4().hex[:8]}.partial")
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                partial.write_bytes(hashlib.sha256(code).digest() + code)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def _path(self, signature: Any, codegen: Any) -> Path:
        function = self._function
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        fields = _field_names(getattr(signature, "args", signature))
        ingredients = (
            *(function.__module__, function.__qualname__, function.__code__.co_firstlineno),
            *(signature, fields, self._options, serialize.dumps(closure) if closure else None),
            *map(source_digest, self._modules),
            *(sys.version_info[:2], numba.__version__, codegen.magic_tuple()),
            *(int(_config.OPT), _config.BOUNDSCHECK),
        )
        digest = hashlib.sha256(repr(ingredients).encode()).hexdigest()[:24]
        return Path(self.cache_path, f"{function.__name__}-{digest}.kernel")


def _field_names(kinds: Sequence[Any]) -> list[Any]:
    """What the names of numba's types leave out: the order of the fields of named tuples."""
    named: list[Any] = [kind for kind in kinds if isinstance(kind, numba.types.BaseNamedTuple)]
    return [(kind.fields, _field_names(list(kind))) for kind in named]
