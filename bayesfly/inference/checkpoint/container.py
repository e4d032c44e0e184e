"""The file itself: written atomically, and verified before anything in it is believed."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from bayesfly.common.state import CheckpointError
from bayesfly.inference.checkpoint import files
from bayesfly.inference.checkpoint.files import FilePath

VERSION = 4
MAX_HEADER_BYTES = 2**26
_PIECE_BYTES = 2**20
_BLANK = "0" * 64
_CHECKSUM = re.compile(rb'"sha256":"([0-9a-f]{64})"')


def write(path: FilePath, contents: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Replace ``path`` in one step. If anything fails on the way, the old file is untouched."""
    metadata = {"format": "bayesfly", "version": str(VERSION), "sha256": _BLANK}
    metadata["contents"] = json.dumps(contents, default=_as_plain)
    header, names = _header(metadata, tensors)
    if len(header) > MAX_HEADER_BYTES:
        raise ValueError(
            f"the header, with extra=, is past the limit of {MAX_HEADER_BYTES:,} bytes"
        )
    mark, digest = _CHECKSUM.search(header), hashlib.sha256(header)
    assert mark is not None
    with files.replacing(path) as file:
        file.write(header)
        for name in names:
            for piece in _pieces(tensors[name].detach()):
                digest.update(piece)
                file.write(piece)
        file.seek(mark.start(1))
        file.write(digest.hexdigest().encode())


def _as_plain(item: Any) -> Any:
    if isinstance(item, np.generic | np.ndarray | Tensor):
        return item.tolist()
    raise TypeError(f"a checkpoint holds only JSON data, and no {type(item).__name__}")


def _header(metadata: dict[str, str], tensors: dict[str, Tensor]) -> tuple[bytes, list[str]]:
    """A safetensors header, and the order of its tensors: widest type first, for alignment.

    The library's own writers copy every tensor, or in some releases lose a file's permissions and
    the reason for a failed write. So it is only asked what it calls each type.
    """
    empty = {name: torch.empty(0, dtype=t.dtype, device="cpu") for name, t in tensors.items()}
    entries, end = json.loads(safetensors.torch.save(empty)[8:]), 0
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    for name in names:
        start, end = end, end + tensors[name].nbytes
        entries[name] |= {"shape": list(tensors[name].shape), "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": metadata} | entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, names


def _pieces(tensor: Tensor) -> Iterator[memoryview]:
    """Its bytes, so few at a time that a copy from a device or a strided view stays small."""
    rows = torch.atleast_1d(tensor)
    for part in rows.split(max(1, _PIECE_BYTES * len(rows) // rows.nbytes)) if rows.nbytes else ():
        copy = torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part)
        yield copy.view(-1).view(torch.uint8).numpy().data


def read(path: FilePath) -> tuple[dict[str, Any], dict[str, Tensor], int]:
    """The contents, the tensors, which own their memory, and the version of their format."""
    with Path(path).expanduser().open("rb") as file:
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
        return contents, tensors, int(metadata["version"])


@contextmanager
def understood(path: FilePath) -> Iterator[None]:
    """Turn every failure to make sense of a file into one kind of error that names the file."""
    try:
        yield
    except (CheckpointError, OSError, Warning):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        raise CheckpointError(
            f"{path} is damaged, or was not written by bayesfly ({cause})"
        ) from error
