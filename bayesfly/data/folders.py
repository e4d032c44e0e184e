"""Images that are kept in one folder a class."""

import os
from collections.abc import Callable, Sequence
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
        from PIL import Image

        root = Path(root).expanduser()
        if not root.is_dir():
            raise FileNotFoundError(f"there is no folder {root}")
        suffixes = {s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN}
        found = sorted(
            path.relative_to(root).parts
            for folder in root.iterdir()
            for path in folder.rglob("*")
            if path.suffix.lower() in suffixes and not path.is_dir()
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
                image = ImageOps.exif_transpose(stored)
                if image.mode.startswith("I;16"):  # which convert would clip at 255
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                image = image.convert("RGBA")
        except (OSError, Image.DecompressionBombError) as error:
            raise ValueError(f"{self.paths[index]} cannot be read: {error}") from error
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        return self.transform(image) if self.transform else image, int(self.labels[index])

    def __repr__(self) -> str:
        return f"ImageFolder({len(self)} images, {len(self.classes)} classes)"
