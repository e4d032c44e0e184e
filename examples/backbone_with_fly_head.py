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
from bayesfly import data


@torch.no_grad()
def learn_and_test(
    train: Path, test: Path, prepare: Callable[..., torch.Tensor], backbone: torch.nn.Module
) -> float:
    seen: Any = data.ImageFolder(train, prepare)
    unseen: Any = data.ImageFolder(test, prepare, classes=seen.classes)
    classifier = bayesfly.FlyClassifier(random_state=0)
    for images, labels in DataLoader(seen, batch_size=32):
        classifier.partial_fit(backbone(images).numpy(), labels.numpy())
    features = torch.cat([backbone(images) for images, _ in DataLoader(unseen, batch_size=32)])
    return classifier.score(features.numpy(), unseen.labels)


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
