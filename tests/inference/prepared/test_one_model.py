"""A model is the same function in training, in prediction and in its checkpoint."""

import gc
import io
import weakref
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from torch import nn

import bayesfly
from bayesfly import Learner, fit_stream, models, predict
from bayesfly.inference import MESU, Rule
from bayesfly.inference.rules import sqrt, where
from bayesfly.models import codes
from tests.helpers import HEADS, assert_same, blobs, fly, mlp, plain

X, Y = blobs(150)
OPTIONS = [{"head": head} for head in HEADS]
each_head = pytest.mark.parametrize("options", OPTIONS, ids=str)


class Negating(models.FlyModel):
    def forward(self, x):
        return super().forward(-x)


class Around(nn.Module):
    def __init__(self, inner, after=lambda outputs: outputs):
        super().__init__()
        self.inner, self.after = inner, after

    def forward(self, x):
        return self.after(self.inner(x))


@each_head
def test_a_subclass_is_its_own_forward_everywhere(options):
    model = Negating(5, 3, kenyon_cells=200, seed=0, **options)
    fit_stream(model, (X, Y), seed=0)
    assert np.mean(predict(model, X).labels == Y) > 0.95
    assert np.mean(model.eval()(torch.tensor(X)).argmax(1).numpy() == Y) > 0.95


@pytest.mark.parametrize("wrap", [lambda m: nn.Sequential(nn.Identity(), m), Around])
@pytest.mark.parametrize("options", OPTIONS[1:], ids=str)
def test_a_wrapped_model_is_the_bare_one(options, wrap):
    bare, inner = fly(**options), fly(**options)
    wrapped = wrap(inner)
    for model in (bare, wrapped):
        fit_stream(model, (X, Y), seed=0)
    assert_same(inner, bare)
    for field in ("probs", "epistemic", "novelty"):
        np.testing.assert_array_equal(*(getattr(predict(m, X), field) for m in (wrapped, bare)))


def test_what_follows_a_closed_form_head_is_applied_or_refused():
    bare, softened = fly("full"), Around(fly("full"), lambda outputs: outputs / 5)
    for model in (bare, softened):
        fit_stream(model, (X, Y))
    sharp, soft = predict(bare, X), predict(softened, X)
    assert soft.total.mean() > 2 * sharp.total.mean() and (soft.labels == sharp.labels).all()
    with pytest.raises(ValueError, match="changes its head's output"):
        fit_stream(Around(fly("full"), torch.neg), (X, Y))
    with pytest.raises(ValueError, match="changes the code"):
        fit_stream(nn.Sequential(bare.expansion, nn.Tanh(), bare.head), (X, Y))
    with pytest.raises(ValueError, match="only head"):
        fit_stream(models.MultiHead(nn.Identity(), [fly("full"), fly("full")]), (X, Y), task=0)
    with pytest.warns(UserWarning, match="layers before it stay as they are"):
        Learner(nn.Sequential(nn.Linear(5, 5), fly("full")))


def replace_expansion(model):
    model.expansion = models.FlyExpansion(5, 200, 3, 0.3, seed=4)


@pytest.mark.parametrize(
    "change",
    [
        replace_expansion,
        lambda model: setattr(model.head, "balanced", True),
        lambda model: setattr(model.head, "prior", 7.0),
        lambda model: setattr(model.expansion, "active_cells", 50),
        lambda model: setattr(model.expansion, "unit_length", False),
        lambda model: setattr(model, "head", fly("dirichlet").head),
    ],
)
def test_a_model_that_was_changed_by_hand_is_saved_as_it_is(change, tmp_path):
    model, rows = fly("full"), np.flatnonzero((Y > 0) | (np.arange(150) < 20))
    change(model)
    fit_stream(model, (X[rows], Y[rows])).learner.save(tmp_path / "file")
    loaded = bayesfly.load(tmp_path / "file").model
    np.testing.assert_array_equal(predict(loaded, X).probs, predict(model, X).probs)


def test_a_fly_model_made_deterministic_saves_and_loads(tmp_path):
    model = models.to_deterministic(fit_stream(fly(), (X, Y)).learner.model)
    fit_stream(model, (X, Y)).learner.save(tmp_path / "file")
    loaded = bayesfly.load(tmp_path / "file").model
    np.testing.assert_array_equal(predict(loaded, X).probs, predict(model, X).probs)


def test_a_model_with_a_tensor_of_its_own_asks_to_be_passed_back(tmp_path):
    model = mlp()
    model.register_buffer("threshold", torch.ones(2))
    Learner(model).save(tmp_path / "file")
    with pytest.raises(ValueError, match="pass it as model="):
        bayesfly.load(tmp_path / "file")
    assert bayesfly.load(tmp_path / "file", model).model is model


@pytest.mark.parametrize("build", [mlp, fly])
def test_column_names_travel_in_the_state_dict(build):
    def through_torch(state):
        torch.save(state, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    def through_safetensors(state):
        return safetensors.torch.load(safetensors.torch.save(state))

    for names, carry in ((list("abcdé"), through_safetensors), (range(5), through_torch)):
        frame, model, twin = pd.DataFrame(X, columns=names), build(), build()
        fit_stream(model, (frame, Y))
        twin.load_state_dict(carry(model.state_dict()))
        np.testing.assert_array_equal(
            predict(twin, frame.iloc[:, ::-1]).probs, predict(model, X).probs
        )


@each_head
def test_inference_mode_is_no_obstacle(options, tmp_path):
    learner = fit_stream(fly(**options), (X, Y), seed=0).learner
    learner.save(tmp_path / "file")
    with torch.inference_mode():
        built, loaded = fly(**options), bayesfly.load(tmp_path / "file")
        built.load_state_dict(learner.model.state_dict())
        cast = bayesfly.load(tmp_path / "file").model.double().float()
        inside = loaded.predict(X).probs
    for probs in (inside, *(predict(m, X, seed=0).probs for m in (built, loaded.model, cast))):
        np.testing.assert_allclose(probs, learner.predict(X).probs, atol=1e-6)
    assert loaded.fit((X, Y)).steps == 150


def test_each_run_keeps_its_own_position():
    seen = []

    def rehearse(learner):
        learner.fit((X[:20], Y[:20]))
        seen.append(learner.position)

    learner = Learner(mlp())
    assert learner.fit((X[:100], Y[:100]), callback=rehearse, every=50).samples == 100
    assert seen == [50, 80] and learner.position == 100


@pytest.mark.parametrize("steps", [0, 50])
def test_building_another_learner_disturbs_nothing(steps, engine):
    disturbed, alone = (Learner(mlp(), seed=0, engine=engine) for _ in range(2))
    for learner in (disturbed, alone):
        for row in range(steps):
            learner.step(X[row], Y[row])
    Learner(disturbed.model, "sgd", likelihood="gaussian", noise=0.1)
    np.testing.assert_array_equal(disturbed.predict(X).probs, alone.predict(X).probs)
    for learner in (disturbed, alone):
        learner.fit((X, Y))
    assert_same(disturbed.model, alone.model)


FORMULAS = {
    "powers": lambda p: 0.9**p.count + p.count**-1 + p.count**0 + p.count**p.grad + 2**p.batch_size,
    "division": lambda p: p.count // 2 + 7 // p.count + p.count % 3 + (-p.count) % 3 + 5 % p.count,
    "conditions": lambda p: (p.count > 2) * 2.0 + 3 * (p.count < 4) + (p.count > 1) * p.count,
    "logic": lambda p: where(~(p.count > 2) | (p.count == 5) & True, +p.count, sqrt(p.count)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_all_arithmetic_works_in_a_fusable_rule(name):
    @dataclass(frozen=True)
    class Counting(Rule):
        slots = ("count", "total")
        fusable = True

        def start(self, p):
            return {"count": 1}

        def update(self, p):
            return {"count": p.count + 1, "total": p.total + FORMULAS[name](p)}

    fused, autograd = (Learner(plain(), Counting(), engine=e) for e in ("fused", "autograd"))
    for learner in (fused, autograd):
        learner.fit((X[:6], Y[:6]))
    assert_same(fused.state, autograd.state, 1e-4)
    assert fused.state["0.weight"]["total"].min() > 6


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("sampling", ["local", "weights"])
def test_a_bayesian_rule_gets_the_squared_gradients_of_its_means(batch, sampling):
    @dataclass(frozen=True, kw_only=True)
    class Gathering(MESU):
        slots = ("fisher",)
        needs_fisher = True

        def update(self, p):
            return {"fisher": p.grad_squared}

    model, x, y = mlp(sampling=sampling), torch.tensor(X[:batch]), torch.tensor(Y[:batch])
    for gaussian in models.gaussians(model).values():
        gaussian.sigma.data.fill_(1e-7)
    learner = Learner(model, Gathering(N=np.inf))
    learner.step(x, y)
    losses = nn.functional.cross_entropy(model.eval()(x), y, reduction="none")
    for name, gaussian in models.gaussians(model).items():
        grads = [torch.autograd.grad(loss, gaussian.mu, retain_graph=True)[0] for loss in losses]
        expected = torch.stack(grads).square().mean(0)
        torch.testing.assert_close(learner.state[name]["fisher"], expected, rtol=1e-3, atol=1e-7)


@each_head
def test_a_row_that_is_predicted_and_then_learned_is_encoded_once(options, monkeypatch):
    learner, calls, encode = Learner(fly(**options)), [], codes.Encoder.encode
    learner.fit((X[:20], Y[:20]))
    monkeypatch.setattr(codes.Encoder, "encode", lambda *a, **k: calls.append(1) or encode(*a, **k))
    learner.predict(X[20])
    learner.step(X[20], Y[20])
    assert len(calls) == 1


@pytest.mark.parametrize("build", [mlp, lambda: fly("full"), lambda: Around(mlp())])
def test_a_model_that_has_been_used_is_freed_without_the_collector(build):
    model = build()
    fit_stream(model, (X[:5], Y[:5]))  # compiling leaves cycles of its own behind
    model = build()
    gc.disable()
    try:
        predict(model, X)
        gone = weakref.ref(model)
        del model
        assert gone() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("error")
def test_training_on_the_rows_that_were_adapted_to_gives_no_warning():
    rng = np.random.default_rng(0)
    rare = (rng.random((2000, 20)) < 0.001) * rng.lognormal(size=(2000, 20))
    for x in (rare, np.exp(4 * rng.standard_normal((2000, 20)))):
        model = models.FlyModel(20, 2, kenyon_cells=100).adapt(x)
        assert fit_stream(model, (x, np.arange(2000) % 2)).steps == 2000
    with pytest.warns(UserWarning, match="After adapt"):
        fit_stream(fly().adapt(X), (1000 * X, Y))


@pytest.mark.parametrize("rule", ["mesu", "si"])
@pytest.mark.parametrize("make", [mlp, fly])
def test_single_rows_give_the_results_of_a_block(make, rule):
    x, y = blobs(500)
    whole, stepped, listed, live = (Learner(make(), rule, seed=0) for _ in range(4))
    loss = whole.fit((x, y)).loss
    buffer, found, expected = np.empty(5), [], []
    for row, label in zip(x, y, strict=True):
        buffer[:] = row
        found.append(stepped.step(buffer, label))
        before = listed.step(row.tolist(), label)
        expected.append([before.probs[:, 0], before.novelty, before.ood_score])
    assert live.fit(zip(x, y, strict=True)).loss == pytest.approx(loss) and live.position == 500
    # These scores are read long after their steps.
    answers = [[p.probs[:, 0], p.novelty, p.ood_score] for p in found]
    np.testing.assert_array_equal(answers, expected)
    for learner in (stepped, live):
        assert learner._state.task_samples == whole._state.task_samples
        assert_same(learner.model, whole.model)
        with pytest.raises(ValueError, match="NaN in feature 0"):
            learner.step(np.full(5, np.nan), 0)
        with pytest.raises(ValueError, match="label 3"):
            learner.step(x[0], 3)
