"""The Fisher of modules that are no plain stack, against one backward pass a sample."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from bayesfly import Learner, models
from bayesfly.inference.backends import fisher


def convolutional():
    return nn.Sequential(
        nn.Conv2d(2, 4, (3, 2), stride=(1, 2), padding=1, dilation=(2, 1), groups=2),
        nn.ReLU(inplace=True),
        nn.Dropout(0.5),
        nn.Conv2d(4, 3, 2, bias=False),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(12, 3),
    )


def expanded():
    expansion = models.FlyExpansion(7, 90, 3, 0.2, seed=0)
    return nn.Sequential(nn.Flatten(), nn.Linear(72, 7), expansion, nn.Linear(90, 3))


def tied():
    layer = nn.Linear(72, 72)
    return nn.Sequential(nn.Flatten(), layer, nn.Tanh(), layer, nn.Linear(72, 3))


def over_positions():
    return nn.Sequential(nn.Linear(6, 2), nn.Flatten(), nn.Linear(24, 3))


def reflected():
    layer = nn.Conv2d(2, 1, 3, padding=1, padding_mode="reflect")
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(36, 3))


@pytest.mark.parametrize("build", [convolutional, expanded, tied, over_positions, reflected])
def test_the_gathered_fisher_is_the_mean_of_each_samples_square(build, monkeypatch):
    if build in (convolutional, expanded):
        monkeypatch.delattr(fisher, "_row_by_row")  # these take a single pass
    torch.manual_seed(0)
    model, x, y = build(), torch.randn(5, 2, 6, 6), torch.tensor([0, 1, 2, 0, 1])
    learner = Learner(model, "ewc", lr=1e-12)
    learner.step(x, y)
    learner.end_task()
    model.eval()
    for name, weight in model.named_parameters():
        losses = cross_entropy(model(x), y, reduction="none")
        grads = [torch.autograd.grad(loss, weight, retain_graph=True)[0] for loss in losses]
        expected = torch.stack(grads).square().mean(0)
        torch.testing.assert_close(learner.state[name]["fisher"], expected, rtol=1e-4, atol=1e-8)
