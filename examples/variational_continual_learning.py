"""Variational continual learning through Pyro, beside MESU, on three permuted tasks.

After each task the posterior becomes the next prior. That needs the task's boundaries and many
passes over its data. MESU needs neither.
"""

import argparse

import pyro
import torch
from pyro.infer import SVI, TraceMeanField_ELBO

import bayesfly
from bayesfly import data, evaluation, inference, models

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10, help="of Pyro's training on each task")
epochs = parser.parse_args().epochs
pyro.set_rng_seed(0)
scenario = data.permuted(data.load("mnist", sample=True), tasks=3, seed=0)

variational = models.BayesianMLP([784, 50, 10], init="deep", seed=0)
for number, task in enumerate(scenario):
    model, guide = inference.to_pyro(variational, prior="posterior" if number else "original")
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.005}), TraceMeanField_ELBO())
    x, y = map(torch.from_numpy, task.train)
    for _ in range(epochs):
        for rows in torch.randperm(len(y)).split(200):
            svi.step(x[rows], y[rows], size=len(y))
    guide.write_to(variational)

online = models.BayesianMLP([784, 50, 10], seed=0)
bayesfly.fit_stream(online, scenario, rule="mesu", N=300000, seed=0)

for name, network in ((f"VCL, {epochs} epochs a task", variational), ("MESU, one pass", online)):
    tests = (task.test for task in scenario)
    scores = [evaluation.accuracy(bayesfly.predict(network, x).probs, y) for x, y in tests]
    print(f"{name}: accuracy {sum(scores) / len(scores):.3f}")
