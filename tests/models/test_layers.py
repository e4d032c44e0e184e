import copy
import pickle

import pytest
import torch
from torch import nn

from bayesfly import fit_stream, models
from tests.helpers import assert_same, blobs, differs, fly, mlp, weights


@pytest.mark.parametrize("sampling", ["local", "weights"])
@pytest.mark.parametrize("convolution", [False, True])
def test_outputs_have_the_posteriors_moments(sampling, convolution):
    kind, sizes = (
        (models.BayesianConv2d, (3, 2, 1)) if convolution else (models.BayesianLinear, (3, 2))
    )
    layer, x = kind(*sizes, sampling=sampling, sigma=0.5), torch.tensor([1.0, -2.0, 2.0])
    with torch.no_grad():
        draws = torch.stack(
            [layer(x.view(1, 3, 1, 1) if convolution else x).flatten() for _ in range(3000)]
        )
    torch.testing.assert_close(draws.mean(0), layer.weight.view(2, 3) @ x, atol=0.1, rtol=0)
    torch.testing.assert_close(draws.var(0), torch.full((2,), 0.25 * (9 + 1)), atol=0, rtol=0.1)


def test_weight_reads_as_the_means_or_as_one_draw_a_pass():
    layer, x = models.BayesianLinear(3, 2, sampling="weights").eval(), torch.ones(4, 3)
    assert layer.weight is models.gaussians(layer)["weight"].mu
    assert torch.equal(layer(x), x @ layer.weight.T + layer.bias)
    with models.sampling():
        drawn = layer.weight
        torch.testing.assert_close(layer(x), x @ drawn.T + layer.bias)
    assert not torch.equal(drawn, layer.weight)


def test_an_all_zero_input_has_finite_gradients():
    layer, x = models.BayesianLinear(3, 2, bias=False), torch.zeros(1, 3, requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.isfinite().all() and layer.posterior.weight.sigma.grad.isfinite().all()


def test_the_default_mlp_is_the_papers_and_deeper_ones_start_narrower():
    found = models.gaussians(models.BayesianMLP([784, 50, 10]))
    first = found["0.weight"]
    assert list(found) == ["0.weight", "2.weight"] and first.sigma_prior == 1
    assert first.mu.abs().max().item() == pytest.approx(4 / 28, rel=0.01)
    assert first.sigma.unique().item() == pytest.approx(2 / 28)
    deep = models.gaussians(models.BayesianMLP([784, 50, 50, 10]))["0.weight"]
    assert deep.sigma.unique().item() == pytest.approx(0.5 / 28)


def test_gaussians_are_found_by_type():
    model = nn.Module()
    model.mu, model.anything = (
        nn.Parameter(torch.ones(2)),
        models.GaussianParameter(torch.ones(2), 0.1),
    )
    assert list(models.gaussians(model)) == ["anything"]


@pytest.mark.parametrize("build", [mlp, fly, lambda **seed: models.BayesianConv2d(1, 2, 3, **seed)])
def test_seeds_decide(build):
    assert_same(build(seed=4), build(seed=4))
    with pytest.raises(AssertionError):
        assert_same(build(seed=4), build(seed=None))


def test_copies_work_after_a_backward_pass_and_train_alone():
    model, loaded = mlp(), mlp(seed=1)
    model(torch.ones(2, 5)).sum().backward()
    before = weights(model)
    loaded.load_state_dict(before)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        assert_same(other, before)
        fit_stream(other, blobs())
        assert differs(other, model)
    assert_same(model, before)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: models.BayesianMLP([5]), "at least an input and an output"),
        (lambda: models.BayesianMLP([5, 0, 2]), "each of sizes"),
        (lambda: models.BayesianMLP([5, 2], init="he"), "unknown init"),
        (lambda: models.GaussianParameter(torch.ones(2), 0.0), "sigma must be positive"),
        (lambda: models.FlyExpansion(4, 100, 6), "exceeds the 4"),
        (lambda: models.FlyExpansion(9, 100, 6, 5), "fraction"),
        (lambda: models.FlyExpansion(9, 10**10), "limit"),
        (lambda: models.FlyModel(784, 10, head="full", kenyon_cells=10**6), "GB.*dirichlet"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
