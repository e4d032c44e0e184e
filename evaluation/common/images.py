"""Training and test images, from a folder in any of the usual layouts."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import Subset

from bayesfly import data

Images = Any  # has a length, and item i is (PIL image, label)


def splits(folder: Path) -> tuple[Images, Images]:
    """From ``train`` and ``test`` class folders, CUB-200-2011's archive, or CIFAR's batches."""
    if not folder.is_dir():
        raise SystemExit(f"there is no folder {folder}")
    entries = {entry.name.lower(): entry for entry in folder.iterdir()}
    if {"train", "test"} <= entries.keys():
        train = data.ImageFolder(entries["train"])
        return train, data.ImageFolder(entries["test"], classes=train.classes)
    if {"images", "images.txt", "train_test_split.txt"} <= entries.keys():
        return _cub(entries)
    for name, kind in (("cifar-10-batches-py", "CIFAR10"), ("cifar-100-python", "CIFAR100")):
        if name in entries:
            import torchvision

            build = getattr(torchvision.datasets, kind)
            return build(folder, train=True), build(folder, train=False)
    raise SystemExit(
        f"{folder} needs train and test folders, CUB-200-2011's images.txt and "
        "train_test_split.txt beside its images, or one CIFAR set as torchvision unpacks it"
    )


def _cub(entries: dict[str, Path]) -> tuple[Images, Images]:
    files, flags = (
        dict(np.loadtxt(entries[name], str, encoding="utf-8-sig", ndmin=2).tolist())
        for name in ("images.txt", "train_test_split.txt")
    )
    flag_of = {file.lower(): flags.get(number) for number, file in files.items()}
    images: Images = data.ImageFolder(entries["images"])
    rows: dict[str, list[int]] = {"1": [], "0": []}
    for row, path in enumerate(images.paths):
        flag = flag_of.get(path.relative_to(entries["images"]).as_posix().lower())
        if flag not in rows:
            raise SystemExit(f"images.txt and train_test_split.txt put {path} in neither split")
        rows[flag].append(row)
    return Subset(images, rows["1"]), Subset(images, rows["0"])


def paint(folder: Path, classes: list[str], count: int) -> Path:
    """Fill class folders with noisy patches, of one colour a class, for the tiny runs."""
    for name in classes:
        rng = np.random.default_rng(list(name.encode()))
        colour = rng.integers(200, size=3)
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = (colour + rng.integers(56, size=(32, 32, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder
