"""Thompson sampling against greedy and epsilon-greedy choice, on bandits made from classes.

Each class is an arm, and naming the right one pays 1. Only the chosen arm's reward is seen. Every
arm has a full head that regresses its reward, and all of them learn after each batch of rows.
Settings are tuned on a random half of the rows, and reported on the other.
"""

import argparse
from typing import Any

import numpy as np
import torch

import bayesfly
from bayesfly import data, models
from evaluation.common import files, report, sweep

ROUNDS, BATCH = 3000, 50
CELLS = {"MNIST": 500, "outdoor": 200}  # for each arm
# For Thompson sampling, `noise=`, or the factor on each draw's distance from the mean. For the
# others, the share of random choices, or the round after which that share falls as 1 / round.
GRIDS: dict[str, list[float | None]] = {
    "Thompson sampling": [None, 0.1, 0.3],
    "Thompson sampling, narrowed": [0.15, 0.3, 0.5],
    "greedy": [0.0],
    "epsilon-greedy": [0.01, 0.03, 0.1],
    "epsilon-greedy, decaying": [10, 30, 100, 300],
}


def _half(bandit: str, tuning: bool, tiny: bool) -> tuple[np.ndarray, np.ndarray]:
    if bandit == "MNIST":
        x, y = data.load("mnist", sample=tiny).train
    else:
        x, y = files.drifting_stream(bandit, tiny)
        x, y = (x - x.mean(0)) / x.std(0), np.unique(y, return_inverse=True)[1]
    rows = np.random.default_rng(0).permutation(len(y))[int(tuning) :: 2]
    return x[rows].reshape(len(rows), -1).astype(np.float32), y[rows]


def play(
    bandit: str, policy: str, setting: Any, tuning: bool, seed: int, tiny: bool
) -> dict[str, Any]:
    inputs, labels = _half(bandit, tuning, tiny)
    rng, plain = np.random.default_rng([seed, tuning]), policy == "Thompson sampling"
    rows = rng.permutation(len(labels))[: 100 if tiny else ROUNDS]
    x, y = torch.as_tensor(inputs[rows]), labels[rows]
    cells = 60 if tiny else CELLS[bandit]
    arms = [
        bayesfly.Learner(
            models.FlyModel(x.shape[1], 1, head="full", kenyon_cells=cells, seed=seed),
            likelihood="gaussian",
            noise=setting if plain else None,
        )
        for _ in range(labels.max() + 1)
    ]

    def means(seen: torch.Tensor) -> np.ndarray:
        return np.column_stack([arm.predict(seen).mean for arm in arms])

    def drawn(seen: torch.Tensor) -> np.ndarray:
        functions = [models.draw(arm.model, int(rng.integers(2**31))) for arm in arms]
        return torch.cat([function(seen) for function in functions], 1).numpy()

    misses: list[bool] = []
    for start in range(0, len(y), BATCH):
        seen, truth = x[start : start + BATCH], y[start : start + BATCH]
        if plain:
            chosen = drawn(seen).argmax(1)
        elif "narrowed" in policy:
            chosen = ((1 - setting) * means(seen) + setting * drawn(seen)).argmax(1)
        else:
            ties = 1e-9 * rng.random((len(truth), len(arms)))
            rounds = 1 + start + np.arange(len(truth))
            share = setting / rounds if "decaying" in policy else setting
            explores = rng.random(len(truth)) < share
            at_random = rng.integers(len(arms), size=len(truth))
            chosen = np.where(explores, at_random, (means(seen) + ties).argmax(1))
        for number in np.unique(chosen):
            own = chosen == number
            arms[number].fit((seen[own], 1.0 * (truth[own] == number)), progress=False)
        misses.extend(chosen != truth)
    return {"regret": int(np.sum(misses)), "late": float(np.mean(misses[-len(y) // 3 :]))}


def tuned_figures(bandit: str, policy: str, args: argparse.Namespace) -> list[Any]:
    """The policy's best setting on the tuning half, and what it scores on the other."""
    common = {"bandit": bandit, "policy": policy, "tiny": args.tiny}

    def runs(setting: Any, tuning: bool, seeds: int) -> list[dict[str, Any]]:
        trial = common | {"setting": setting, "tuning": tuning}
        return sweep.run(play, [trial | {"seed": n} for n in range(seeds)], "heads_bandit", args)

    values = GRIDS[policy][: 1 if args.tiny else None]
    best = values[0]
    if len(values) > 1:
        best = min(values, key=lambda value: sum(run["regret"] for run in runs(value, True, 2)))
    found = runs(best, False, args.seeds)
    return [
        "default" if best is None else best or "",
        report.spread((run["regret"] for run in found), 0, 1),
        report.spread(run["late"] for run in found),
    ]


def main(argv: list[str] | None = None) -> None:
    args = sweep.sweep_parser(__doc__, seeds=3).parse_args(argv)
    rows = [[b, policy, *tuned_figures(b, policy, args)] for b in CELLS for policy in GRIDS]
    header = ["bandit", "policy", "tuned setting", "wrong choices", "wrong in the last third, %"]
    sizes = " and ".join(f"{cells} on {bandit}" for bandit, cells in CELLS.items())
    text = (
        f"{report.table(header, rows)}\n\n{report.seeds(args.seeds)} of up to {ROUNDS:,} rows in "
        f"batches of {BATCH}. An arm's cells are {sizes}. The setting is `noise=`, the factor on "
        "each draw's distance from the mean, the share of random choices, "
        "or the round from which that share falls as one over the round."
    )
    report.finish(args, "heads_bandit", text, "evaluation.heads.bandit")


if __name__ == "__main__":
    main()
