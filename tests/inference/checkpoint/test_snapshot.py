import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import bayesfly
from bayesfly import Learner, data, models
from bayesfly.inference import SGD
from bayesfly.inference.checkpoint import container
from tests.helpers import HEADS, ROOT, RULES, assert_same, blobs, fly, mlp, plain, python, weights

X, Y = blobs(100)
SCENARIO = data.Scenario([(X[i : i + 25], Y[i : i + 25]) for i in range(0, 100, 25)])


def learners():
    found = {
        rule: Learner(mlp(), rule, seed=1, batch_size=1, **options)
        for rule, options in RULES.items()
    }
    found |= {head: Learner(fly(head), N=50, seed=1) for head in HEADS}
    found["si over adam"] = Learner(plain(), "si", optimizer="adam", c=1.0, seed=1)
    found["regression"] = Learner(mlp((5, 4, 1)), likelihood="gaussian", seed=1)
    found["float64"] = Learner(mlp().double(), seed=1)
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6).eval(), nn.Dropout(0.2), nn.Tanh())
    heads = models.MultiHead(body, [nn.Linear(6, 3) for _ in range(4)])
    found["heads"] = Learner(models.bayesianize(heads), N=3000, samples=2, seed=1)
    return found


def resume(folder):
    for name in learners():
        learner = bayesfly.load(f"{folder}/{name}")
        learner.fit(SCENARIO, start=learner.position)
        learner.save(f"{folder}/{name}")


def test_resuming_in_a_new_process_is_bit_for_bit(tmp_path):
    whole = learners()
    for name, learner in whole.items():

        def save(learner, name=name):
            if learner.steps == 37:
                learner.save(tmp_path / name)

        learner.fit(SCENARIO, callback=save, every=37)
    python(
        "-c",
        f"from tests.inference.checkpoint.test_snapshot import resume; resume({str(tmp_path)!r})",
    )
    for name, learner in whole.items():
        resumed, task = bayesfly.load(tmp_path / name), 0 if name == "heads" else None
        assert_same(resumed.model, learner.model)
        assert_same(resumed.state, learner.state)
        assert (resumed.steps, resumed.tasks, resumed.rule) == (100, 4, learner.rule)
        np.testing.assert_array_equal(
            resumed.predict(X, task=task).total, learner.predict(X, task=task).total
        )


@given(st.integers(1, 39), st.sampled_from(HEADS), st.sampled_from([0.5, 20, 3000]))
def test_any_save_point_resumes_exactly(tmp_path_factory, point, head, window):
    whole, cut = (Learner(fly(head, kenyon_cells=60), N=window, seed=1) for _ in range(2))
    whole.fit((X[:40], Y[:40]))
    cut.fit((X[:point], Y[:point]))
    path = tmp_path_factory.mktemp("point") / "file"
    cut.save(path)
    cut = bayesfly.load(path)
    cut.fit((X[:40], Y[:40]), start=point)
    assert_same(cut.model, whole.model)


@pytest.fixture
def saved(tmp_path):
    learner = Learner(mlp(), "ewc")
    learner.fit((X, Y))
    learner.save(tmp_path / "run", extra={"offset": np.int64(3)})
    return tmp_path / "run"


def test_the_file_is_plain_safetensors_and_the_load_owns_its_memory(saved):
    learner, tensors = bayesfly.load(saved), safetensors.torch.load(saved.read_bytes())
    saved.write_bytes(b"")
    assert torch.equal(learner.model[0].weight, tensors["model/0.posterior.weight.mu"])
    assert learner.extra == {"offset": 3}


def test_own_architectures_and_rules_are_passed_in(tmp_path):
    class Own(SGD):
        pass

    def build():
        model = nn.Sequential(nn.Linear(5, 5), nn.Softsign(), nn.Linear(5, 5))
        model[0].weight = model[2].weight = nn.Parameter(torch.randn(5, 5).T)
        return model

    learner = Learner(build(), Own(lr=0.1))
    learner.fit((X, Y))
    learner.save(path := tmp_path / "own")
    for options, message in (({"rule": Own()}, "model="), ({"model": build()}, "rule=")):
        with pytest.raises(ValueError, match=message):
            bayesfly.load(path, **options)
    wrong = nn.Sequential(nn.Linear(5, 5), nn.Softsign(), nn.Linear(5, 4))
    before = weights(wrong)
    with pytest.raises(ValueError, match=r"2.bias is \(5,\) in the file and \(4,\)"):
        bayesfly.load(path, wrong, rule=Own())
    assert_same(wrong, before)
    assert_same(bayesfly.load(path, build(), rule=Own(lr=0.1)).model, learner.model)


def test_truncated_and_flipped_files_are_refused(saved):
    good, rng = saved.read_bytes(), np.random.default_rng(0)
    damaged = [good[:size] for size in (0, 5, 8, 100, len(good) - 1)] + [
        good + b"\0",
        b"\x80\x04pickle",
    ]
    for place in [*range(200), *rng.integers(len(good), size=500)]:
        damaged.append(
            good[:place] + bytes([good[place] ^ 1 << rng.integers(8)]) + good[place + 1 :]
        )
    for content in damaged:
        saved.write_bytes(content)
        with pytest.raises(container.CheckpointError, match="damaged"):
            bayesfly.load(saved)


def test_a_newer_format_is_refused(saved):
    saved.write_bytes(saved.read_bytes().replace(b'"version":"4"', b'"version":"5"'))
    with pytest.raises(ValueError, match="newer format version 5.*Upgrade"):
        bayesfly.load(saved)


@pytest.mark.parametrize("size", ["kenyon_cells", "n_classes", "in_features"])
def test_sizes_that_the_header_only_claims_are_refused(tmp_path, size):
    Learner(fly("full")).save(path := tmp_path / "file")
    contents, tensors, _ = container.read(path)
    part = contents["architecture"]["children"]["expansion" if size == "in_features" else "head"]
    part["arguments"][size] = 20_000 if size == "kenyon_cells" else 10**11
    container.write(path, contents, tensors)
    with pytest.raises(ValueError, match="claims a model of"):
        bayesfly.load(path)


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        ("settings", "engine", "steam"),
        ("settings", "samples", 0),
        ("budget", "share", 2),
        ("replay", "seen", -1),
        ("rule", "name", "none"),
        ("records", "", None),
    ],
)
def test_a_file_that_is_refused_leaves_the_users_model_alone(samples, tmp_path, part, key, value):
    contents, tensors, _ = container.read(samples[0])
    contents[part][key] = value
    container.write(tmp_path / "forged", contents, tensors)
    model = fly()
    with pytest.raises(ValueError, match="damaged"):
        bayesfly.load(tmp_path / "forged", model)
    assert_same(model, fly())


@pytest.mark.parametrize("key", ["_extra_state", "0.posterior.weight._extra_state"])
def test_a_state_dict_without_the_steps_or_a_gaussians_flags_lacks_a_key(key):
    state = weights(mlp())
    del state[key]
    assert mlp().load_state_dict(state, strict=False) == ([key], [])


def test_a_subclass_of_a_network_keeps_its_own_extra_state():
    class Noted(models.BayesianMLP):
        def get_extra_state(self):
            return {"note": self.note}

        def set_extra_state(self, state):
            self.note = state["note"]

    first, second = Noted([5, 3]), Noted([5, 3])
    first.note = "kept"
    second.load_state_dict(first.state_dict())
    assert second.note == "kept"


def test_a_failed_save_leaves_the_previous_checkpoint(saved, monkeypatch):
    good, learner = saved.read_bytes(), Learner(mlp())
    with pytest.raises(TypeError, match="only JSON"):
        learner.save(saved, extra=object())

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        learner.save(saved)
    assert saved.read_bytes() == good and list(saved.parent.iterdir()) == [saved]


def test_a_kill_during_a_save_leaves_the_previous_checkpoint(saved):
    script = "import os, sys, bayesfly; os.fsync = lambda file: os._exit(42)\n"
    script += "bayesfly.load(sys.argv[1]).save(sys.argv[1], 'new')"
    assert subprocess.run([sys.executable, "-c", script, saved], cwd=ROOT).returncode == 42
    assert len(list(saved.parent.glob(".*.partial"))) == 1
    assert bayesfly.load(saved).extra == {"offset": 3}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """The files of a learner and of an estimator, with as many parts as they can have."""
    learner = Learner(fly(), "si", replay="gaussian", budget=0.5, seed=0)
    learner.fit((X, Y))
    estimator = bayesfly.FlyClassifier(kenyon_cells=40, random_state=0).fit(X, Y)
    paths = [tmp_path_factory.mktemp("samples") / name for name in ("learner", "estimator")]
    learner.save(paths[0])
    estimator.save(paths[1])
    return paths


@settings(max_examples=150)
@given(st.data(), st.sampled_from([None, -1, 0, 10**13, 1.5, "text", [], {}, [10**9, 10**9], True]))
def test_a_forged_header_with_a_valid_checksum_loads_or_is_refused(
    tmp_path_factory, samples, choices, value
):
    contents, tensors, _ = container.read(samples[choices.draw(st.integers(0, 1))])
    node, key = contents, choices.draw(st.sampled_from(sorted(contents)))
    while isinstance(node[key], dict) and node[key] and choices.draw(st.integers(0, 9)):
        node, key = node[key], choices.draw(st.sampled_from(sorted(node[key])))
    node[key] = value
    container.write(path := tmp_path_factory.mktemp("forged") / "file", contents, tensors)
    try:
        assert hasattr(bayesfly.load(path), "predict")
    except container.CheckpointError as error:
        assert "allocate" not in str(error) and "MemoryError" not in str(error)
