"""Fine-tune every layer of a pretrained network under the matrix posterior, and watch the memory.

ResNet-18 learns Fashion-MNIST at 64 x 64, and MiniLM ten intents of BANKING77. The run is short:
it shows what they need, and that they learn. Linux only.
"""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import bayesfly
from bayesfly import data, models
from evaluation.common import report, sweep, text
from evaluation.networks import converted
from inference.speed.scaling import forget_peak, peak_megabytes

STEPS, BATCH = 15, 32
Case = tuple[nn.Module, list[tuple[Any, np.ndarray]]]


def resnet(tiny: bool) -> Case:
    network = converted.resnet(not tiny).requires_grad_().train()
    x, y = data.load("fashion-mnist", sample=True).train
    steps, size, side = (1, 4, 32) if tiny else (STEPS, BATCH, 64)
    pixels = nn.functional.interpolate(torch.tensor(x[: steps * size]), side).repeat(1, 3, 1, 1)
    return network, list(zip(pixels.split(size), np.split(y[: steps * size], steps), strict=True))


class Intents(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.encoder, self.out = text.Encoder().requires_grad_(), nn.Linear(384, classes)

    def forward(self, tokens: dict[str, Tensor]) -> Tensor:
        return self.out(384**0.5 * self.encoder(tokens))


def minilm(tiny: bool) -> Case:
    short = [pair for pair in text.messages("banking77")["train"] if len(pair[0]) < 60]
    chosen = sorted({intent for _, intent in short})[:10]
    texts, intents = np.array([pair for pair in short if pair[1] in chosen]).T
    names, y = np.unique(intents, return_inverse=True)
    batches = np.random.default_rng(0).permutation(len(y))[: STEPS * BATCH].reshape(STEPS, BATCH)
    return Intents(len(names)), [(text.tokens(texts[rows].tolist()), y[rows]) for rows in batches]


def main(argv: list[str] | None = None) -> None:
    args, rows = sweep.parser(__doc__).parse_args(argv), []
    logging.getLogger("bayesfly").setLevel(logging.ERROR)
    for name, case in (("ResNet-18", resnet), ("MiniLM", minilm))[: 1 if args.tiny else None]:
        forget_peak()
        torch.manual_seed(0)
        network, batches = case(args.tiny)
        model, cut = models.bayesianize(network), 2 * len(batches) // 3
        learner = bayesfly.Learner(model, "matrix-mesu", seed=0)
        if cut:
            learner.fit(iter(batches[:cut]), progress=False)
        result = learner.fit(iter(batches[cut:]), progress=False)
        weights = sum(tensor.numel() for tensor in network.parameters())
        extra = sum(t.numel() for key, t in model.named_buffers() if "._matrix." in key)
        rows.append(
            [name, f"{weights / 1e6:.1f}", f"{extra / weights:.1f}", f"{peak_megabytes():,.0f}"]
        )
        rows[-1] += [f"{100 * result.accuracy:.1f}"]
    header = ["network", "weights, millions", "covariances, times the weights", "peak memory, MB"]
    table = report.table([*header, "online accuracy, last third, %"], rows)
    note = f"{STEPS} steps at batch {BATCH}; one seed."
    report.finish(args, "fine_tuning", f"{table}\n\n{note}", "inference.robustness.fine_tuning")


if __name__ == "__main__":
    main()
