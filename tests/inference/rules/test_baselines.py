"""Each baseline against its penalty written as a loss, in float64, under torch's own optimizers."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from bayesfly import Learner, data, evaluation, fit_stream, models
from tests.helpers import RULES, assert_same, blobs, differs, plain, weights

BATCH = 4


def textbook(rule, model, tasks, lr, optimizer="sgd", clip_grad=None, **o):
    params = list(model.double().parameters())

    def flat(tensors):
        return torch.cat([tensor.flatten() for tensor in tensors])

    def fisher(x, y):
        losses = (cross_entropy(model(x[i : i + 1]), y[i : i + 1]) for i in range(len(y)))
        return sum(flat(torch.autograd.grad(loss, params)) ** 2 for loss in losses) / len(y)

    def fresh():
        return (torch.optim.Adam if "adam" in (rule, optimizer) else torch.optim.SGD)(params, lr)

    start = anchor = flat(params).detach()
    importance, springs, stepper = 0 * start, [], fresh()
    if rule == "l2-init":
        springs = [(o["alpha"], start)]
    for inputs, labels in tasks:
        gathered = path = 0
        batches = list(
            zip(
                torch.tensor(inputs).double().split(BATCH),
                torch.tensor(labels).split(BATCH),
                strict=True,
            )
        )
        for x, y in batches:
            before, squares = flat(params).detach(), fisher(x, y)
            own = flat(torch.autograd.grad(cross_entropy(model(x), y), params))
            stepper.zero_grad()
            penalty = sum((k * (flat(params) - centre) ** 2).sum() for k, centre in springs)
            (cross_entropy(model(x), y) + penalty).backward()
            if clip_grad:
                nn.utils.clip_grad_value_(params, clip_grad)
            stepper.step()
            gathered, path = (
                gathered + squares / len(batches),
                path - own * (flat(params).detach() - before),
            )
            if rule == "ewc-stream":
                importance = 0.2 * importance + squares
                springs = [(o["lam"] / 2 * importance, before)]
        now = flat(params).detach()
        if rule == "ewc" and o.get("anchors") == "separate":
            springs.append((o["lam"] / 2 * gathered, now))
        elif rule == "ewc":
            importance = 0.2 * importance + gathered
            springs = [(o["lam"] / 2 * importance, now)]
        elif rule == "si":
            importance = importance + (path / ((now - anchor) ** 2 + o["damping"])).clamp_min(0)
            springs, anchor, stepper = [(o["c"] * importance, now)], now, fresh()
        elif rule == "shrink-perturb":
            nn.utils.vector_to_parameters((1 - o["shrink"]) * now + o["perturb"] * start, params)
    return model.float()


CASES = [
    *(
        (rule, {})
        for rule in ("sgd", "adam", "ewc", "ewc-stream", "si", "l2-init", "shrink-perturb")
    ),
    ("ewc", {"anchors": "separate"}),
    ("ewc", {"optimizer": "adam", "lr": 0.01}),
    ("si", {"optimizer": "adam", "lr": 0.01}),
    ("si", {"clip_grad": 0.05}),
    ("si", {"c": 4.0}),  # a path integral that took in the penalty would show here
]


@pytest.mark.parametrize(("rule", "extra"), CASES)
@pytest.mark.parametrize("kind", ["auto", "autograd", "any module"])
def test_rule_matches_its_textbook_form(rule, extra, kind):
    options = RULES[rule] | {"lr": 0.03} | extra
    tasks = [(x, (y + shift) % 3) for shift in range(3) for x, y in [blobs(12, seed=shift)]]
    model = plain()
    if kind == "any module":
        model[1] = nn.Tanh()
    expected = textbook(rule, copy.deepcopy(model), tasks, **options)
    engine = "auto" if kind == "any module" else kind
    fit_stream(model, data.Scenario(tasks), rule, batch_size=BATCH, engine=engine, **options)
    assert_same(model, expected, 2e-5)


@pytest.mark.parametrize("rule", ["ewc", "si"])
def test_the_penalty_acts_after_the_first_boundary(rule, engine):
    x, y = blobs(22)
    learners = [
        Learner(plain(), rule, engine=engine, **RULES[rule]),
        Learner(plain(), "sgd", lr=0.1, engine=engine),
    ]
    for learner in learners:
        learner.fit((x[:20], y[:20]))
        learner.end_task()
        learner.step(x[20], (y[20] + 1) % 3)
    assert_same(learners[0].model, learners[1].model, 1e-6)
    state = learners[0].state["0.weight"]
    stiffness = state["fisher" if rule == "ewc" else "importance"]
    assert (stiffness * (learners[0].model[0].weight - state["anchor"]) ** 2).sum() > 0
    for learner in learners:
        learner.step(x[21], y[21])
    assert (learners[0].model[0].weight - learners[1].model[0].weight).abs().max() > 1e-4


def test_a_huge_penalty_pins_the_weights_and_does_not_diverge(engine):
    learner = Learner(plain(), "si", lr=0.05, c=1e9, engine=engine)
    learner.fit(data.Scenario([blobs(seed=seed) for seed in range(3)]))
    assert max(weight.abs().max() for weight in learner.model.parameters()) < 5


@pytest.mark.parametrize("batch", [1, 7, 64])
@pytest.mark.parametrize("kind", ["fused", "autograd", "any module"])
def test_opposite_gradients_do_not_cancel_in_the_fisher(batch, kind):
    layer = nn.Linear(1, 2, bias=False)
    nn.init.zeros_(layer.weight)
    model = nn.Sequential(nn.Dropout(0), layer) if kind == "any module" else nn.Sequential(layer)
    learner = Learner(model, "ewc", lr=1e-12, engine="auto" if kind == "any module" else kind)
    learner.fit((np.full((64, 1), 3.0), np.arange(64) % 2), batch_size=batch)
    learner.end_task()
    (state,) = learner.state.values()
    torch.testing.assert_close(state["fisher"], torch.full((2, 1), 1.5**2))


@pytest.mark.parametrize("stack", [True, False])
def test_the_second_pass_gives_the_textbook_fisher_and_disturbs_nothing(stack):
    model = (
        plain()
        if stack
        else nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    )
    (x, y), learner = blobs(20), Learner(model, "ewc", lr=0.1)
    model[-1].eval()
    learner.fit((x, y), batch_size=5)
    before, modes = weights(model), [module.training for module in model.modules()]
    with pytest.raises(ValueError, match="label 7"):
        learner.end_task((x, np.r_[y[:-1], 7]))
    learner.end_task((x, y))
    assert_same(model, before)
    assert [module.training for module in model.modules()] == modes
    model.eval()
    losses = cross_entropy(model(torch.tensor(x)), torch.tensor(y), reduction="none")
    grads = [torch.autograd.grad(loss, model[0].weight, retain_graph=True)[0] for loss in losses]
    torch.testing.assert_close(
        learner.state["0.weight"]["fisher"], torch.stack(grads).square().mean(0)
    )


@pytest.mark.parametrize("rule", ["ewc", "si"])
def test_one_head_loses_old_classes_as_published(rule, mnist):
    scenario = data.class_incremental(mnist, 5, seed=0)
    result = fit_stream(plain((784, 50, 10)), scenario, rule, lr=0.01, epochs=3)
    assert result.accuracy_matrix[-1, -1] > 0.9
    assert result.accuracy_matrix[-1, :-1].mean() < 0.25 > evaluation.backward_transfer(result)[-1]


def test_continual_backprop_replaces_the_least_useful_mature_unit():
    model = plain((2, 4, 2))
    with torch.no_grad():
        model[0].weight.copy_(torch.tensor([[1.0, 0], [2, 0], [0.1, 0], [3, 0]]))
        model[0].bias.fill_(0.5)
        model[2].weight.copy_(torch.tensor([[1.0, 0.1, 1, 1], [-1, 0.1, 1, 1]]))
    old = weights(model)
    learner = Learner(model, "cbp", lr=0, replacement_rate=0.125, maturity=2, decay=0.5)
    for _ in range(3):
        learner.step([1.0, 0.0], 0)
    # |h| = 1.5, 2.5, 0.6, 3.5 and outgoing sums 2, 0.2, 2, 2, over three halvings.
    torch.testing.assert_close(
        learner.state["0.units"]["utility"], 0.875 * torch.tensor([3, 0.5, 1.2, 7])
    )
    assert_same(model, old)
    learner.step([1.0, 0.0], 0)  # four mature units, for a second step: one replacement is due
    assert (model[0].weight != old["0.weight"]).any(1).tolist() == [False, True, False, False]
    assert model[2].weight[:, 1].tolist() == [0, 0] and model[0].bias.tolist() == [0.5, 0, 0.5, 0.5]
    assert learner.state["0.units"]["age"].tolist() == [4, 0, 4, 4]


def test_continual_backprop_replaces_channels_of_a_convolution():
    model = nn.Sequential(nn.Conv2d(1, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2))
    before = copy.deepcopy(model)
    Learner(model, "cbp", lr=0, replacement_rate=0.34, maturity=0).step(
        torch.ones(2, 1, 3, 3), [0, 1]
    )
    assert differs(model, before)
    assert sorted((model[3].weight.view(2, 3, 4) == 0).sum((0, 2)).tolist()) == [0, 0, 8]


def test_a_deterministic_rule_trains_only_the_means():
    gaussian, (x, y) = models.BayesianMLP([5, 11, 3], bias=True, init="deep", seed=0), blobs()
    sigma, ordinary = gaussian[0].posterior.weight.sigma.clone(), plain()
    result, _ = (fit_stream(model, (x, y), "sgd", lr=0.1) for model in (gaussian, ordinary))
    assert torch.equal(gaussian[0].weight, ordinary[0].weight)
    assert torch.equal(gaussian[0].posterior.weight.sigma, sigma)
    prediction = result.learner.predict(x)
    assert not prediction.epistemic.any() and (prediction.novelty == prediction.total).all()
    fit_stream(gaussian, (x, y), "mesu")
    assert result.learner.predict(x).epistemic.all()
