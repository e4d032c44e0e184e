"""Images that are kept in one folder a class."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np


class ImageFolder:
    """The images under ``root/<class>/``, at any depth, as a data set for a ``DataLoader``.

    Item i is ``(image, label)``. The image is a PIL image in RGB, upright, with white behind what
    is transparent. Hidden files and folders, and files that are no images, are passed over.

    Args:
        root: A folder of class folders.
        transform: Applied to each image as it is read.
        classes: The class names, whose positions are the labels. By default the folders' names,
            sorted. Give a test folder the training folder's, so that labels match by name.

    Attributes:
        paths: Each image's file.
        labels: Each image's label.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        *,
        classes: Sequence[str] | None = None,
    ) -> None:
        root = Path(root).expanduser()
        if not root.is_dir():
            raise FileNotFoundError(f"there is no folder {root}")
        suffixes = _image_suffixes()
        found = sorted(
            path.relative_to(root).parts
            for path in _files_below(root)
            if path.suffix.lower() in suffixes and path.parent != root
        )
        found = [parts for parts in found if not any(part.startswith(".") for part in parts)]
        if not found:
            raise ValueError(f"{root} holds no images: it needs one folder of them for each class")
        names = {parts[0] for parts in found}
        self.classes = sorted(names) if classes is None else list(classes)
        if unknown := sorted(names - set(self.classes)):
            raise ValueError(f"{root} has the classes {unknown}, which are not among those given")
        label = {name: index for index, name in enumerate(self.classes)}
        self.paths = [root.joinpath(*parts) for parts in found]
        self.labels = np.array([label[parts[0]] for parts in found], np.int64)
        self.transform = transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        from PIL import Image, ImageOps

        try:
            with Image.open(self.paths[index]) as stored:
                image = _in_8_bits(ImageOps.exif_transpose(stored), stored.format).convert("RGBA")
        except (OSError, Image.DecompressionBombError) as error:
            raise ValueError(f"{self.paths[index]} cannot be read: {error}") from error
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        return self.transform(image) if self.transform else image, int(self.labels[index])

    def __repr__(self) -> str:
        return f"ImageFolder({len(self)} images, {len(self.classes)} classes)"


def _files_below(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Symbolic links are followed, unless they lead back to a folder on the way here."""
    if (real := folder.resolve()) not in above:
        for path in folder.iterdir():
            yield from _files_below(path, above | {real}) if path.is_dir() else [path]


def _image_suffixes() -> set[str]:
    """Those that Pillow can decode. It merely recognises some more, such as HDF5 and MPEG."""
    from PIL import Image, ImageFile

    suffixes = Image.registered_extensions()
    stubs = {kind.format for kind in ImageFile.StubImageFile.__subclasses__()} | {"MPEG"}
    return {suffix for suffix, kind in suffixes.items() if kind in Image.OPEN.keys() - stubs}


def _in_8_bits(image: Any, file_format: str | None) -> Any:
    """Scale deeper grey images down, which ``convert`` would clip at 255 instead."""
    from PIL import Image

    if image.mode[0] not in "IF":
        return image
    pixels = np.asarray(image)
    if image.mode.startswith("I;16") or (image.mode == "I" and file_format in ("PPM", "PNG")):
        return Image.fromarray((pixels >> 8).astype(np.uint8))
    if image.mode == "F" and 0 <= pixels.min() <= pixels.max() <= 1:
        return Image.fromarray(np.rint(255 * pixels).astype(np.uint8))
    raise OSError(
        f"its 32-bit pixels, from {pixels.min():g} to {pixels.max():g}, do not say which value is "
        "white. Store it in 8 or 16 bits, or as floats from 0 to 1"
    )
