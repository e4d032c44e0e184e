"""A contextual bandit: each arm has a model of its reward, and a drawn function picks the arm.

Where an arm's reward is still uncertain, its draw is often high, so the arm gets tried there.
"""

import numpy as np
import torch

import bayesfly
from bayesfly import models

ARMS, ROUNDS, BATCH = 3, 60, 10
rng = np.random.default_rng(0)


def expected_rewards(x: np.ndarray) -> np.ndarray:
    """Hidden from the learners: (rows, arms)."""
    return np.column_stack([np.sin(2 * x[:, 0]), np.cos(x[:, 1]) - 0.5, 0.5 * x[:, 0] * x[:, 1]])


learners = [
    bayesfly.Learner(
        models.FlyModel(2, 1, head="full", kenyon_cells=300, seed=0), likelihood="gaussian"
    )
    for _ in range(ARMS)
]
regrets = []
for turn in range(ROUNDS):
    x = rng.standard_normal((BATCH, 2)).astype(np.float32)
    functions = [models.draw(one.model, seed=turn * ARMS + n) for n, one in enumerate(learners)]
    chosen = torch.cat([function(torch.from_numpy(x)) for function in functions], 1).argmax(1)
    truth = expected_rewards(x)
    for arm, learner in enumerate(learners):
        if (rows := (chosen == arm).numpy()).any():  # only the chosen arm's reward is seen
            learner.fit((x[rows], truth[rows, arm] + rng.normal(0, 0.2, rows.sum())))
    regrets.append(np.mean(truth.max(1) - truth[np.arange(BATCH), chosen]))

first, last = np.mean(regrets[:10]), np.mean(regrets[-10:])
print(f"regret a decision: {first:.2f} in the first 100, {last:.2f} in the last 100")
assert last < first / 3
