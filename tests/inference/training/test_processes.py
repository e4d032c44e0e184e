"""What a process around the package may do to it."""

import os
import runpy
import shutil
import sys
from multiprocessing.reduction import ForkingPickler

import numba
import numpy as np
import pytest

from bayesfly import Learner
from tests.helpers import ROOT, blobs, fly, mlp, python

X, Y = blobs(200)


@pytest.mark.parametrize("kind", ["mlp", "mean-field", "dirichlet", "full", "adaptive"])
def test_a_model_learns_on_after_torch_has_moved_it_for_a_pool(kind):
    """Handing a tensor to another process moves its storage into shared memory."""
    found = []
    for handed in (False, True):
        learner = Learner(mlp() if kind == "mlp" else fly(kind), seed=0)
        for index, sample in enumerate(zip(X, Y, strict=True)):
            learner.step(*sample)
            if index == 100:
                learner.predict(X[:1])
                if handed:
                    ForkingPickler.dumps(learner.model)
        found.append(learner.predict(X).probs)
    np.testing.assert_array_equal(*found)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_handler_from_c_survives_a_fit_of_a_zipped_package(tmp_path):
    """Two faults share one interpreter, which takes seconds to start."""
    archive = shutil.make_archive(tmp_path / "package", "zip", ROOT, "bayesfly")
    program = """
import faulthandler, os, signal, bayesfly
signal.signal(signal.SIGUSR1, lambda *_: print("python's handler"))
faulthandler.register(signal.SIGUSR1, open("dump", "w"))
model = bayesfly.models.BayesianMLP([5, 11, 3], bias=True)
bayesfly.fit_stream(model, ([[0.5] * 5] * 9, [0] * 9), progress=False)
os.kill(os.getpid(), signal.SIGUSR1)
print(bayesfly.__file__)
"""
    printed = python("-c", program, cwd=tmp_path, env=os.environ | {"PYTHONPATH": archive})
    assert printed.startswith(archive) and "most recent call" in (tmp_path / "dump").read_text()


def test_numba_without_its_compiler_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(RuntimeError, match="unset NUMBA_DISABLE_JIT"):
        runpy.run_path(ROOT / "bayesfly/kernels/compiler/jit.py")
