"""Add a likelihood in one small class: counts, whose logarithmic rate is the model's output."""

import tempfile

import numpy as np
import torch

import bayesfly
from bayesfly import inference, models


class Poisson(inference.Likelihood):
    def distribution(self, outputs: torch.Tensor) -> torch.distributions.Distribution:
        return torch.distributions.Poisson(outputs.exp())


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4500, 3))
    rate = np.exp(1 + x @ [0.5, -0.4, 0.0])
    counts = rng.poisson(rate)

    model = models.BayesianMLP([3, 16, 1], bias=True, init="deep", seed=0)
    first = bayesfly.fit_stream(
        model, (x[:2000], counts[:2000]), likelihood=Poisson, batch_size=8, seed=0
    ).learner
    with tempfile.TemporaryDirectory() as folder:
        first.save(f"{folder}/run.safetensors")
        learner = bayesfly.load(f"{folder}/run.safetensors", likelihood=Poisson)
    learner.fit((x[:4000], counts[:4000]), start=learner.position)

    found = learner.predict(x[4000:])
    print(f"correlation with the true rate {np.corrcoef(found.mean, rate[4000:])[0, 1]:.3f}")
    aleatoric, epistemic = np.median([found.aleatoric, found.epistemic], axis=1)
    print(f"median variance: aleatoric {aleatoric:.2f}, epistemic {epistemic:.2f}")
