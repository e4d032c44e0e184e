"""Converted networks at default options against Adam, in one pass at batch 32.

A small CNN learns Fashion-MNIST. A pretrained ResNet-18, frozen up to its last stage, learns 5,000
CIFAR-10 images. MNIST is the unfamiliar input of both.
"""

import argparse
import copy
import logging
import time
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
import torchvision
from torch import Tensor, nn

import bayesfly
from bayesfly import data, evaluation, models
from evaluation.common import backbones, files, images, report, sweep, unfamiliar

BATCH, DRAWS, SIDE = 32, 8, 64
RATES = {"cnn": [1e-3, 3e-3, 1e-2], "resnet": [3e-3, 1e-2, 3e-2]}
CIFAR_ROWS = 5000, 2000
UNFAMILIAR_ROWS = 500
_IMAGENET = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)[..., None, None]


def small_cnn() -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, filters in ((1, 16), (16, 32)):
        layers += [nn.Conv2d(inputs, filters, 3), nn.MaxPool2d(2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(800, 64), nn.ReLU(), nn.Linear(64, 10))


def resnet(pretrained: bool) -> nn.Sequential:
    """The frozen encoder, then the last stage with a new output layer."""
    network = torchvision.models.resnet18(num_classes=10)
    if pretrained:
        import timm

        network = timm.create_model(f"hf_hub:{backbones.RESNET}", pretrained=True, num_classes=10)
    *layers, stage, pool, out = network.children()
    frozen = nn.Sequential(*layers).requires_grad_(False).eval()
    return nn.Sequential(frozen, nn.Sequential(stage, pool, nn.Flatten(), out))


def _for_resnet(pixels: Tensor, tiny: bool) -> np.ndarray:
    """From (n, 1 or 3, h, w) in [0, 1]."""
    resized = nn.functional.interpolate(pixels, 16 if tiny else SIDE, mode="bilinear")
    return (resized.numpy() - _IMAGENET[0]) / _IMAGENET[1]


def _cifar(folder: str, tiny: bool) -> data.Dataset:
    splits = []
    for part, count in zip(images.splits(Path(folder)), CIFAR_ROWS, strict=True):
        rows = np.random.default_rng(0).permutation(len(part))[:count]
        pictures, labels = zip(*(part[row] for row in rows), strict=True)
        pixels = torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2).contiguous() / 255
        splits.append((_for_resnet(pixels, tiny), np.array(labels)))
    return data.Dataset(*splits)


def _activations(x: np.ndarray, pretrained: bool) -> np.ndarray:
    torch.manual_seed(0)
    encoder = resnet(pretrained)[0]
    return torch.cat([encoder(rows) for rows in torch.tensor(x).split(100)]).contiguous().numpy()


def _case(
    network: str, seed: int, whole: bool, tiny: bool, folder: str, cache: str
) -> tuple[nn.Module, data.Dataset, np.ndarray]:
    """The plain network, its data, and unfamiliar rows: as activations, unless ``whole``."""
    digits = data.load("mnist", sample=tiny).test[0][: 16 if tiny else UNFAMILIAR_ROWS]
    torch.manual_seed(seed)
    if network == "cnn":
        (x, y), test = data.load("fashion-mnist", sample=tiny)
        rows = np.random.default_rng(seed).permutation(len(y))[: 1000 if tiny else None]
        test = (test[0][:100], test[1][:100]) if tiny else test
        return small_cnn(), data.Dataset((x[rows], y[rows]), test), digits
    model, dataset = resnet(not tiny), _cifar(folder, tiny)
    others = _for_resnet(torch.tensor(digits - digits.min()) / float(np.ptp(digits)), tiny)
    if whole:
        return model, dataset, others
    through = joblib.Memory(cache, verbose=0).cache(_activations)
    dataset = data.Dataset(*((through(x, not tiny), y) for x, y in dataset))
    return model[1], dataset, through(others, not tiny)


def one_pass(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor) -> None:
    for rows, labels in zip(x.split(BATCH), y.split(BATCH), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(rows), labels).backward()
        optimizer.step()


def learn(lr: float | None, seed: int, tuning: bool = False, **case: Any) -> dict[str, Any]:
    """Under Adam at ``lr``, or without one converted and with no option set."""
    logging.getLogger("bayesfly").setLevel(logging.ERROR)
    model, dataset, others = _case(seed=seed, whole=lr is None, **case)
    train, (x, y) = files.held_out(dataset) if tuning else dataset
    if lr is None:
        model = models.bayesianize(model)
        bayesfly.fit_stream(model, train, batch_size=BATCH, seed=seed, progress=False)
    else:
        adam = torch.optim.Adam(model.parameters(), lr, fused=True)
        one_pass(model, adam, *map(torch.tensor, train))
    known, unknown = (bayesfly.predict(model, rows, DRAWS, seed) for rows in (x, others))
    found = {
        "accuracy": evaluation.accuracy(known.probs, y),
        "ece": evaluation.expected_calibration_error(known.probs, y),
        "entropy": evaluation.ood_auroc(known.total, unknown.total),
    }
    return found | (unfamiliar.figures(known, unknown) if lr is None else {})


def compare(args: argparse.Namespace) -> None:
    rows = []
    for network in RATES if args.cifar10 else ["cnn"]:
        folder, cache = str(args.cifar10 or ""), str(args.out / "cache")
        case = {"network": network, "tiny": args.tiny, "folder": folder, "cache": cache}
        grid = [case | {"lr": lr, "seed": 0, "tuning": True} for lr in RATES[network]]
        trials = sweep.run(learn, grid[: 1 if args.tiny else None], "converted", args)
        best = max(trials, key=lambda trial: trial["accuracy"])["lr"]
        seeds = range(args.seeds if network == "cnn" else 1)
        methods = {"converted, no option set": None, "Adam, 0.001": 1e-3}
        for method, lr in (methods | {f"Adam, tuned: {best:g}": best}).items():
            settings = [case | {"lr": lr, "seed": seed} for seed in seeds]
            runs = sweep.run(learn, settings, "converted", args)
            scores = [report.spread((r[name] for r in runs), 3, 1) for name in ("ece", "entropy")]
            scores += unfamiliar.cells(runs)
            accuracy = report.spread(run["accuracy"] for run in runs)
            rows.append([network, method, len(runs), accuracy, *scores])
    header = ["network", "method", "seeds", "test accuracy, %", "ECE"]
    text = report.table([*header, "AUROC of the entropy", *unfamiliar.HEADER], rows)
    report.finish(
        args, "converted", text, f"evaluation.networks.converted CIFAR10 --seeds {args.seeds}"
    )


def step_times(plain: nn.Module, x: Tensor, repeats: int) -> list[float]:
    """Milliseconds a step: converted, under the rule "adam", and under torch's Adam in a loop."""
    y = torch.arange(len(x)) % 10
    learners = (
        bayesfly.Learner(models.bayesianize(plain), batch_size=BATCH),
        bayesfly.Learner(copy.deepcopy(plain), "adam", batch_size=BATCH),
    )
    optimizer = torch.optim.Adam(plain.parameters())

    def milliseconds(learner: bayesfly.Learner | None) -> float:
        began = time.process_time()
        if learner is None:
            one_pass(plain, optimizer, x, y)
        else:
            learner.fit((x, y), progress=False)
        return 1e3 * (time.process_time() - began) * BATCH / len(x)

    times = [[milliseconds(learner) for learner in (*learners, None)] for _ in range(1 + repeats)]
    return list(np.median(times[1:], axis=0))  # the first turn warms up


def cost(args: argparse.Namespace) -> None:
    logging.getLogger("bayesfly").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    cases = {"cnn": (small_cnn(), torch.randn(BATCH * (1 if args.tiny else 60), 1, 28, 28))}
    if not args.tiny:
        cases["resnet"] = resnet(pretrained=False), torch.randn(BATCH * 3, 3, SIDE, SIDE)
    rows = []
    for name, (plain, x) in cases.items():
        times = step_times(plain, x, 1 if args.tiny else 5)
        rows.append([name, *(f"{ms:.1f}" for ms in times), f"{times[0] / min(times[1:]):.2f}"])
    header = ["network", "converted, ms", '`rule="adam"`, ms', "`torch.optim.Adam`, ms"]
    text = report.table([*header, "ratio to the faster Adam"], rows)
    text += f"\n\nOne step at batch {BATCH}, on one thread."
    report.finish(args, "converted_cost", text, "evaluation.networks.converted --cost")


def main(argv: list[str] | None = None) -> None:
    parser = sweep.sweep_parser(__doc__)
    add = parser.add_argument
    add("cifar10", nargs="?", type=Path, help="CIFAR-10's folder. Without it, only the CNN runs")
    add("--cost", action="store_true", help="time a step instead. This needs no data")
    args = parser.parse_args(argv)
    if args.tiny:
        args.cifar10 = args.out / "painted_converted"
        for part in ("train", "test"):
            images.paint(args.cifar10 / part, list("abcd"), 4)
    (cost if args.cost else compare)(args)


if __name__ == "__main__":
    main()
