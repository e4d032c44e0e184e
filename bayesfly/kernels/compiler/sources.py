"""Fingerprint a module's source, with that of every module of this package that it imports."""

import ast
import functools
import hashlib
import re
import sys
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

_PACKAGE = __name__.partition(".")[0]
# Only these statements are parsed, which is ten times faster than parsing whole files.
_IMPORT = re.compile(rf"^(?:from|import) {_PACKAGE}\b[^(\n]*(?:\([^)]*\))?".encode(), re.MULTILINE)


@functools.cache
def source_digest(module: str) -> str:
    """A hash that changes with the code of ``module``, and of what it imports at its top level."""
    return hashlib.sha256(b"".join(_read(name)[0] for name in sorted(reach(module)))).hexdigest()


def reach(module: str) -> set[str]:
    """The module, and those of this package that it imports, directly or not."""
    found, waiting = set(), [module]
    while waiting:
        name = waiting.pop()
        if name not in found:
            found.add(name)
            waiting += _read(name)[1]
    return found


@functools.cache
def _read(module: str) -> tuple[bytes, list[str]]:
    """A module's source, and the modules of this package that it imports."""
    source = (_file(module) or Path(str(sys.modules[module].__file__))).read_bytes()
    imports = []
    for statement in ast.parse(b"\n".join(_IMPORT.findall(source))).body:
        if isinstance(statement, ast.Import):
            imports += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            parent = statement.module or ""
            for alias in statement.names:
                child = f"{parent}.{alias.name}"
                imports.append(child if _file(child) else parent)
    return source, [name for name in imports if _file(name)]


@functools.cache
def _file(module: str) -> Traversable | None:
    """The file of one of this package's modules, or None for any other name."""
    parts = module.split(".")
    if parts[0] != _PACKAGE or not parts[-1].islower():  # some file systems ignore the case
        return None
    root, inside = resources.files(_PACKAGE), "/".join(parts[1:])  # it may lie in a zip file
    names = f"{inside}.py", f"{inside}/__init__.py".lstrip("/")
    return next((path for path in map(root.joinpath, names) if path.is_file()), None)
