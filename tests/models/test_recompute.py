"""Gaussian layers under activation checkpointing and mixed precision."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bayesfly import fit_stream, models
from tests.helpers import assert_same, differs


class Transformer(nn.Module):
    """Its block runs twice, and its layers are also used before and after the checkpoints."""

    def __init__(self, activation=torch.tanh):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 3)
        self.block = nn.TransformerEncoderLayer(4, 2, 4, 0.1, activation, batch_first=True)
        self.gru = nn.GRU(4, 4, batch_first=True)
        self.options = None

    def part(self, h):
        return self.gru(self.first(self.block(h)))[0]

    def forward(self, x):
        h = self.first(x)
        for _ in range(2):
            h = self.part(h) if self.options is None else checkpoint(self.part, h, **self.options)
        return self.last(self.block.linear1(h).mean(1))


def with_and_without(options, **conversion):
    whole = models.bayesianize(Transformer(), sigma=0.2, **conversion)
    checkpointed = copy.deepcopy(whole)
    checkpointed.options = options
    return whole, checkpointed


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("conversion", [{}, {"sampling": "weights", "kinds": "all"}])
@pytest.mark.parametrize("training", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant, conversion, training):
    x, grads = torch.randn(3, 5, 4), []
    for model in with_and_without({"use_reentrant": reentrant}, **conversion):
        model.train(training)
        torch.manual_seed(1)
        loss = model(x).square().sum()  # three passes before one backward pass
        for local in (False, True):
            with models.sampling(local=local):
                loss = loss + model(x).square().sum()
        loss.backward()
        grads.append({name: tensor.grad for name, tensor in model.named_parameters()})
    assert all(grad is not None for grad in grads[1].values())
    assert_same(*grads, 1e-4)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_learner_trains_a_checkpointed_network_alike(reentrant):
    x, y = torch.randn(8, 5, 4), torch.arange(8) % 3
    whole, checkpointed = with_and_without({"use_reentrant": reentrant}, kinds="all")
    start = copy.deepcopy(whole)
    for model in (whole, checkpointed):
        fit_stream(model, (x, y), batch_size=4, samples=2, seed=0, temperature=0.3, adaptive=False)
    assert_same(whole, checkpointed, 1e-5)
    assert differs(whole.block, start.block)
    assert all(tensor.grad is None for tensor in checkpointed.parameters())


def test_the_gradient_is_right_when_only_the_first_run_takes_torchs_fused_path():
    model = models.bayesianize(Transformer("gelu"), sigma=0.2).double().eval()
    model.options = {"use_reentrant": True}

    def loss(x):
        torch.manual_seed(1)
        with models.sampling():
            return model(x).sum()

    x, direction = torch.randn(2, 3, 5, 4, dtype=torch.float64)
    loss(x.requires_grad_()).backward()
    slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    assert (x.grad * direction).sum().item() == pytest.approx(slope.item(), rel=1e-4)


def test_noise_that_cannot_be_repeated_is_refused():
    _, model = with_and_without({"use_reentrant": False, "preserve_rng_state": False})
    with pytest.raises(RuntimeError, match="preserve_rng_state=True"):
        model(torch.randn(3, 5, 4)).sum().backward()


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("convolution", [False, True])
def test_a_small_noise_survives_autocast(half, convolution):
    layer = nn.Conv2d(15, 2, 1) if convolution else nn.Linear(15, 2)
    layer = models.bayesianize(layer, sigma=1e-4, sampling="local")
    with torch.autocast("cpu", half):
        out = layer(torch.ones(4000, 15, 1, 1) if convolution else torch.ones(4000, 15))
    assert out.std(0).flatten().tolist() == pytest.approx([4e-4] * 2, rel=0.05)
