"""Add a rule in one small class, and run it beside a built-in one."""

from dataclasses import dataclass

import bayesfly
from bayesfly import data, evaluation, models
from bayesfly.inference.rules import Rule, Synapses


@dataclass(frozen=True)
class Momentum(Rule):
    lr: float = 0.0003
    beta: float = 0.9

    slots = ("velocity",)  # state for each weight, which starts at zero
    fusable = True  # the update is plain arithmetic, so it can be compiled

    def update(self, p: Synapses) -> dict[str, object]:
        velocity = self.beta * p.velocity + p.grad
        return {"weight": p.weight - self.lr * velocity, "velocity": velocity}


if __name__ == "__main__":
    scenario = data.permuted(data.load("mnist", sample=True), tasks=3, seed=0)
    rules: list[Rule | str] = [Momentum(), "sgd"]
    for rule in rules:
        result = bayesfly.fit_stream(models.BayesianMLP([784, 50, 10], seed=0), scenario, rule)
        accuracy = evaluation.average_accuracy(result)[-1]
        print(f"{result.learner.rule.name}, {result.engine} engine: accuracy {accuracy:.3f}")
