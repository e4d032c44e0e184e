"""Learn an image folder one class at a time, with a frozen pretrained backbone and a fly head.

    python examples/backbone_with_fly_head.py photos/train photos/test

Each of the two folders holds one folder a class. Classes are matched by name, so the test folder
may lack some. The backbone comes from timm.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import bayesfly
from bayesfly import data, models


def learn_and_test(
    train: Path, test: Path, prepare: Callable[..., torch.Tensor], backbone: torch.nn.Module
) -> float:
    seen: Any = data.ImageFolder(train, prepare)
    unseen: Any = data.ImageFolder(test, prepare, classes=seen.classes)
    features = backbone.requires_grad_(False)(seen[0][0][None]).numel()
    fly = models.FlyModel(features, len(seen.classes), head="full", seed=0)
    model = torch.nn.Sequential(backbone, fly)
    bayesfly.fit_stream(model, DataLoader(seen, batch_size=32))
    labels = bayesfly.predict(model, DataLoader(unseen, batch_size=32)).labels
    return float((labels == unseen.labels).mean())


if __name__ == "__main__":
    import timm

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--backbone", default="resnet18.a1_in1k", help="a timm model")
    args = parser.parse_args()
    network = timm.create_model(args.backbone, pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    print(f"accuracy {learn_and_test(args.train, args.test, transform, network):.3f}")
