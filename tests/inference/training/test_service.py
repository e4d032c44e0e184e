"""Threads, signals, restarts and torch's wrappers."""

import copy
import signal
import stat
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)
from torch import nn

import bayesfly
from bayesfly import Learner, data, fit_stream, models, predict
from bayesfly.models.heads import registry
from tests.helpers import assert_same, blobs, fly, mlp, weights

X, Y = blobs(400, classes=6)


def network():
    torch.manual_seed(0)
    layers = nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 6)
    return models.bayesianize(nn.Sequential(*layers))


HEADS = {name: {"head": name} for name in registry.HEADS}
MODELS = {name: lambda o=options: fly(classes=6, **o) for name, options in HEADS.items()}
MODELS |= {"stack": lambda: mlp((5, 11, 6)), "network": network}


@pytest.fixture
def restless():
    """Make Python switch threads as often as it can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("options", HEADS.values(), ids=HEADS)
def test_any_mix_of_calls_matches_a_plain_run(options):
    class Calls(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.busy, self.plain = (
                Learner(fly(classes=2, kenyon_cells=60, **options), N=50, seed=1) for _ in range(2)
            )

        def rows(self, start, count):
            return X[start : start + count], Y[start : start + count] % self.plain.model.n_classes

        @rule(start=st.integers(0, 380), count=st.integers(1, 12), singly=st.booleans())
        def learn(self, start, count, singly):
            x, y = self.rows(start, count)
            self.plain.fit((x, y))
            if singly:
                for pair in zip(x, y, strict=True):
                    self.busy.step(*pair)
            else:
                self.busy.fit(zip(x, y, strict=True))

        @rule(start=st.integers(0, 380), count=st.integers(1, 20))
        def predict(self, start, count):
            x, untouched = X[start : start + count], copy.deepcopy(self.plain)
            np.testing.assert_allclose(
                self.busy.predict(x).probs, untouched.predict(x).probs, atol=1e-5
            )

        @rule()
        def grow(self):
            for learner in (self.busy, self.plain):
                learner.model.add_classes(1)

        @rule()
        def restart(self):
            with tempfile.TemporaryDirectory() as folder:
                self.busy.save(Path(folder, "file"))
                self.busy = bayesfly.load(Path(folder, "file"))

        @rule(fault=st.sampled_from([([np.nan] * 5, 0), ([1.0] * 4, 0), ([1.0] * 5, 99)]))
        def refuse(self, fault):
            with pytest.raises(ValueError, match="NaN|features|out of range"):
                self.busy.step(*fault)

        @invariant()
        def they_agree(self):
            assert_same(self.busy.model, self.plain.model)

    run_state_machine_as_test(Calls, settings=settings(max_examples=8, stateful_step_count=20))


@pytest.mark.parametrize("name", MODELS)
def test_every_answer_beside_a_learning_thread_is_that_of_some_step(name, restless):
    serial, shared = (Learner(MODELS[name](), seed=0) for _ in range(2))
    batches = [(X[at : at + 4], Y[at : at + 4]) for at in range(0, 120, 4)]
    answers, done = [serial.predict(X[:20], 3).probs], threading.Event()
    answered = threading.Event()
    for batch in batches:
        serial.step(*batch)
        answers.append(serial.predict(X[:20], 3).probs)

    def ask():
        steps = []
        while not done.is_set():
            gaps = np.abs(shared.predict(X[:20], 3).probs - answers).max(axis=(1, 2))
            assert gaps.min() < 1e-5
            steps.append(gaps.argmin())
            answered.set()
        return steps

    def stream():  # waits now and then, or a busy machine might run no asker in between
        for number, batch in enumerate(batches):
            if number % 5 == 0:
                answered.clear()
                assert answered.wait(30)
            yield batch

    with ThreadPoolExecutor(4) as pool:
        askers = [pool.submit(ask) for _ in range(4)]
        try:
            shared.fit(stream())
        finally:
            done.set()
    seen = [asker.result() for asker in askers]
    assert len({step for steps in seen for step in steps}) > 3  # they did run in between
    assert_same(shared.model, serial.model)


def test_threads_that_only_predict_change_nothing(restless):
    model = fit_stream(network(), (X, Y), batch_size=50).learner.model
    other = nn.Sequential(model, nn.Identity())  # another model, with the same layers
    before, expected = weights(model), predict(model, X[:30], 4, seed=0).probs
    wanted = torch.rand(3000, generator=torch.Generator().manual_seed(5))
    torch.manual_seed(5)
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(predict, m, X[:30], 4, 0) for m in [model, other] * 20]
        drawn = torch.cat([torch.rand(1) for _ in wanted])
    for call in calls:
        np.testing.assert_array_equal(call.result().probs, expected)
    assert_same(model, before)
    assert torch.equal(drawn, wanted) and all(module.training for module in other.modules())


def test_a_model_that_is_random_in_evaluation_repeats_and_spares_torchs_generator():
    class AlwaysDropping(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(x, 0.5, training=True)

    model, state = nn.Sequential(AlwaysDropping(), *mlp()), torch.get_rng_state()
    np.testing.assert_array_equal(predict(model, X).probs, predict(model, X).probs)
    assert torch.equal(torch.get_rng_state(), state)


def test_two_threads_that_learn_take_turns(restless):
    shared, alone = Learner(fly("full", classes=6)), fly("full", classes=6)
    fit_stream(alone, (X, Y))
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda rows: shared.fit(zip(X[rows], Y[rows], strict=True)),
                np.split(np.arange(400), 2),
            )
        )
    assert shared.steps == 400
    np.testing.assert_allclose(
        shared.predict(X).probs, predict(alone, X, seed=shared.seed).probs, atol=1e-5
    )


@pytest.mark.parametrize("source", ["signal", "thread"])
@pytest.mark.parametrize("name", ["stack", "full", "network"])
def test_a_save_at_any_moment_resumes_bit_for_bit(name, source, tmp_path, restless):
    scenario = data.Scenario([(X[at : at + 50], Y[at : at + 50]) for at in range(0, 200, 50)])
    options = {"rule": "si", "lr": 0.1} if name == "stack" else {}
    learner, paths = Learner(MODELS[name](), seed=0, **options), []
    saved, done = threading.Event(), threading.Event()

    def save(*_):
        paths.append(tmp_path / str(len(paths)))
        learner.save(paths[-1])
        saved.set()

    def pester():
        while not done.wait(0.002) and len(paths) < 6:
            if learner.steps > 25 * len(paths):
                saved.clear()
                if source == "thread":
                    save()
                else:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
                saved.wait(30)

    before, thread = signal.signal(signal.SIGTERM, save), threading.Thread(target=pester)
    thread.start()
    try:
        learner.fit(scenario, batch_size=2, callback=lambda _: done.wait(0.002), every=3)
        assert signal.getsignal(signal.SIGTERM) is save
    finally:
        done.set()
        thread.join()
        signal.signal(signal.SIGTERM, before)
    assert len(paths) > 1
    for path in paths:
        resumed = bayesfly.load(path)
        resumed.fit(scenario, start=resumed.position, batch_size=2)
        assert_same(resumed.model, learner.model)
        assert_same(resumed.state, learner.state)


def test_a_handler_waits_for_the_step_that_a_signal_falls_into(tmp_path):
    def stop(*_):
        learner.save(tmp_path / "file")
        sys.exit()

    learner, whole = (Learner(network(), batch_size=4, seed=0) for _ in range(2))
    hook = learner.model[0].register_forward_hook(
        lambda *_: signal.raise_signal(signal.SIGTERM) if learner.steps == 7 else None
    )
    before = signal.signal(signal.SIGTERM, stop)
    try:
        with pytest.raises(SystemExit):
            learner.fit((X, Y))
    finally:
        signal.signal(signal.SIGTERM, before)
        hook.remove()
    resumed = bayesfly.load(tmp_path / "file", network())
    assert 7 < resumed.steps == resumed.position / 4 < 100
    resumed.fit((X, Y), start=resumed.position)
    whole.fit((X, Y))
    assert_same(resumed.model, whole.model)


def test_saving_over_a_file_keeps_its_mode(tmp_path):
    (path := tmp_path / "file").touch(0o600)
    Learner(mlp()).save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and path.stat().st_size


@pytest.mark.parametrize(
    ("head", "other"),
    [(head, {"coding_level": 0.3}) for head in registry.HEADS]
    + [(head, {"prior": 0.77}) for head in ("mean-field", "full", "dirichlet")],
    ids=str,
)
def test_loading_into_a_model_with_other_settings_is_refused_by_name(head, other, tmp_path):
    Learner(fly(head)).save(tmp_path / "file")
    model = fly(head, seed=1, **other)
    before = weights(model)
    with pytest.raises(ValueError, match=f"the {next(iter(other))} .* in the file"):
        bayesfly.load(tmp_path / "file", model)
    assert_same(model, before)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = mlp((5, 6))

    def forward(self, left, right):
        return self.out(left + right)


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    "wrap", [nn.parallel.DistributedDataParallel, nn.DataParallel, torch.compile]
)
def test_a_model_in_one_of_torchs_wrappers_is_the_bare_model(wrap, process_group, tmp_path):
    for build, x in ((MODELS["mean-field"], X), (TwoInputs, {"right": X, "left": X})):
        bare, inner = build(), build()
        wrapped = wrap(inner)
        fit_stream(bare, (x, Y), batch_size=20, seed=0)
        learner = fit_stream(wrapped, (x, Y), batch_size=20, seed=0).learner
        np.testing.assert_array_equal(predict(wrapped, x).probs, predict(bare, x).probs)
        learner.save(tmp_path / "file")
        assert_same(bayesfly.load(tmp_path / "file", build()).model, bare)
        assert learner.model is wrapped is bayesfly.load(tmp_path / "file", wrapped).model
