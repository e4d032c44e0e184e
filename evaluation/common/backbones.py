"""Features of images under frozen pretrained networks, cached in chunks so that a run resumes."""

import functools
from collections.abc import Callable
from pathlib import Path

import joblib
import numpy as np
import torch
from PIL import Image

from evaluation.common.images import Images

VIT, RESNET = "google/vit-base-patch16-224-in21k", "timm/resnet18.a1_in1k"
THUMBNAIL = "thumbnail"  # 12 x 12 pixels, which need no download, for the tiny runs
CHUNK = 64
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def features(
    backbone: str, images: Images, cache: Path, bfloat16: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """One row an image, and the labels. A chunk is looked up by its pixels, not by its files."""
    embed = joblib.Memory(cache, verbose=0).cache(_embed)
    rows, labels = [], []
    for start in range(0, len(images), CHUNK):
        chunk = [images[index] for index in range(start, min(start + CHUNK, len(images)))]
        rows.append(embed(backbone, [np.asarray(image) for image, _ in chunk], bfloat16))
        labels += [label for _, label in chunk]
    return np.concatenate(rows), np.array(labels)


def _embed(backbone: str, pixels: list[np.ndarray], bfloat16: bool) -> np.ndarray:
    prepare, network = _load(backbone)
    batch = torch.stack([prepare(Image.fromarray(image)) for image in pixels]).to(_DEVICE)
    with torch.no_grad(), torch.autocast(_DEVICE, torch.bfloat16, enabled=bfloat16):
        return network(batch).float().numpy(force=True)


@functools.cache
def _load(backbone: str) -> tuple[Callable[..., torch.Tensor], Callable[..., torch.Tensor]]:
    """How an image becomes an input, and how a batch of inputs becomes features."""
    if backbone == THUMBNAIL:
        return functools.partial(_scaled, side=12), torch.nn.Flatten()
    if backbone == VIT:
        from transformers import AutoModel

        vit = AutoModel.from_pretrained(VIT).eval().to(_DEVICE)
        return functools.partial(_scaled, side=224), lambda x: vit(x).last_hidden_state[:, 0]
    import timm

    network = timm.create_model(f"hf_hub:{backbone}", pretrained=True, num_classes=0).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    return prepare, network.to(_DEVICE).to(memory_format=torch.channels_last)


def _scaled(image: Image.Image, side: int) -> torch.Tensor:
    """Resized bilinearly, in [-1, 1]."""
    pixels = np.array(image.resize((side, side), Image.Resampling.BILINEAR))
    return torch.from_numpy(pixels).permute(2, 0, 1) / 127.5 - 1
