"""Learn an image folder one class at a time, with a frozen pretrained backbone and a fly head.

    python examples/backbone_with_fly_head.py photos/train photos/test

Each of the two folders holds one folder a class. Classes are matched by name, so the test folder
may lack some. The backbone comes from timm.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

import bayesfly

Embed = Callable[[list[Image.Image]], np.ndarray]


def backbone(name: str) -> Embed:
    import timm

    network = timm.create_model(name, pretrained=True, num_classes=0).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_data_config(model=network))

    @torch.no_grad()
    def embed(images: list[Image.Image]) -> np.ndarray:
        return network(torch.stack([prepare(image) for image in images])).numpy()

    return embed


def image_files(folder: Path) -> list[Path]:
    """Images in the class folders at any depth, without hidden files and folders."""
    files = [
        path
        for path in sorted(folder.glob("*/**/*"))
        if path.suffix.lower() in Image.registered_extensions()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not files:
        raise SystemExit(f"{folder} holds no images: it needs one folder of them for each class")
    return files


def read(path: Path) -> Image.Image:
    """Upright and in RGB, with white behind whatever is transparent."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored).convert("RGBA")
    except OSError as error:
        raise SystemExit(f"{path} cannot be read: {error}") from None
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def batches(folder: Path, embed: Embed) -> Iterator[tuple[np.ndarray, list[str]]]:
    files = image_files(folder)
    for start in range(0, len(files), 32):
        paths = files[start : start + 32]
        yield embed(list(map(read, paths))), [path.relative_to(folder).parts[0] for path in paths]


def learn_and_test(train: Path, test: Path, embed: Embed) -> float:
    classifier = bayesfly.FlyClassifier(random_state=0)
    for features, names in batches(train, embed):
        classifier.partial_fit(features, names)
    hits: list[bool] = []
    for features, names in batches(test, embed):
        if unknown := sorted(set(names) - set(classifier.classes_)):
            raise SystemExit(f"{test} has the classes {unknown}, which {train} lacks")
        hits += list(classifier.predict(features) == names)
    return float(np.mean(hits))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--backbone", default="resnet18.a1_in1k", help="a timm model")
    args = parser.parse_args()
    print(f"accuracy {learn_and_test(args.train, args.test, backbone(args.backbone)):.3f}")
