"""MESU, FOO-VB and Pyro's SVI beside Pyro's NUTS, on small logistic and linear regressions."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from scipy import special, stats

import bayesfly
from bayesfly import models
from evaluation.common import report, sweep

FEATURES, TRAIN, TEST, NOISE, DRAWS = 5, 500, 5000, 0.5, 1000


def make_data(linear: bool) -> tuple[np.ndarray, np.ndarray]:
    """Features with a correlation of 0.3, which no mean-field posterior can express."""
    rng = np.random.default_rng(0)
    covariance = 0.3 + 0.7 * np.eye(FEATURES)
    x = rng.multivariate_normal(np.zeros(FEATURES), covariance, TRAIN + TEST).astype(np.float32)
    signal = x @ rng.standard_normal(FEATURES)
    if linear:
        return x, rng.normal(signal, NOISE).astype(np.float32)
    return x, (rng.random(len(x)) < special.expit(signal)).astype(np.int64)


def at_prior(linear: bool) -> models.BayesianLinear:
    layer = models.BayesianLinear(FEATURES, 1 if linear else 2, bias=False, sigma=1.0)
    layer.weight.data.zero_()
    if linear:
        bayesfly.Learner(layer, likelihood="gaussian", noise=NOISE)
    return layer


def draws_of(layer: models.BayesianLinear) -> torch.Tensor:
    return torch.stack([models.gaussians(layer)["weight"].sample().detach() for _ in range(DRAWS)])


def online(rule: str, **options: Any) -> Callable[..., torch.Tensor]:
    def infer(
        layer: models.BayesianLinear, x: torch.Tensor, y: torch.Tensor, effort: int
    ) -> torch.Tensor:
        bayesfly.fit_stream(layer, (x, y), rule, seed=0, **options)
        return draws_of(layer)

    return infer


def svi(
    layer: models.BayesianLinear, x: torch.Tensor, y: torch.Tensor, effort: int
) -> torch.Tensor:
    model, guide = bayesfly.inference.to_pyro(layer)
    steps = 4 * effort
    trainer = SVI(
        model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.01 ** (1 / steps)}), Trace_ELBO()
    )
    for _ in range(steps):
        trainer.step(x, y)
    guide.write_to(layer)
    return draws_of(layer)


def nuts(
    layer: models.BayesianLinear, x: torch.Tensor, y: torch.Tensor, effort: int
) -> torch.Tensor:
    kernel = NUTS(bayesfly.inference.to_pyro(layer).model, full_mass=True, max_tree_depth=6)
    chain = MCMC(kernel, effort, effort // 2, disable_progbar=True)
    chain.run(x, y)
    return chain.get_samples()["weight"]


METHODS = {"NUTS": nuts, "SVI": svi, "MESU": online("mesu", N=math.inf), "FOO-VB": online("foo-vb")}


def compare(linear: bool, effort: int) -> list[list[str]]:
    x, y = make_data(linear)
    train, rows = (torch.tensor(x[:TRAIN]), torch.tensor(y[:TRAIN])), []
    for name, infer in METHODS.items():
        pyro.set_rng_seed(0)
        if name in ("MESU", "FOO-VB"):
            infer(at_prior(linear), *train, effort)  # loads the kernels
        layer, began = at_prior(linear), time.process_time()
        weights = infer(layer, *train, effort).numpy()
        seconds = time.process_time() - began
        # Only the difference between a softmax's two rows is determined by the data.
        draws = weights[:, 0] if linear else weights[:, 1] - weights[:, 0]
        if name == "NUTS":
            mean, deviation = draws.mean(0), draws.std(0)
        outputs, targets, coverage = x[TRAIN:] @ draws.T, y[TRAIN:, None], ""
        if linear:
            density = stats.norm.pdf(targets, outputs, NOISE)
            level = stats.norm.cdf(targets, outputs, NOISE).mean(1)
            coverage = f"{100 * np.mean(abs(level - 0.5) < 0.45):.1f}"
        else:
            density = special.expit(outputs * (2 * targets - 1))
        error = np.sqrt(np.mean(((draws.mean(0) - mean) / deviation) ** 2))
        figures = (
            f"{error:.2f}",
            f"{np.mean(draws.std(0) / deviation):.2f}",
            f"{-np.log(density.mean(1)).mean():.3f}",
        )
        rows.append(
            ["linear" if linear else "logistic", name, *figures, coverage, f"{seconds:.2f}"]
        )
    return rows


def main(argv: list[str] | None = None) -> None:
    args = sweep.parser(__doc__).parse_args(argv)
    torch.set_num_threads(1)
    effort = 20 if args.tiny else 400
    header = ["problem", "method", "error of the mean", "ratio of deviations", "test NLL"]
    header += ["90% interval covers, %", "CPU seconds"]
    text = report.table(header, compare(False, effort) + compare(True, effort))
    text += (
        f"\n\n{FEATURES} correlated features, {TRAIN} training rows, {effort} NUTS draws. "
        "Errors and ratios are in units of NUTS's deviations. The online rules take one pass."
    )
    report.finish(args, "posterior_quality", text, "inference.quality.posterior")


if __name__ == "__main__":
    main()
