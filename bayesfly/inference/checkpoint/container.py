"""The file itself: written atomically, and verified before anything in it is believed."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from bayesfly.inference.checkpoint import migrations

VERSION = 3
MAX_HEADER_BYTES = 2**26
_BLANK = "0" * 64
_CHECKSUM = re.compile(rb'"sha256":"([0-9a-f]{64})"')

FilePath = str | os.PathLike[str]


class CheckpointError(ValueError):
    """A file that is not a whole checkpoint which this release can read."""


def write(path: FilePath, contents: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Replace ``path`` in one step. If anything fails on the way, the old file is untouched."""
    metadata = {"format": "bayesfly", "version": str(VERSION), "sha256": _BLANK}
    metadata["contents"] = json.dumps(contents)
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    own = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    data = safetensors.torch.save(own, metadata)
    end = 8 + int.from_bytes(data[:8], "little")
    if end > MAX_HEADER_BYTES:
        raise ValueError(
            f"the header, with extra=, is past the limit of {MAX_HEADER_BYTES:,} bytes"
        )
    mark = _CHECKSUM.search(data, 0, end)
    assert mark is not None

    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: the folder {target.parent} does not exist")
    partial = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(data)
            file.seek(mark.start(1))
            file.write(hashlib.sha256(data).hexdigest().encode())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: FilePath) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents in the present format, and the tensors, which own their memory."""
    with Path(path).expanduser().open("rb") as file, understood(path):
        start, size = file.read(9), os.fstat(file.fileno()).st_size
        end = 8 + int.from_bytes(start[:8], "little")
        if start[8:] != b"{" or end > min(size, MAX_HEADER_BYTES):
            raise CheckpointError(
                f"{path} is truncated or damaged, or is not a bayesfly checkpoint"
            )
        file.seek(0)
        header = file.read(end)
        metadata = json.loads(header[8:]).get("__metadata__", {})
        if metadata.get("format") != "bayesfly":
            raise CheckpointError(f"{path} is damaged, or is not a bayesfly checkpoint")
        if int(metadata["version"]) > VERSION:
            raise CheckpointError(
                f"{path} has the newer format version {metadata['version'][:20]}, and this release "
                f"reads up to {VERSION}. Upgrade bayesfly. If that fails, the file is damaged"
            )
        file.seek(0)
        data = file.read()
        digest = hashlib.sha256(_CHECKSUM.sub(f'"sha256":"{_BLANK}"'.encode(), data[:end], count=1))
        digest.update(memoryview(data)[end:])
        if digest.hexdigest() != metadata["sha256"]:
            raise CheckpointError(f"{path} is truncated or damaged: its checksum does not match")
        contents, tensors = json.loads(metadata["contents"]), safetensors.torch.load(data)
        return migrations.upgrade(contents, tensors, int(metadata["version"])), tensors


@contextmanager
def understood(path: FilePath) -> Iterator[None]:
    """Turn every failure to make sense of a file into one kind of error that names the file."""
    try:
        yield
    except (CheckpointError, OSError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        raise CheckpointError(
            f"{path} is damaged, or was not written by bayesfly ({cause})"
        ) from error
