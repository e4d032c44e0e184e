import signal
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from bayesfly import Learner, data, evaluation, fit_stream, models, predict
from bayesfly.inference.backends.autograd import AutogradBackend
from bayesfly.inference.backends.compiled import CompiledBackend
from bayesfly.inference.training.result import MAX_BINS, History
from tests.helpers import assert_same, blobs, differs, mlp, plain, weights


def test_the_main_call_learns_digits_and_doubts_clothes(mnist, fashion):
    model = models.BayesianMLP([784, 50, 10], seed=0)
    result = fit_stream(model, data.permuted(mnist, 3, seed=0), rule="mesu", N=300000, seed=0)
    assert result.engine == "fused" and result.accuracy_matrix[-1].min() > 0.8
    known = predict(model, data.permuted(mnist, 3, seed=0)[2].test[0])
    assert evaluation.ood_auroc(known.epistemic, predict(model, fashion).epistemic) > 0.85


def test_seeds_decide_and_torchs_own_state_is_left_alone(engine):
    def run(torch_seed, seed):
        model = nn.Sequential(nn.Dropout(), *mlp()) if engine == "autograd" else mlp()
        torch.manual_seed(torch_seed)
        return fit_stream(model, blobs(9), seed=seed, engine=engine).learner.model

    assert not differs(run(1, None), run(1, None)) and differs(run(1, None), run(2, None))
    assert not differs(run(1, 7), run(2, 7)) and differs(run(1, 7), run(2, 8))
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(2).get_state())


def test_step_returns_the_prediction_from_before_learning(engine):
    (x, y), learner = blobs(4), Learner(plain(), lr=1.0, engine=engine)
    before = learner.predict(x).probs
    np.testing.assert_allclose(learner.step(x, y).probs, before, atol=1e-6)
    assert np.abs(learner.predict(x).probs - before).max() > 0.01


def test_the_history_is_predict_then_learn(engine):
    x, y = blobs(30)
    result, stepper = (
        fit_stream(mlp(), (x, y), batch_size=3, seed=0, engine=engine),
        Learner(mlp(), seed=0, engine=engine),
    )
    probs = np.concatenate(
        [stepper.step(x[i : i + 3], y[i : i + 3]).probs for i in range(0, 30, 3)]
    )
    assert result.loss == pytest.approx(evaluation.nll(probs, y), rel=1e-4)
    assert result.accuracy == pytest.approx(evaluation.accuracy(probs, y))
    assert pd.DataFrame(result.records())["step"].tolist() == list(range(1, 11))
    assert result.window_samples == 900_000 and "900,000 samples" in repr(result)


def test_the_history_is_bounded_and_loses_nothing():
    history, scores = History(), np.random.default_rng(0).random((50_000, 2))
    for part in np.split(scores, [1, 2, 900, 1024, 1025, 30_000]):
        history.add(part, 2)
    assert len(history) <= MAX_BINS and history.step[-1] == 50_000
    assert history.loss[3] == pytest.approx(scores[192:256, 0].mean() / 2)


def test_callbacks_come_every_so_many_steps_or_after_each_task(engine):
    scenario, calls = data.Scenario([blobs(10)] * 3), []
    fit_stream(
        mlp(),
        scenario,
        callback=lambda learner: calls.append(learner.steps),
        every=7,
        engine=engine,
    )
    fit_stream(
        mlp(),
        scenario,
        callback=lambda learner: calls.append(learner.steps),
        epochs=2,
        engine=engine,
    )
    assert calls == [7, 14, 21, 28, 20, 40, 60]


@pytest.mark.parametrize(
    ("tasks", "evaluate", "tested"),
    [(20, None, 20), (21, None, 5), (21, "all", 21), (4, 2, 2), (4, 0, 0)],
)
def test_which_tasks_are_tested(tasks, evaluate, tested):
    result = fit_stream(mlp(), data.Scenario([(blobs(2), blobs(3))] * tasks), evaluate=evaluate)
    assert np.flatnonzero(~np.isnan(result.accuracy_matrix[-1])).tolist() == list(
        range(tasks - tested, tasks)
    )


def test_the_accuracy_matrix_holds_test_accuracies():
    x, y = blobs(200)
    scenario = data.Scenario([((x, y), (x, y)), ((x, (y + 1) % 3), (x, (y + 1) % 3))])
    result = fit_stream(plain(), scenario, lr=0.1)
    np.testing.assert_array_equal(result.accuracy_matrix, [[1, np.nan], [0, 1]])
    assert np.mean(evaluation.average_online_accuracy(result)) == pytest.approx(result.accuracy)


@pytest.mark.parametrize("after_blocks", [2, 3, 4, 6])
def test_ctrl_c_inside_a_block_leaves_a_resumable_learner(monkeypatch, engine, after_blocks):
    scenario = data.Scenario([blobs(21, seed=seed) for seed in range(6)])
    whole, stopped = (Learner(mlp(), "si", lr=0.1, c=1.0, engine=engine) for _ in range(2))
    whole.fit(scenario)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    kind, blocks = CompiledBackend if engine == "fused" else AutogradBackend, []
    run = kind.learn

    def interrupted(*arguments, **options):
        blocks.append(run(*arguments, **options))
        if len(blocks) == after_blocks:
            signal.raise_signal(signal.SIGINT)
        return blocks[-1]

    monkeypatch.setattr(kind, "learn", interrupted)
    with pytest.raises(KeyboardInterrupt):
        stopped.fit(scenario)
    assert 0 < stopped.position == stopped.steps < 126
    stopped.fit(scenario, start=stopped.position)
    assert_same(stopped.model, whole.model)
    assert stopped.tasks == 6 and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_error_inside_a_users_module_leaves_the_position_right():
    x = np.arange(40)[:, None] // 30 * 9
    learner = Learner(nn.Sequential(nn.Embedding(2, 3), nn.Flatten()))
    with pytest.raises(IndexError):
        learner.fit((x, np.zeros(40)))
    assert learner.position == learner.steps == 30


def test_a_layer_that_is_grown_by_hand_keeps_its_state():
    model = plain((5, 11, 2))
    learner = Learner(model, "si", lr=0.1)
    learner.fit(data.Scenario([blobs(classes=2)]))
    old = learner.state["2.weight"]["importance"].clone()
    for name, tensor in list(model[2].named_parameters()):
        setattr(model[2], name, nn.Parameter(torch.cat([tensor, 0 * tensor]).detach()))
    assert learner.fit(blobs(200, classes=4)).accuracy > 0.8
    assert old.any() and torch.equal(
        learner.state["2.weight"]["importance"], torch.cat([old, 0 * old])
    )


def test_progress_stays_out_of_logs_unless_asked_for(capsys):
    fit_stream(mlp(), blobs())
    assert capsys.readouterr().err == ""
    fit_stream(mlp(), blobs(), progress=True)
    assert "100%" in capsys.readouterr().err


def test_a_tasks_name_stays_text_in_a_notebook():
    task = data.Task(blobs(), blobs(), name="<b>$5 and $6")
    page = fit_stream(mlp(), data.Scenario([task]))._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page and "$5" not in page


def test_idle_heads_neither_learn_nor_forget():
    model = models.MultiHead(
        nn.Sequential(*mlp((5, 8)), nn.ReLU()), {"a": mlp((8, 3)), "b": mlp((8, 2))}
    )
    learner = Learner(model, N=50)
    learner.fit(blobs(80), task="a")
    first, second = weights(model.heads["a"]), weights(model.heads["b"])
    assert_same(second, mlp((8, 2)))
    result = learner.fit(
        data.Scenario([data.Task(blobs(80, classes=2), blobs(classes=2), head="b")])
    )
    assert_same(model.heads["a"], first)
    assert result.accuracy_matrix[0, 0] > 0.9 and learner.predict(
        blobs()[0], task=0
    ).probs.shape == (60, 3)
    for task, message in ((None, "needs task="), ("c", "no head for task 'c'")):
        with pytest.raises(ValueError, match=message):
            learner.fit(blobs(), task=task)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(3, 2), models.BayesianLinear(7, 3)

    def forward(self, numbers, token):
        return SimpleNamespace(logits=self.out(torch.cat([numbers, self.embed(token)], 1)))


class OneDict(TwoInputs):
    def forward(self, batch):
        return super().forward(batch["numbers"], batch["token"]).logits


def test_dict_and_tuple_inputs_and_logits_objects():
    x, y = blobs(12)
    named = [{"token": t, "numbers": row} for row, t in zip(x, y, strict=True)]
    cases = [
        (TwoInputs, ((x, y), y)),
        (TwoInputs, ({"token": y, "numbers": x}, y)),
        (OneDict, zip(named, y, strict=True)),
        (TwoInputs, DataLoader([((row, t), t) for row, t in zip(x, y, strict=True)], batch_size=2)),
        (TwoInputs, DataLoader([item | {"labels": item["token"]} for item in named], batch_size=2)),
    ]
    trained = []
    for kind, stream in cases:
        torch.manual_seed(0)
        trained.append(fit_stream(kind(), stream, batch_size=2, seed=0).learner.model)
        assert_same(trained[-1], trained[0])
    assert predict(trained[0], (x, y)).probs.shape == (12, 3)


def test_batch_norm_takes_single_samples_and_stays_frozen_when_frozen():
    model = nn.Sequential(nn.BatchNorm1d(5).requires_grad_(False), *mlp((5, 4)), nn.BatchNorm1d(4))
    assert fit_stream(model, blobs(9), batch_size=4, samples=1).steps == 3
    assert (model[0].num_batches_tracked, model[2].num_batches_tracked) == (0, 2) and model[
        0
    ].training


@pytest.mark.parametrize("rule", ["sgd", "ewc", "mesu"])
@pytest.mark.parametrize("activation", [torch.nn.Tanh, torch.nn.ReLU])
def test_it_learns_under_a_users_autocast(rule, activation):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 16), activation(), torch.nn.Linear(16, 3))
    model = models.bayesianize(model) if rule == "mesu" else model
    x, y = blobs(400)
    options = {} if rule == "mesu" else {"lr": 0.1}
    learner = Learner(model, rule, batch_size=8, engine="autograd", **options)
    with torch.autocast("cpu", torch.bfloat16):
        result = learner.fit((x, y))
        labels = learner.predict(x).labels
    assert result.accuracy > 0.7 and (labels == y).mean() > 0.8
