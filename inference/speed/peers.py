"""Each call as a researcher would write it in plain PyTorch. The networks are 784-50-10.

These loops share no code with the package. They are what its speed is measured against.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Step = Callable[[Tensor, Tensor], None]
SHAPES = ((50, 784), (10, 50))


def mesu(local: bool, samples: int = 10, window: float = 300_000) -> Step:
    """MESU with weight sampling or with local reparameterisation, all samples in one pass."""
    mus = [((torch.rand(s) * 2 - 1) * 4 / s[1] ** 0.5).requires_grad_() for s in SHAPES]
    sigmas = [torch.full(s, 2 / s[1] ** 0.5, requires_grad=True) for s in SHAPES]

    def layer(x: Tensor, mu: Tensor, sigma: Tensor) -> Tensor:
        if local:
            deviation = ((x * x) @ (sigma * sigma).T + 1e-16).sqrt()
            return x @ mu.T + deviation * torch.randn(samples, 1, len(mu))
        return x @ (mu + sigma * torch.randn(samples, *mu.shape)).mT

    def step(x: Tensor, y: Tensor) -> None:
        logits = layer(layer(x, mus[0], sigmas[0]).relu(), mus[1], sigmas[1])
        loss = functional.cross_entropy(logits[:, 0], y.expand(samples))
        grads = torch.autograd.grad(loss, [*mus, *sigmas])
        with torch.no_grad():
            for mu, sigma, g_mu, g_sigma in zip(mus, sigmas, grads[:2], grads[2:], strict=True):
                variance = sigma * sigma
                mu -= variance * (g_mu + mu / window)
                sigma += (sigma * (1 - variance) / window - variance * g_sigma) / 2

    return step


def baseline(rule: str, lr: float = 0.002) -> Step:
    """A deterministic rule, with its penalty's gradient written out, which is the faster way."""
    model = torch.nn.Sequential(
        torch.nn.Linear(784, 50, bias=False), torch.nn.ReLU(), torch.nn.Linear(50, 10, bias=False)
    )
    weights: list[Tensor] = list(model.parameters())
    anchors = [weight.detach().clone() for weight in weights]
    importances = [torch.full_like(weight, 1e-3) for weight in weights]
    sums = [torch.zeros_like(weight) for weight in weights]

    def step(x: Tensor, y: Tensor) -> None:
        grads = torch.autograd.grad(functional.cross_entropy(model(x), y), weights)
        with torch.no_grad():
            for w, g, anchor, importance, total in zip(
                weights, grads, anchors, importances, sums, strict=True
            ):
                if rule in ("sgd", "shrink-perturb"):
                    w -= lr * g
                elif rule == "l2-init":
                    w -= lr * (g + 2e-5 * (w - anchor))
                elif rule == "ewc":
                    w -= lr * (g + 2 * importance * (w - anchor))
                    total += g * g
                elif rule == "si":
                    change = -lr * (g + 2e-4 * importance * (w - anchor))
                    w += change
                    total -= g * change
                else:
                    change = -lr * (g + 5 * importance * (w - anchor))
                    anchor.copy_(w)
                    w += change
                    importance.mul_(0.2).add_(g * g)

    return step


def prediction(samples: int = 32) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """Probabilities and both entropies by local reparameterisation, all samples in one pass."""
    mus = [torch.randn(shape) / shape[1] ** 0.5 for shape in SHAPES]
    variances = [torch.full(shape, 1 / shape[1]) for shape in SHAPES]

    def layer(x: Tensor, mu: Tensor, variance: Tensor) -> Tensor:
        deviation = ((x * x) @ variance.T + 1e-16).sqrt()
        return torch.addcmul(x @ mu.T, deviation, torch.randn(samples, 1, len(mu)))

    def predict(x: Tensor) -> tuple[Tensor, ...]:
        logs = layer(layer(x, mus[0], variances[0]).relu(), mus[1], variances[1]).log_softmax(2)
        probs = logs.exp()
        mean = probs.mean(0)
        return mean, torch.special.entr(mean).sum(1), -(probs * logs).sum(2).mean(0)

    return predict


def winners(features: int, cells: int, active: int) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """A dense projection and top-k, and nothing else."""
    matrix = torch.randn(features, cells)
    return lambda x: (x @ matrix).topk(active, sorted=False)


def ridge_sums(features: int, cells: int, active: int, classes: int) -> Step:
    """Project, keep the top k, and add the codes to the Gram matrix and to the classes' sums."""
    encode = winners(features, cells, active)
    gram, sums = torch.zeros(cells, cells), torch.zeros(classes, cells)

    def step(x: Tensor, y: Tensor) -> None:
        values, indices = encode(x)
        codes = torch.zeros(len(x), cells).scatter_(1, indices, values)
        gram.addmm_(codes.T, codes)
        sums.index_add_(0, y, codes)

    return step
