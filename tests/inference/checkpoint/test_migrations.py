"""What the migrations do to older files. `tests/release` checks the answers that they then give."""

import warnings

import pytest
import safetensors.torch
import torch
from torch import nn

import bayesfly
from bayesfly import Learner
from bayesfly.inference import MESUOptimizer
from bayesfly.inference.checkpoint import container
from tests.helpers import ROOT, assert_same, fly, mlp, weights
from tests.release import cases

pytestmark = pytest.mark.filterwarnings("ignore:This model was stored with compartments")
READOUT = "head.readouts.{}.posterior.weight.{}"


@pytest.fixture(scope="module", params=["b27a5df", "2f47ea6"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    cases.unpack(ROOT / "tests/fixtures" / request.param, folder)
    return folder


def test_readouts_are_averaged_by_their_shares_on_the_first_ones_scale(folder):
    stored = safetensors.torch.load_file(folder / "compartments.state_dict")
    stored["head.hits"] = torch.tensor([0.0, torch.tensor(3.0).log() / 0.3])  # a quarter, and 3/4
    for n, (mu, sigma) in enumerate([(1.0, 1.0), (32 * 5.0, 32 * 3.0)]):
        stored[READOUT.format(n, "mu")].fill_(mu)
        stored[READOUT.format(n, "sigma")].fill_(sigma)
    before, model = {key: tensor.clone() for key, tensor in stored.items()}, cases.small_fly()
    model.load_state_dict(stored)
    merged = model.head.posterior.weight
    torch.testing.assert_close(merged.mu, torch.full((3, 30), 4.0))
    torch.testing.assert_close(merged.sigma, torch.full((3, 30), 7**0.5))
    assert merged.sigma_prior == 3.0
    assert torch.equal(model.head.label_counts, stored["head.label_counts"])
    assert_same(stored, before)


def test_readouts_that_are_equal_merge_into_the_same(folder):
    path = folder / "compartments_adam.safetensors"
    first = container.read(path)[1]["model/" + READOUT.format(0, "mu")]
    torch.testing.assert_close(bayesfly.load(path).model.head.weight, first)


def test_the_merged_head_has_the_first_readouts_flags_and_state_of_the_rule(tmp_path):
    cases.unpack(ROOT / "tests/fixtures/2f47ea6", tmp_path)
    contents, tensors, _ = container.read(tmp_path / "compartments_adam.safetensors")
    for n in range(2):
        tensors[f"rule/mean_square/head.readouts.{n}.weight"].fill_(n + 1)
    contents["frozen"] = [READOUT.format(0, "sigma"), READOUT.format(1, "mu")]
    contents["evaluating"] = ["head.readouts", "head.readouts.0.posterior", "head.readouts.1"]
    container.write(tmp_path / "edited", contents, tensors)
    learner = bayesfly.load(tmp_path / "edited")
    model = learner.model
    assert list(learner.state) == ["head.weight"]
    assert (learner.state["head.weight"]["mean_square"] == 1).all()
    frozen = [name for name, tensor in model.named_parameters() if not tensor.requires_grad]
    assert frozen == ["head.posterior.weight.sigma"]
    assert [name for name, part in model.named_modules() if not part.training] == ["head.posterior"]


def test_a_model_that_is_given_receives_the_merged_head_if_it_fits(folder):
    path = folder / "compartments.safetensors"
    assert_same(bayesfly.load(path, cases.small_fly()).model, bayesfly.load(path).model)
    before = weights(other := cases.small_fly(prior=1.0))
    with pytest.raises(ValueError, match=r"prior \(sigma\) of head is 3.0 in the file"):
        bayesfly.load(path, other)
    assert_same(other, before)


def test_the_warning_is_no_damage_where_warnings_are_errors(folder):
    with pytest.warns(UserWarning, match="merged") as caught:
        bayesfly.load(folder / "compartments.safetensors")
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="merged"):
        bayesfly.load(folder / "compartments.safetensors")


class OwnMixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.readouts = nn.ModuleList(nn.Linear(5, 3, bias=False) for _ in range(2))
        self.register_buffer("hits", torch.ones(2))

    def forward(self, x):
        return sum(readout(x) for readout in self.readouts)


def test_a_users_own_readouts_are_left_alone(tmp_path):
    Learner(model := OwnMixture(), "sgd").save(tmp_path / "own")
    assert_same(bayesfly.load(tmp_path / "own", OwnMixture()).model, model)


def test_an_adaptive_head_by_itself_takes_an_older_state_and_erases_the_first_targets(tmp_path):
    cases.unpack(ROOT / "tests/fixtures/b27a5df", tmp_path)
    stored = safetensors.torch.load_file(tmp_path / "adaptive_regression.state_dict")
    own = {key[5:]: tensor for key, tensor in stored.items() if key.startswith("head.")}
    head = fly("adaptive", classes=2, kenyon_cells=30).head
    head.load_state_dict(own)
    assert own["past"][..., 3:23].any() and not head.past[..., 3:23].any()
    assert torch.equal(head.past[..., 23:33], own["past"][..., 23:])


def test_an_optimizer_from_before_the_adaptive_step_goes_on_with_the_papers():
    model = mlp()
    optimizer = MESUOptimizer(model.parameters(), reduction="sum", batch_size=1, adaptive=True)
    state = optimizer.state_dict()
    for option in ("temperature", "adaptive", "betas"):
        del state["param_groups"][0][option]
    optimizer.load_state_dict(state)
    assert optimizer.param_groups[0]["adaptive"] is False
