"""MNIST and Fashion-MNIST, from disk, from the network or from the embedded sample."""

import contextlib
import gzip
import os
import shutil
import tempfile
import zlib
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs

from bayesfly.common import checks
from bayesfly.data.scenario import Dataset

_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_BAD_GZIP = (gzip.BadGzipFile, EOFError, zlib.error)
_BAD_IDX = (AssertionError, KeyError, RuntimeError, TypeError, ValueError)  # from torchvision


class _Source(NamedTuple):
    folder: str  # also the name of torchvision's class
    md5: tuple[str, ...]  # the start of each unpacked file's


_SOURCES = {
    "mnist": _Source("MNIST", ("6bbc9ace898e", "a25bea736e30", "2646ac647ad5", "27ae3e4e0951")),
    "fashion-mnist": _Source(
        "FashionMNIST", ("f4a8712d7a06", "9018921c3c67", "8181f5470baa", "15d484375f8d")
    ),
}


def load(
    name: str,
    root: str | os.PathLike[str] | None = None,
    *,
    sample: bool = False,
    download: bool = True,
) -> Dataset:
    """Load ``"mnist"`` or ``"fashion-mnist"``.

    Images are float32 of shape (n, 1, 28, 28), standardised by that set's own training mean and
    deviation. Labels are int64. Files are looked for in ``root``, then in ``$BAYESFLY_DATA``, then
    in the user's cache folder, in torchvision's layout, gzipped or not. Of these, only the last
    is ever written to.

    Args:
        name: The data set.
        root: A folder that holds ``MNIST/raw`` or ``FashionMNIST/raw``.
        sample: Load the few thousand images that ship with the package instead.
        download: Whether to fetch missing files through torchvision.

    >>> x, y = load("mnist", sample=True).test
    >>> x.shape, x.dtype.name, y.dtype.name
    ((1000, 1, 28, 28), 'float32', 'int64')
    """
    spelled = name.lower().replace("_", "-") if isinstance(name, str) else name
    name = checks.one_of(
        "data set", {"fashionmnist": "fashion-mnist"}.get(spelled, spelled), _SOURCES
    )
    if sample:
        with (resources.files(__package__) / "sample" / f"{name}.npz").open("rb") as file:
            stored = np.load(file)
            arrays = [stored[key] for key in ("x_train", "y_train", "x_test", "y_test")]
    else:
        paths = _locate(name, root, download)
        arrays = [_read(path, name, index) for index, path in enumerate(paths)]
    x_train, y_train, x_test, y_test = arrays
    if len(x_train) != len(y_train) or len(x_test) != len(y_test):
        raise ValueError(f"the files of {name} hold different numbers of images and labels")

    counts = sum(np.bincount(part.ravel(), minlength=256) for part in np.array_split(x_train, 64))
    levels = np.arange(256)
    centred = levels - np.average(levels, weights=counts)
    table = (centred / (np.sqrt(np.average(centred**2, weights=counts)) or 1)).astype(np.float32)
    return Dataset(
        (table[x_train][:, None], y_train.astype(np.int64)),
        (table[x_test][:, None], y_test.astype(np.int64)),
    )


def _locate(name: str, root: str | os.PathLike[str] | None, download: bool) -> list[Path]:
    folder, cache = _SOURCES[name].folder, platformdirs.user_cache_path("bayesfly")
    given = [Path(place).expanduser() for place in (root, os.environ.get("BAYESFLY_DATA")) if place]
    for place in (*given, cache):
        if paths := _files_in(_child(_child(place, folder), "raw")):
            return paths
    reason = "download=False"
    if download:
        try:
            _download(folder, cache)
            return _locate(name, None, download=False)
        except (OSError, RuntimeError, ImportError) as error:
            reason = f"the download failed: {' '.join(str(error).split())[:200]}"
    places = " or ".join(str(place / folder / "raw") for place in (*given, cache))
    raise FileNotFoundError(
        f"{name} was not found, and {reason}. Put {', '.join(_FILES)} (gzipped or not) "
        f"in {places}. Or point root= or BAYESFLY_DATA at their data folder, or use sample=True"
    )


def _child(folder: Path, name: str) -> Path:
    """The entry of that name, in whatever case it is spelled."""
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    return next((entry for entry in entries if entry.name.lower() == name.lower()), folder / name)


def _files_in(folder: Path) -> list[Path] | None:
    paths = []
    for file in _FILES:
        spellings = (_child(folder, file + ending) for ending in ("", ".gz"))
        if (path := next((path for path in spellings if path.is_file()), None)) is None:
            return None
        paths.append(path)
    return paths


def _download(folder: str, cache: Path) -> None:
    """Fetch into a scratch folder first, so that an interrupted download leaves nothing behind."""
    import torchvision

    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        getattr(torchvision.datasets, folder)(scratch, download=True)
        shutil.rmtree(cache / folder, ignore_errors=True)
        Path(scratch, folder).rename(cache / folder)


def _read(path: Path, name: str, index: int) -> np.ndarray:
    """torchvision reads only unpacked files, and the folder of a gzipped one may be read-only."""
    from torchvision.datasets import mnist, utils

    read = mnist.read_image_file if "images" in _FILES[index] else mnist.read_label_file
    with contextlib.ExitStack() as stack:
        unpacked = path
        try:
            if path.suffix.lower() == ".gz":
                unpacked = Path(stack.enter_context(tempfile.TemporaryDirectory()), path.stem)
                unpacked.write_bytes(gzip.decompress(path.read_bytes()))
            array = read(str(unpacked)).numpy()
        except (*_BAD_GZIP, *_BAD_IDX) as error:
            raise ValueError(f"{path} is damaged: it is no whole {_FILES[index]}") from error
        digest = utils.calculate_md5(unpacked)
    for other, source in _SOURCES.items():
        if other != name and digest.startswith(source.md5[index]):
            raise ValueError(
                f"{path} belongs to {other}, not to {name}. The two sets share their file names: "
                f"move it to {source.folder}/raw"
            )
    return array
