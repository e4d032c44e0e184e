"""Regression bands where there is no data: sin(2x) from +-[1, 2], with noise of deviation 0.1."""

from typing import Any

import numpy as np

import bayesfly
from bayesfly import models
from evaluation.common import report, sweep

NOISE, EPOCHS = 0.1, 50
GRID = np.linspace(-3, 3, 301)
CASES = [
    ("full head", 200),
    ("full head", 2000),
    ("MLP, one pass", 200),
    (f"MLP, {EPOCHS} epochs", 200),
]


def learn(method: str, points: int, seed: int, tiny: bool) -> dict[str, Any]:
    rng = np.random.default_rng(seed)

    def sample(count: int, gap: bool = False) -> tuple[np.ndarray, np.ndarray]:
        x = rng.uniform(0 if gap else 1, 1 if gap else 2, count) * rng.choice([-1, 1], count)
        return x[:, None], np.sin(2 * x) + rng.normal(0, NOISE, count)

    options: dict[str, Any] = {"epochs": 2 if tiny else EPOCHS} if "epochs" in method else {}
    model = (
        models.FlyModel(1, 1, head="full", kenyon_cells=300 if tiny else None, seed=seed)
        if method == "full head"
        else models.BayesianMLP([1, 50, 1], bias=True, seed=seed)
    )
    stream = sample(points)
    bayesfly.fit_stream(model, stream, likelihood="gaussian", seed=seed, progress=False, **options)
    found: dict[str, Any] = {}
    for place, (x, y) in (("data", sample(500)), ("gap", sample(500, gap=True))):
        prediction = bayesfly.predict(model, x, seed=seed)
        low, high = prediction.interval(0.9)
        found[f"deviation, {place}"] = float(np.sqrt(prediction.epistemic).mean())
        found[f"covered, {place}"] = float(np.mean((low <= y) & (y <= high)))
    band = bayesfly.predict(model, GRID[:, None], seed=seed).interval(0.9)
    return found | {"band": np.array(band).tolist()}


def main(argv: list[str] | None = None) -> None:
    args = sweep.sweep_parser(__doc__, seeds=5).parse_args(argv)
    cases = [{"method": method, "points": points} for method, points in CASES]
    settings = [case | {"seed": s, "tiny": args.tiny} for case in cases for s in range(args.seeds)]
    results, rows = sweep.run(learn, settings, "heads_gap", args), []
    for case in cases:
        runs = sweep.select(results, **case)
        ratio = report.spread((r["deviation, gap"] / r["deviation, data"] for r in runs), 1, 1)
        covered = (report.spread((r[f"covered, {p}"] for r in runs), 0) for p in ("gap", "data"))
        rows.append([case["method"], f"{case['points']:,}", ratio, *covered])

    figure, axes = report.figure(1, 3, height=2.8, width=3.6)
    for ax, case in zip(axes, (cases[0], *cases[-2:]), strict=True):
        ax.fill_between(GRID, *sweep.select(results, **case)[0]["band"], alpha=0.35, linewidth=0)
        ax.plot(GRID, np.sin(2 * GRID), color="black", linewidth=1)
        for side in (-1, 1):
            ax.axvspan(side, 2 * side, color="grey", alpha=0.15, linewidth=0)
        ax.set(title=case["method"], xlabel="x (the data lie in the grey bands)", ylim=(-6, 6))
    axes[0].set_ylabel("sin(2x), and the 90% band")
    header = ["model", "points", "epistemic deviation, gap over data"]
    header += ["90% band covers, in the gap, %", "on the data, %"]
    text = f"{report.table(header, rows)}\n\n{report.seeds(args.seeds)}. The plot shows the first."
    report.finish(args, "heads_gap", text, "evaluation.heads.gap", figure)


if __name__ == "__main__":
    main()
