"""Modules and surroundings that were not made with this package in mind."""

import numpy as np
import pytest
import torch
from torch import nn

from bayesfly import fit_stream, models, predict
from tests.helpers import blobs, mlp

X, Y = blobs(150)


def accuracy(model, x=X, **options):
    fit_stream(model, (x, Y), batch_size=10, epochs=4, seed=0, **options)
    return np.mean(predict(model, x, 4, seed=0).labels == Y)


class Lookup(nn.Module):
    """Takes integers without being an Embedding."""

    def forward(self, x):
        return nn.functional.one_hot(x[:, 0], 3).float()


class NeedsItsEnd(nn.Module):
    """As BART does, it reads the place of the end token, 2, and refuses rows without one."""

    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(6, 8), nn.Linear(8, 3)

    def forward(self, x):
        if not (x == 2).any(1).all():
            raise ValueError("every row needs an end token")
        return self.out(self.embed(x).cumsum(1)[x == 2])


def test_integers_reach_a_network_without_an_embedding_as_they_are():
    assert accuracy(nn.Sequential(Lookup(), nn.Linear(3, 3)), Y[:, None], rule="sgd", lr=1) == 1


def test_integers_become_floats_for_a_network_that_needs_those():
    counts = np.rint(2 * X).astype(int)
    assert accuracy(nn.Sequential(*mlp((5, 8)), nn.Tanh(), *mlp((8, 3))), counts) > 0.9


def test_tokens_are_probed_with_the_user_s_own_rows():
    tokens = np.column_stack([Y + 3, np.full_like(Y, 2)])
    assert accuracy(NeedsItsEnd(), tokens, rule="adam", lr=0.05) == 1


BLOCKS = {
    "scripted": torch.jit.script,
    "traced": lambda block: torch.jit.trace(block, torch.zeros(2, 5)),
    "quantised": lambda block: torch.ao.quantization.quantize_dynamic(block, {nn.Linear}),
    "compiled": lambda block: torch.compile(block, fullgraph=True, backend="eager"),
}
AFTER = {
    "converted": lambda block: models.bayesianize(nn.Sequential(block, nn.Linear(16, 3))),
    "fly": lambda block: nn.Sequential(block, models.FlyModel(16, 3, kenyon_cells=200, seed=0)),
}


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"
)
@pytest.mark.parametrize("after", AFTER)
@pytest.mark.parametrize("block", BLOCKS)
def test_a_frozen_block_of_any_make_is_learned_behind(block, after):
    frozen = nn.Sequential(nn.Linear(5, 16), nn.ReLU()).requires_grad_(False)
    model = AFTER[after](BLOCKS[block](frozen))
    assert accuracy(model) > 0.9
    assert predict(model, X[:9] + 30, 4).ood_score.min() > 0.95


@pytest.mark.parametrize("after", AFTER)
def test_a_frozen_block_in_half_precision_is_named_as_the_cause(after):
    frozen = nn.Sequential(nn.Linear(5, 16), nn.ReLU()).requires_grad_(False).bfloat16()
    with pytest.raises(ValueError, match=r"bfloat16 weights.*model\.float\(\)"):
        accuracy(model := AFTER[after](frozen))
    assert accuracy(model.float()) > 0.9


@pytest.mark.skipif(torch.__version__ < "2.8", reason="a graph break takes no reason")
def test_a_whole_graph_of_gaussian_layers_is_refused_with_the_reason():
    compiled = torch.compile(models.bayesianize(nn.Linear(5, 3)), fullgraph=True, backend="eager")
    with pytest.raises(Exception, match="leave out fullgraph=True"):
        compiled(torch.tensor(X))


@pytest.mark.parametrize(
    "build",
    [
        mlp,
        lambda: models.FlyModel(5, 3, kenyon_cells=200, seed=0),
        lambda: models.FlyModel(5, 3, head="full", kenyon_cells=200, seed=0),
        lambda: models.bayesianize(nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))),
    ],
)
def test_another_default_device_leaves_a_host_model_alone(build):
    found = []
    for device in ("cpu", "meta"):
        torch.manual_seed(0)
        model = build()
        with torch.device(device):  # which is what torch.set_default_device enters
            fit_stream(model, (X, Y), batch_size=5, seed=0)
            prediction = predict(model, X, 4, seed=0)
            found.append([prediction.probs.ravel(), prediction.epistemic, prediction.ood_score])
    np.testing.assert_array_equal(*map(np.concatenate, found))


def test_ctrl_c_in_your_own_loop_leaves_no_pass_behind():
    class Interrupts(nn.Module):
        def forward(self, x):
            raise KeyboardInterrupt

    later = models.bayesianize(nn.Sequential(nn.Linear(5, 3))).eval()
    x = torch.tensor(X)
    expected = later(x)
    with pytest.raises(KeyboardInterrupt):
        models.bayesianize(nn.Sequential(nn.Linear(5, 3), Interrupts()))(x)
    assert torch.equal(later(x), expected)
