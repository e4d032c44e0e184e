import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from bayesfly import evaluation, fit_stream, models, predict
from tests.helpers import HEADS, assert_same, blobs, fly, mlp, weights

MODELS = {
    "stack": mlp,
    "module": lambda: nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(0.1), *mlp()),
    **{head: lambda head=head: fly(head) for head in HEADS},
}


@pytest.mark.parametrize("name", MODELS)
def test_rows_are_independent_and_the_parts_add_up(name):
    model, (x, y) = MODELS[name](), blobs(1100)
    for _ in ("untrained", "trained"):
        before, state = weights(model), torch.get_rng_state()
        whole = predict(model, x)
        for rows in (slice(3, 4), slice(1090, None)):
            np.testing.assert_allclose(predict(model, x[rows]).probs, whole.probs[rows], atol=2e-5)
        assert_same(model, before)
        assert torch.equal(torch.get_rng_state(), state)
        np.testing.assert_allclose(whole.probs.sum(1), 1)
        np.testing.assert_allclose(whole.total, stats.entropy(whole.probs, axis=1), atol=1e-6)
        np.testing.assert_allclose(whole.aleatoric + whole.epistemic, whole.total)
        assert whole.aleatoric.min() >= 0 and whole.epistemic.max() > 0
        assert (whole.epistemic >= 0).all() and whole.novelty.shape == (1100,)
        fit_stream(model, (x, y), batch_size=20)
    assert np.mean(whole.labels == y) > 0.95
    assert predict(model, x[:0]).probs.shape == (0, 3)


@pytest.mark.parametrize("name", ["stack", *HEADS])
def test_inputs_far_from_the_data_are_more_uncertain(name):
    model, (x, y) = MODELS[name](), blobs(600)
    fit_stream(model, (x, y))
    near, far = (
        predict(model, x),
        predict(model, 5 * np.random.default_rng(0).standard_normal((300, 5))),
    )
    assert far.epistemic.mean() > 2 * near.epistemic.mean() and far.epistemic.std() > 0
    assert far.novelty.mean() > near.novelty.mean()


@pytest.mark.parametrize("head", HEADS)
def test_untrained_fly_heads_are_near_uniform(head):
    probs = predict(fly(head, classes=10), blobs()[0]).probs
    assert np.abs(probs - 0.1).max() < 0.06


def test_the_stacks_shortcut_agrees_with_drawing_whole_networks():
    model, (x, _) = mlp(init="paper"), blobs(8)
    with torch.no_grad():
        draws = []
        for _ in range(4000):
            with models.sampling(local=False):
                draws.append(model(torch.tensor(x)))
    found, logits = predict(model, x, 4000), torch.stack(draws)
    np.testing.assert_allclose(found.probs, logits.softmax(2).mean(0), atol=0.035)
    np.testing.assert_allclose(
        found.epistemic, evaluation.uncertainties(logits).epistemic, atol=0.035
    )


def test_modes_come_back_after_an_exception():
    model = MODELS["module"]()
    model[1].eval()
    modes, (x, _) = [module.training for module in model.modules()], blobs()
    x[7, 2] = np.nan
    with pytest.raises(ValueError, match=r"index 7\) has NaN in feature 2"):
        predict(model, x)
    assert [module.training for module in model.modules()] == modes


@pytest.mark.parametrize("noise", [None, 0.3])
def test_regression_intervals_cover_their_share(noise):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((6000, 3))
    y = x @ [1, -2, 0.5] + 1 + 0.3 * rng.standard_normal(6000)
    model = models.BayesianMLP([3, 1], bias=True, seed=0)
    fit_stream(model, (x[:1500], y[:1500]), likelihood="gaussian", noise=noise)
    fit_stream(
        model, zip(x[1500:3000], y[1500:3000], strict=True)
    )  # the likelihood stays on the model
    copy = models.BayesianMLP([3, 1], bias=True)
    copy.load_state_dict(model.state_dict())
    found = predict(copy, x[3000:])
    low, high = found.interval(0.9)
    assert 0.87 < np.mean((low < y[3000:]) & (y[3000:] < high)) < 0.93
    assert found.aleatoric[0] == pytest.approx(0.09, rel=0.15) and not hasattr(found, "probs")
    assert predict(copy, 30 * x[:50]).epistemic.mean() > 100 * found.epistemic.mean()


def test_regression_names_the_targets_scale_and_a_doubtful_shape():
    x, _ = blobs()
    with pytest.warns(UserWarning, match="targets.*scale"):
        fit_stream(models.bayesianize(nn.Linear(5, 1)), (x, 1000 * x[:, 0]), likelihood="gaussian")
    model = nn.Sequential(nn.Flatten(), nn.Tanh(), *mlp((15, 3)))
    items = [(x[:3], x[0, :3])]
    with pytest.raises(ValueError, match="shape"):
        fit_stream(model, items, likelihood="gaussian", batched=True)
    assert fit_stream(model, items, likelihood="gaussian", batched=False).samples == 1
