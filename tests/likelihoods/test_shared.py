"""What every likelihood has to do, in every form of its targets."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from torch import nn

import bayesfly
from bayesfly import Learner, data, fit_stream, models, predict
from bayesfly.likelihoods import registry
from examples.own_likelihood import Poisson
from tests.helpers import assert_same, blobs, mlp, weights

X, Y = blobs(300)


class Case(NamedTuple):
    likelihood: object
    outputs: int
    y: np.ndarray
    bad: float  # an impossible target
    log_likelihood: object  # of one row's outputs and target, from SciPy


def yes_or_no(z, y):
    return stats.bernoulli.logpmf(y, special.expit(z)).sum()


TABLE = {
    "classes": Case("categorical", 3, Y, 7, lambda z, y: special.log_softmax(z)[y]),
    "soft labels": Case(
        "categorical", 3, 0.1 + 0.7 * np.eye(3)[Y], 0.9, lambda z, y: special.log_softmax(z) @ y
    ),
    "one logit": Case("bernoulli", 1, Y == 1, 2, yes_or_no),
    "several labels": Case("bernoulli", 2, np.column_stack([Y > 0, Y < 2]), -1, yes_or_no),
    "regression": Case("gaussian", 2, X[:, :2] / 2, np.inf, lambda z, y: -((z - y) ** 2).sum() / 2),
    "counts": Case(Poisson, 1, 2 * Y, 0.5, lambda z, y: stats.poisson.logpmf(y, np.exp(z)).sum()),
}
every_case = pytest.mark.parametrize("case", TABLE.values(), ids=TABLE)


def learner_for(case, **options):
    return Learner(mlp((5, 11, case.outputs)), likelihood=case.likelihood, seed=0, **options)


def test_the_table_holds_every_likelihood():
    assert {case.likelihood for case in TABLE.values()} > set(registry.LIKELIHOODS)


@every_case
@given(seed=st.integers(0, 99))
def test_the_loss_is_the_negative_log_likelihood(case, seed):
    likelihood, shape = registry.resolve(case.likelihood, None, Poisson()), (case.outputs,)
    y = likelihood._clean_targets(likelihood._shape_targets(case.y[:4], shape), shape, np.float64)
    outputs = 2 * np.random.default_rng(seed).standard_normal((3, 4, case.outputs))
    expected = [
        [-case.log_likelihood(z, t) for z, t in zip(draw, y, strict=True)] for draw in outputs
    ]
    np.testing.assert_allclose(likelihood.nll(torch.tensor(outputs), torch.tensor(y)), expected)


@every_case
def test_it_learns_and_its_uncertainty_shrinks(case):
    learner, task = learner_for(case), data.Task((X, case.y), (X, case.y))
    before = learner.predict(X).epistemic.mean()
    result = learner.fit(data.Scenario([task]), epochs=3)
    found = learner.predict(X)
    assert result.accuracy_matrix[0, 0] > 0.85 and result.history.loss[-100:].mean() < result.loss
    assert 0 < found.epistemic.mean() < before and found.novelty.shape == (300,)
    assert found.aleatoric.min() > 0 and len(learner.predict(X[:0])) == 0


@every_case
def test_a_sample_at_a_time_cuts_and_checkpoints_change_nothing(case, tmp_path):
    whole, cut = learner_for(case), learner_for(case)
    whole.fit((X[:40], case.y[:40]))
    cut.fit(zip(X[:10], case.y, strict=False))
    assert len(cut.step(X[10], case.y[10])) == 1
    cut.save(tmp_path / "file")
    cut = bayesfly.load(tmp_path / "file", likelihood=case.likelihood)
    cut.fit((X[11:40], case.y[11:40]))
    assert_same(cut.model, whole.model)
    twin = mlp((5, 11, case.outputs))
    twin.load_state_dict(whole.model.state_dict())
    own = {} if isinstance(case.likelihood, str) else {"likelihood": case.likelihood}
    np.testing.assert_array_equal(predict(twin, X, seed=0, **own).total, whole.predict(X).total)


@every_case
def test_an_impossible_target_is_named_and_changes_nothing(case):
    y, learner = case.y.astype(float), learner_for(case)
    y[7] = case.bad
    learner.fit((X[:7], y[:7]))
    before = weights(learner.model)
    with pytest.raises(ValueError, match=r"sample 8 \(index 7\) has"):
        learner.fit((X, y), start=7)
    assert_same(learner.model, before)


@every_case
def test_it_runs_on_any_module_and_on_the_mean_field_head(case):
    general = nn.Sequential(*mlp((5, 11)), nn.Tanh(), *mlp((11, case.outputs)))
    for model in (general, models.FlyModel(5, case.outputs, kenyon_cells=200, prior=1, seed=0)):
        scenario = data.Scenario([(zip(X, case.y, strict=True), (X, case.y))])
        result = fit_stream(model, scenario, likelihood=case.likelihood, seed=0)
        assert result.accuracy_matrix[0, 0] > 0.6


def test_a_likelihood_of_your_own_has_to_be_passed_back(tmp_path):
    learner, twin = learner_for(TABLE["counts"]), mlp((5, 11, 1))
    learner.save(tmp_path / "file")
    twin.load_state_dict(learner.model.state_dict())
    for call in (lambda: bayesfly.load(tmp_path / "file"), lambda: predict(twin, X)):
        with pytest.raises(ValueError, match="your own likelihood.*likelihood="):
            call()
    with pytest.raises(ValueError, match="likelihood is 'Poisson'"):
        bayesfly.load(tmp_path / "file", likelihood="gaussian")
