"""One pass under the matrix posterior at default settings, against Adam over several.

Adam runs at batch 32. Its rate is the best after one pass on held-out training rows.
"""

import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

import bayesfly
from bayesfly import data, evaluation, models
from evaluation.common import files, report, sweep
from evaluation.networks import converted
from models.mesu_paper import plain_mlp
from models.small import RowTransformer

SIZES = [784, 256, 256, 10]
# The data, the plain network, and Adam's rates.
CASES: dict[str, tuple[str, Callable[[int], nn.Module], list[float]]] = {
    "784-256-256-10": (
        "mnist",
        lambda seed: nn.Sequential(nn.Flatten(), *plain_mlp(SIZES, seed, bias=True)),
        [3e-4, 1e-3, 3e-3],
    ),
    "small CNN": ("fashion-mnist", lambda seed: converted.small_cnn(), [1e-3, 3e-3, 1e-2]),
    "transformer": ("mnist", lambda seed: RowTransformer(), [1e-3, 3e-3, 1e-2]),
}
ADAM_PASSES, DRAWS = 4, 8


def learn(
    case: str, lr: float | None, seed: int, passes: int, tuning: bool, tiny: bool
) -> dict[str, Any]:
    """CPU seconds, accuracy and ECE after each pass. Without ``lr``, under the matrix posterior."""
    logging.getLogger("bayesfly").setLevel(logging.ERROR)
    dataset = data.load(CASES[case][0], sample=tiny)
    train, test = files.held_out(dataset, 1 / 6) if tuning else dataset
    x, y = (part[: 100 if tiny else None] for part in test)
    torch.manual_seed(seed)
    model, rng = CASES[case][1](seed), np.random.default_rng(seed)
    if lr is not None:
        adam = torch.optim.Adam(model.parameters(), lr, fused=True)
    elif isinstance(model, nn.Sequential) and isinstance(model[0], nn.Flatten):
        model = models.BayesianMLP(SIZES, bias=True, seed=seed)
    else:
        model = models.bayesianize(model)
    curve, seconds = [], 0.0
    for _ in range(passes):
        rows = rng.permutation(len(train[1]))[: 500 if tiny else None]
        shuffled, began = (train[0][rows], train[1][rows]), time.process_time()
        if lr is None:
            bayesfly.fit_stream(model, shuffled, "matrix-mesu", seed=seed, progress=False)
        else:
            converted.one_pass(model.train(), adam, *map(torch.from_numpy, shuffled))
        seconds += time.process_time() - began
        probs = bayesfly.predict(model, x, DRAWS, seed).probs
        error = evaluation.expected_calibration_error(probs, y)
        curve.append([seconds, evaluation.accuracy(probs, y), error])
    return {"curve": curve}


def main(argv: list[str] | None = None) -> None:
    args, rows = sweep.sweep_parser(__doc__).parse_args(argv), []
    plot, axes = report.figure(1, len(CASES), width=3.6)
    for ax, (case, (name, _, rates)) in zip(axes, CASES.items(), strict=True):
        common = {"case": case, "tiny": args.tiny}
        trials = [common | {"lr": lr, "seed": 0, "passes": 1, "tuning": True} for lr in rates]
        tried = sweep.run(learn, trials[: 1 if args.tiny else None], "matrix_one_pass", args)
        best = max(tried, key=lambda run: run["curve"][0][1])["lr"]
        for label, lr, passes in (("matrix-mesu", None, 1), (f"Adam, {best}", best, ADAM_PASSES)):
            own = common | {"lr": lr, "passes": min(passes, 2) if args.tiny else passes}
            settings = [own | {"seed": seed, "tuning": False} for seed in range(args.seeds)]
            curves = np.array(
                [r["curve"] for r in sweep.run(learn, settings, "matrix_one_pass", args)]
            )
            ax.plot(curves[..., 0].mean(0), 100 * curves[..., 1].mean(0), "o-", label=label)
            for done in sorted({1, curves.shape[1]}):
                seconds, accuracy, error = curves[:, done - 1].T
                figures = report.spread(accuracy, 2), report.spread(error, 3, 1)
                rows.append([f"{case}, {name}", label, done, *figures, f"{seconds.mean():.0f}"])
        ax.set(title=f"{case}, {name}", xlabel="CPU seconds", xlim=0)
        ax.legend(loc="lower right")
    axes[0].set_ylabel("test accuracy after each pass, %")
    header = ["network and data", "method", "passes", "accuracy, %", "ECE", "CPU seconds"]
    text = f"{report.table(header, rows)}\n\nOver {report.seeds(args.seeds)}, on one thread."
    report.finish(args, "matrix_one_pass", text, "evaluation.matrix.one_pass", plot)


if __name__ == "__main__":
    main()
