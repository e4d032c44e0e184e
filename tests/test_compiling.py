import os

import pytest
import torch

from bayesfly import __main__ as command
from bayesfly.compiling import compile_kernels
from bayesfly.kernels.compiler import jit
from tests.helpers import python

# Other sizes and options than those that the kernels were compiled on.
SERVICE = """
import numba.core.event as event, numpy as np, pandas, bayesfly
from bayesfly import models
x, y = np.random.default_rng(0).standard_normal((300, 150)), np.arange(300) % 3
with event.install_recorder("numba:compile") as compiled:
    bayesfly.fit_stream(models.BayesianMLP([150, 9, 1]), (x, x[:, 0]), likelihood="gaussian")
    network = models.BayesianMLP([150, 30, 9, 3], bias=True)
    heads = ("mean-field", "full", "dirichlet")
    for model in (network, *(models.FlyModel(150, 3, head=h, kenyon_cells=900) for h in heads)):
        learner = bayesfly.Learner(model, N=5000)
        learner.fit((x, y))
        learner.predict(x[0]), learner.step(x[0], y[0]), learner.predict(x)
    table = pandas.DataFrame({"a": x[:, 0], "b": np.where(x[:, 1] > 0, "u", "v"), "c": y})
    for estimator in (bayesfly.FlyClassifier(), bayesfly.FlyRegressor()):
        estimator.fit(table, y, sample_weight=1 + y).predict(table)
        estimator.learn_one({"a": 0.5, "b": "new", "c": 1}, 2)
        estimator.predict_one({"a": 0.1, "b": "new", "c": 0})
print(*{e.data["dispatcher"].py_func.__qualname__ for _, e in compiled.buffer})
"""


def test_after_the_command_a_new_process_compiles_nothing(capsys):
    state = torch.get_rng_state()
    command.main(["--compile", "mesu"])
    assert str(jit.cache_folder()) in capsys.readouterr().out
    assert torch.equal(torch.get_rng_state(), state)
    assert python("-c", SERVICE).split() == []


def test_it_refuses_an_unknown_rule_and_a_folder_that_would_keep_nothing(monkeypatch):
    with pytest.raises(ValueError, match="mesu"):
        compile_kernels(["messu"])
    monkeypatch.setattr("numba.config.CACHE_DIR", os.path.join(__file__, "cache"))
    with pytest.raises(OSError, match="set NUMBA_CACHE_DIR"):
        compile_kernels()
