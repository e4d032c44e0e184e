"""What files and pickles hold, what saving costs, and what comes back."""

import os
import pickle
import platform
import stat

import joblib
import numpy as np
import pytest
import safetensors.torch
import torch

import bayesfly
from bayesfly import Learner, models
from bayesfly.inference.checkpoint import container, files
from examples.own_head import ClassGaussians
from tests.helpers import assert_same, blobs, fly, mlp, python

X, Y = blobs(250)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def rows_in(data, rows):
    return sum(any(row.astype(kind).tobytes() in data for kind in ("f4", "f8")) for row in rows)


@pytest.mark.parametrize("head", [None, "mean-field", "full", "dirichlet", "adaptive"])
@pytest.mark.parametrize("by_row", [False, True])
def test_neither_a_pickle_nor_a_file_holds_a_row(head, by_row, path):
    learner = Learner(mlp() if head is None else fly(head), seed=0)
    learner.fit(zip(X, Y, strict=True) if by_row else (X, Y))
    learner.save(path)
    assert rows_in(pickle.dumps(learner), X) == rows_in(path.read_bytes(), X) == 0


def test_a_pickled_learner_still_warns_of_a_bad_scale():
    learner = Learner(torch.nn.Sequential(*mlp()), seed=0)
    learner.fit((X[:20], Y[:20]))
    with pytest.warns(UserWarning, match="root mean square"):
        pickle.loads(pickle.dumps(learner)).fit((1000 * X, Y))


def test_gaussian_replay_holds_the_row_of_a_class_of_one_as_documented_and_no_other():
    learner, y = Learner(mlp((5, 11, 4)), replay="gaussian", seed=0), np.append(Y[:-1], 3)
    learner.fit((X, y))
    memory = pickle.dumps(learner.replay.memory)
    assert (rows_in(memory, X[:-1]), rows_in(memory, X[-1:])) == (0, 1)


MEASURE = """
import ctypes, sys, bayesfly
from bayesfly import models

def memory(key):
    return next(1024 * int(s.split()[1]) for s in open("/proc/self/status") if s.startswith(key))

# The full head is first, since calloc touches its zeros only where it reuses freed memory.
for build in (
    lambda n: models.FlyModel(5, 2, head="full", kenyon_cells=2 * n),
    lambda n: models.BayesianMLP([n, n, n, n, 2]),
    lambda n: models.FlyModel(5, n, kenyon_cells=2 * n),
):
    bayesfly.Learner(build(10)).save(sys.argv[1])
    learner = bayesfly.Learner(model := build(1500))
    size = sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would hide a copy
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = memory("VmRSS")
    learner.save(sys.argv[1])
    print((memory("VmHWM") - before) / size)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="measures memory as Linux does")
def test_saving_adds_less_than_half_of_the_models_memory(path):
    added = [float(share) for share in python("-c", MEASURE, path).split()]
    assert len(added) == 3 and max(added) < 0.5


def test_the_safetensors_library_reads_every_kind_of_tensor_as_it_was_written(path):
    wide = torch.randn(700, 900)
    kinds = (torch.bool, torch.uint8, torch.bfloat16, torch.half, torch.long, torch.double)
    tensors = {str(kind): torch.arange(3).to(kind) for kind in kinds}
    tensors |= {"wide": wide, "tied": wide, "transposed": wide.T, "column": wide[:1, 3]}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3), "größe": torch.ones(3, 0)}
    container.write(path, {"kind": "é"}, tensors)
    assert container.read(path)[0] == {"kind": "é"}
    assert_same(safetensors.torch.load_file(path), tensors)


@pytest.mark.skipif(os.name != "posix", reason="Windows cannot flush a folder")
def test_the_file_is_flushed_before_the_rename_and_the_folder_after_it(path, monkeypatch):
    flushed = []

    def flush(descriptor):
        flushed.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), path.exists()))

    monkeypatch.setattr(os, "fsync", flush)
    Learner(mlp()).save(path)
    assert flushed == [(False, False), (True, True)]


def test_a_refused_rename_is_tried_again_but_not_for_ever(path, monkeypatch):
    replace, refusals = os.replace, [2]

    def busy(source, target):
        refusals[0] -= 1
        if refusals[0] >= 0:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", busy)
    monkeypatch.setattr(files.time, "sleep", lambda seconds: None)
    Learner(mlp()).save(path, extra="first")
    refusals[0] = 100
    with pytest.raises(PermissionError):
        Learner(mlp()).save(path, extra="second")
    assert bayesfly.load(path).extra == "first" and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["a" * 255, "模" * 85], ids=["ascii", "three bytes each"])
def test_a_name_may_be_as_long_as_the_system_allows(name, tmp_path):
    Learner(mlp()).save(tmp_path / name, extra=1)
    assert bayesfly.load(tmp_path / name).extra == 1


def test_the_latest_extra_is_kept_by_later_saves(path):
    def saved(learner, **options):
        learner.fit((X[:10], Y[:10]))
        learner.save(path, **options)
        return bayesfly.load(path)

    loaded = saved(Learner(mlp()), extra={"offset": 1})
    assert saved(loaded).extra == {"offset": 1}
    assert saved(loaded, extra=0).extra == 0
    with pytest.raises(TypeError, match="only JSON"):
        loaded.save(path, extra=object())
    assert saved(loaded).extra == 0


@pytest.mark.parametrize("replay", ["reservoir", "der++", "gaussian"])
def test_a_replay_goes_on_from_a_read_only_memory_map(replay, path):
    learner = Learner(mlp(), replay=replay, seed=0)
    learner.fit((X[:100], Y[:100]))
    joblib.dump((learner, X[100:], Y[100:]), path)
    mapped, *rest = joblib.load(path, mmap_mode="r")
    mapped.fit(tuple(rest))
    learner.fit((X[100:], Y[100:]))
    assert_same(mapped.model, learner.model)


class Verbose(Learner):
    pass


def test_a_subclass_loads_as_itself_or_is_refused(path):
    (learner := Verbose(mlp())).save(path)
    assert type(bayesfly.load(path)) is Verbose
    learner.log = []
    with pytest.raises(TypeError, match=r"lose the attributes \['log'\] of Verbose"):
        learner.save(path)


def test_a_subclass_is_found_in_another_module_and_asked_for_if_it_is_nowhere(path):
    Learner(mlp()).save(path)
    contents, tensors, _ = container.read(path)
    for name in ("Verbose", "Absent"):
        subclass = {"module": "__main__", "name": name}
        container.write(path.with_name(name), contents | {"subclass": subclass}, tensors)
    assert type(bayesfly.load(path.with_name("Verbose"))) is Verbose
    model = mlp(seed=1)
    with pytest.raises(ValueError, match="your own Learner, Absent from the module __main__"):
        bayesfly.load(path.with_name("Absent"), model)
    assert_same(model, mlp(seed=1))


class Squared(ClassGaussians):
    def __init__(self, kenyon_cells, n_classes, spread=0.4):
        super().__init__(kenyon_cells, n_classes, spread**2)


class Renamed(ClassGaussians):
    def __init__(self, kenyon_cells, n_classes, width=0.4):
        super().__init__(kenyon_cells, n_classes, width)


@pytest.mark.parametrize("kind", [ClassGaussians, Squared, Renamed])
def test_an_own_head_is_built_again_only_if_its_arguments_are_known(kind, path):
    def build():
        return models.FlyModel(5, 3, head=kind(70, 3, 0.7), seed=0)

    (learner := Learner(build())).fit((X, Y))
    learner.save(path)
    if kind is not ClassGaussians:
        with pytest.raises(ValueError, match="model="):
            bayesfly.load(path)
    loaded = bayesfly.load(path, None if kind is ClassGaussians else build())
    assert type(loaded.model.head) is kind
    assert np.array_equal(loaded.predict(X).probs, learner.predict(X).probs)
