"""What every rule has to do."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from bayesfly import Learner, data, fit_stream, models
from bayesfly.inference import MESU, SGD, Rule
from bayesfly.inference.rules import registry, where
from tests.helpers import RULES, assert_same, blobs, fly, mlp, plain, weights

every_rule = pytest.mark.parametrize("rule", RULES)


def test_the_table_holds_every_rule():
    assert {*RULES, "exact"} == set(registry.RULES)


@every_rule
def test_it_learns_with_only_its_name_changed(rule):
    scenario = data.Scenario([(blobs(150, seed=seed), blobs(seed=9)) for seed in range(2)])
    assert (
        fit_stream(mlp(), scenario, rule, batch_size=1, **RULES[rule]).accuracy_matrix[1].min()
        > 0.9
    )
    assert fit_stream(fly(), scenario, rule).accuracy_matrix[1].min() > 0.9


@every_rule
def test_copies_and_cuts_change_nothing(rule):
    x, y = blobs(30)
    whole, cut = (Learner(mlp(), rule, seed=1, batch_size=1, **RULES[rule]) for _ in range(2))
    for learner in (whole, cut):
        learner.fit((x, y))
        learner.end_task()
    whole.fit((x, y))
    cut.fit((x[:7], y[:7]))
    left, cut = cut, pickle.loads(pickle.dumps(copy.deepcopy(cut)))
    frozen = weights(left.model)
    cut.step(x[7], y[7])
    cut.predict(x)
    cut.fit(zip(x[8:], y[8:], strict=True))
    assert_same(whole.model, cut.model)
    assert_same(whole.state, cut.state)
    assert_same(left.model, frozen)


@every_rule
def test_a_grown_head_keeps_its_weights_and_state(rule):
    model = fly(classes=2)
    learner = Learner(model, rule, **RULES[rule])
    learner.fit(data.Scenario([blobs(20, classes=2)]))
    learner.fit(blobs(6, classes=2))
    old, state = model.head.weight.clone(), copy.deepcopy(learner.state["head.weight"])
    model.add_classes(3)
    assert torch.equal(model.head.weight[:2], old) and not model.head.weight[2:].any()
    for slot, values in learner.state["head.weight"].items():
        assert torch.equal(values[:2], state[slot]) and not values[2:].any()
    learner.fit(blobs(20, classes=5))
    assert model.head.weight[2:].any(1).all()


@dataclass(frozen=True)
class SignMomentum(Rule):
    lr: float = 0.01
    slots = ("velocity",)
    fusable = True

    def update(self, p):
        velocity = 0.5 * p.velocity + p.grad
        return {"weight": p.weight - self.lr * where(velocity > 0, 1.0, -1.0), "velocity": velocity}


def test_a_users_rule_runs_on_both_engines():
    fused, autograd = plain(), plain()
    assert fit_stream(fused, blobs(10), SignMomentum(), lr=0.02).engine == "fused"
    fit_stream(autograd, blobs(10), SignMomentum(lr=0.02), engine="autograd")
    assert_same(fused, autograd, 1e-6)
    assert (fused[2].weight - plain()[2].weight).abs().max() > 0.03


def test_a_changed_formula_is_not_fused_unless_it_says_so():
    class Halved(SGD):
        def update(self, p):
            return {"weight": p.weight - self.lr * p.grad / 2}

    class Misspelt(SGD):
        def update(self, p):
            return {"wieght": p.weight}

    assert fit_stream(plain(), blobs(3), Halved()).engine == "autograd"
    with pytest.raises(TypeError, match="keys are among"):
        fit_stream(plain(), blobs(3), Misspelt())


def test_names_and_options_are_checked():
    with pytest.raises(ValueError, match="unknown rule 'mesa'.*'mesu', 'matrix-mesu'"):
        Learner(mlp(), "mesa")
    with pytest.raises(ValueError, match="unknown option 'n'.*'N'"):
        Learner(mlp(), "mesu", n=3)
    with pytest.warns(UserWarning, match="no option 'N'"):
        Learner(mlp(), "sgd", N=3)
    assert Learner(mlp(), MESU(N=5), lr_mu=2).rule == MESU(N=5, lr_mu=2)


def test_each_model_has_its_own_rule_and_names_those_that_suit_it():
    assert [Learner(m).rule.name for m in (mlp(), plain(), fly("full"))] == ["mesu", "sgd", "exact"]
    for model, rule, hint in [
        (plain(), "mesu", "'sgd'"),
        (fly("full"), "sgd", "'exact'"),
        (mlp(), "exact", "'mesu'"),
    ]:
        with pytest.raises(ValueError, match=f"one of {hint}"):
            Learner(model, rule)


def test_missing_boundaries_are_warned_of():
    model = plain()
    with pytest.warns(UserWarning, match="boundaries"):
        fit_stream(model, blobs(), "ewc")
    assert fit_stream(model, data.Scenario([blobs()]), "ewc").learner.tasks == 1


def test_plain_parameters_take_sgd_steps_under_a_bayesian_rule():
    model = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 4), models.BayesianLinear(4, 3, sigma=1e-9))
    model[0].requires_grad_(False)
    (x, y), before = blobs(8), copy.deepcopy(model).eval()
    nn.functional.cross_entropy(before(torch.tensor(x)), torch.tensor(y)).backward()
    Learner(model, "mesu").step(x, y)
    assert torch.equal(model[0].weight, before[0].weight)
    np.testing.assert_allclose(
        (before[1].weight - model[1].weight).detach(), 0.01 * before[1].weight.grad, atol=1e-7
    )
