"""A multilayer perceptron of Gaussian layers."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from torch import nn

from bayesfly.common import checks
from bayesfly.models.chain import Chain
from bayesfly.models.layer import INITS
from bayesfly.models.linear import BayesianLinear


class BayesianMLP(Chain):
    """Gaussian linear layers with ReLU between them: (n, ...) to (n, sizes[-1]).

    Images are flattened. With one hidden layer, the defaults give the MESU paper's network.

    Args:
        sizes: The widths of the input, the hidden layers and the output.
        bias: Whether the layers have biases. Regression needs them.
        init: ``"paper"`` or ``"deep"``, as in `BayesianLinear`. ``"auto"`` takes the first up to
            one hidden layer and the second beyond, where the paper's draws swamp the signal.
        sampling: ``"local"`` or ``"weights"``, as in `BayesianLinear`.
        seed: Fixes the initial means.

    >>> import torch
    >>> BayesianMLP([784, 50, 10])(torch.zeros(3, 1, 28, 28)).shape
    torch.Size([3, 10])
    """

    def __init__(
        self,
        sizes: Sequence[int],
        bias: bool = False,
        init: str = "auto",
        *,
        sampling: str = "local",
        seed: int | None = None,
    ) -> None:
        if np.ndim(sizes) != 1 or len(sizes) < 2:
            raise ValueError(f"sizes must list at least an input and an output width, got {sizes}")
        widths = [checks.count("each of sizes", size) for size in sizes]
        if checks.one_of("init", init, ("auto", *INITS)) == "auto":
            init = "paper" if len(widths) <= 3 else "deep"
        seeds = np.random.default_rng(checks.draw_seed(seed)).integers(2**62, size=len(widths) - 1)
        layers: list[nn.Module] = []
        for (n_in, n_out), own in zip(pairwise(widths), seeds, strict=True):
            layer = BayesianLinear(n_in, n_out, bias, sampling=sampling, init=init, seed=own)
            layers += [layer, nn.ReLU()]
        super().__init__(*layers[:-1])
