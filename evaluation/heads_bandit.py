"""Thompson sampling against greedy and epsilon-greedy choice, on a bandit made from MNIST.

Each digit is an arm, and naming the right one pays 1. Only the chosen arm's reward is seen. Every
arm has a full head that regresses its reward, and all of them learn after each batch of images.
Settings are tuned on other images than those that are reported.
"""

from typing import Any

import numpy as np
import torch

import bayesfly
from bayesfly import data, models
from evaluation import report, sweep

ROUNDS, BATCH, CELLS, ARMS = 3000, 50, 500, 10
# For Thompson sampling, `noise=`, or the factor on each draw's distance from the mean. For the
# others, the share of random choices, or the round after which that share falls as 1 / round.
GRIDS: dict[str, list[float | None]] = {
    "Thompson sampling": [None, 0.1, 0.3],
    "Thompson sampling, narrowed": [0.15, 0.3, 0.5],
    "greedy": [0.0],
    "epsilon-greedy": [0.01, 0.03, 0.1],
    "epsilon-greedy, decaying": [10, 30, 100, 300],
}


def play(policy: str, setting: Any, tuning: bool, seed: int, tiny: bool) -> dict[str, Any]:
    images, labels = data.load("mnist", sample=tiny).train
    rng, plain = np.random.default_rng([seed, tuning]), policy == "Thompson sampling"
    rows = rng.permutation(np.arange(tuning, len(labels), 2))[: 100 if tiny else ROUNDS]
    x, y = torch.as_tensor(images[rows]).flatten(1), labels[rows]
    arms = [
        bayesfly.Learner(
            models.FlyModel(784, 1, head="full", kenyon_cells=60 if tiny else CELLS, seed=seed),
            likelihood="gaussian",
            noise=setting if plain else None,
        )
        for _ in range(ARMS)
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
            ties = 1e-9 * rng.random((len(truth), ARMS))
            rounds = 1 + start + np.arange(len(truth))
            share = setting / rounds if "decaying" in policy else setting
            explores = rng.random(len(truth)) < share
            at_random = rng.integers(ARMS, size=len(truth))
            chosen = np.where(explores, at_random, (means(seen) + ties).argmax(1))
        for number in np.unique(chosen):
            own = chosen == number
            arms[number].fit((seen[own], 1.0 * (truth[own] == number)), progress=False)
        misses.extend(chosen != truth)
    return {"regret": int(np.sum(misses)), "late": float(np.mean(misses[-len(y) // 3 :]))}


def main(argv: list[str] | None = None) -> None:
    args = sweep.sweep_parser(__doc__, seeds=3).parse_args(argv)
    grids = {policy: values[: 1 if args.tiny else None] for policy, values in GRIDS.items()}
    trials = [
        {"policy": policy, "setting": setting, "tuning": True, "seed": seed, "tiny": args.tiny}
        for policy, values in grids.items()
        for setting in values
        for seed in range(2 * (len(values) > 1))
    ]
    tuned, rows = sweep.run(play, trials, "heads_bandit", args), []
    for policy, values in grids.items():
        runs = [sweep.select(tuned, policy=policy, setting=setting) for setting in values]
        best = values[int(np.argmin([sum(run["regret"] for run in own) for own in runs]))]
        common = {"policy": policy, "setting": best, "tuning": False, "tiny": args.tiny}
        found = sweep.run(
            play, [common | {"seed": seed} for seed in range(args.seeds)], "heads_bandit", args
        )
        regret = report.spread((run["regret"] for run in found), 0, 1)
        late = report.spread(run["late"] for run in found)
        rows.append([policy, "default" if best is None else best or "", regret, late])
    header = ["policy", "tuned setting", "wrong choices", "wrong in the last third, %"]
    text = (
        f"{report.table(header, rows)}\n\n{report.seeds(args.seeds)} of {ROUNDS:,} images in "
        f"batches of {BATCH}, with {CELLS} cells an arm. The setting is `noise=`, the factor on "
        "each draw's distance from the mean, the share of random choices, "
        "or the round from which that share falls as one over the round."
    )
    report.finish(args, "heads_bandit", text, "evaluation.heads_bandit")


if __name__ == "__main__":
    main()
