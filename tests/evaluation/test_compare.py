import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayesfly
from bayesfly import data, evaluation, inference, models
from bayesfly.evaluation import compare
from tests.helpers import ROOT, blobs, fly, python

TASKS = data.permuted((blobs(150), blobs(90, seed=1)), tasks=3, seed=0)
FAR = 30 + blobs(20)[0]


def network():
    return models.BayesianMLP([5, 8, 3], bias=True)


def figures(found):
    return [{k: v for k, v in row.items() if k != "seconds"} for row in found.records()]


def test_the_figures_are_those_of_plain_runs():
    found = compare({"a": {"rule": "sgd", "lr": 0.003}}, TASKS, model=network, unfamiliar=FAR)
    for run in found["a"]:
        torch.manual_seed(run.seed)
        result = bayesfly.fit_stream(network(), TASKS, "sgd", lr=0.003, seed=run.seed)
        said = [result.learner.predict(task.test[0]) for task in TASKS]
        errors = [evaluation.expected_calibration_error(s.probs, TASKS[0].test[1]) for s in said]
        strange = result.learner.predict(TASKS[-1].transform(FAR)).ood_score
        expected = {
            "accuracy": evaluation.average_accuracy(result)[-1],
            "forgetting": -evaluation.backward_transfer(result)[-1],
            "ECE": np.mean(errors),
            "OOD AUROC": evaluation.ood_auroc(said[-1].ood_score, strange),
            "flagged": 1,
            "false alarms": np.mean(said[-1].ood_score > 0.95),
        }
        assert run.figures == pytest.approx(expected | {"seconds": run.figures["seconds"]})
    accuracies = 100 * pd.DataFrame(found.records())["accuracy"]
    assert (
        f"| a | 3 | {accuracies.mean():.1f} ± {scipy.stats.sem(accuracies):.1f} |"
        in found.to_markdown()
    )
    assert accuracies.nunique() > 1


def test_a_search_never_reads_the_test_sets_and_passes_over_a_bad_value():
    wrong = data.Scenario(data.Task(t.train, (t.test[0], (t.test[1] + 1) % 3)) for t in TASKS[:1])
    method = {"rule": "sgd", "search": {"lr": [-1, 1e-7, 0.1]}}
    found = compare({"a": method}, wrong, model=network, seeds=1)
    assert found.chosen == {"a": {"lr": 0.1}} and "lr=0.1" in repr(found)
    assert found["a"][0].figures["accuracy"] < 0.1


def test_a_failure_loses_nothing_else():
    methods = {"good": "mesu", "bad": "absent", "odd": (lambda seed: 1 / seed and network(), {})}
    with pytest.warns(UserWarning) as caught:
        found = compare(methods, TASKS, model=network)
    assert [len(runs) for runs in found.values()] == [3, 0, 2] and len(caught) == 2
    assert "ZeroDivisionError" in found.failures["odd"] and "2, others failed" in repr(found)
    assert (
        len(found.plot().collections) == len(evaluation.plot_learning_curve(found).collections) == 2
    )
    with pytest.raises(RuntimeError, match="(?s)every run failed.*absent"):
        compare({"bad": "absent"}, TASKS, model=network)


def test_processes_give_the_same_figures_and_outlive_a_dead_one():
    parent = os.getpid()
    methods = {"a": "mesu", "dies": {"model": lambda: os.getpid() != parent and os._exit(1)}}
    model = lambda: models.BayesianMLP([5, 8, 3], bias=True)  # noqa: E731
    with pytest.warns(UserWarning, match="dies"):
        found = compare(methods, TASKS, model=model, seeds=1, n_jobs=2)
    assert figures(found) == figures(compare({"a": "mesu"}, TASKS, model=model, seeds=1))


def test_dask_runs_it():
    from dask.distributed import Client

    model = lambda: models.BayesianMLP([5, 8, 3], bias=True)  # noqa: E731
    cluster = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with Client(**cluster, host="127.0.0.1"), joblib.parallel_config("dask", n_jobs=2):
        found = compare({"a": "mesu"}, TASKS, model=model, seeds=2)
    assert figures(found) == figures(compare({"a": "mesu"}, TASKS, model=model, seeds=2))


PROGRAM = """
import dataclasses, json, os, signal, sys
from bayesfly import data, evaluation, inference, models
from tests.helpers import blobs

@dataclasses.dataclass(frozen=True)
class Own(inference.Rule):
    lr: float = 0.1
    def update(self, p):
        if os.environ.get("KILL"):
            os.kill(os.getpid(), signal.SIGKILL)
        return {"weight": p.weight - self.lr * p.grad}

tasks = lambda seed: data.permuted((blobs(), blobs(seed=1)), tasks=2, seed=seed)
methods = {"a": {"rule": "si", "search": {"c": [0.1, 1]}}, "b": Own()}
found = evaluation.compare(
    methods, tasks, model=lambda: models.BayesianMLP([5, 8, 3]), seeds=2, folder=sys.argv[1]
)
print(json.dumps([row | {"seconds": 0} for row in found.records()]))
"""


def test_killed_halfway_it_goes_on_to_the_same_table(tmp_path):
    command, folder = [sys.executable, "-c", PROGRAM], tmp_path / "killed"
    killed = subprocess.run([*command, folder], cwd=ROOT, env=os.environ | {"KILL": "1"})
    stored = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    assert killed.returncode == -signal.SIGKILL and len(stored) == 4
    resumed, whole = (json.loads(python(*command[1:], f)) for f in (folder, tmp_path / "whole"))
    assert resumed == whole and len(whole) == 4 and len(list(folder.iterdir())) == 6
    assert all(path.stat().st_mtime_ns == time for path, time in stored.items())


def descent(gain, squared=False):
    @dataclass(frozen=True)
    class Own(inference.Rule):
        def update(self, p):
            return {"weight": p.weight - gain * p.grad}

    if squared:
        Own.update = lambda self, p: {"weight": p.weight - gain * gain * p.grad}
    return Own()


def test_a_stored_run_serves_only_what_has_not_changed(tmp_path):
    def stored(rule=None, model=network, tasks=TASKS[:1], name="a"):
        compare({name: rule or descent(0.1)}, tasks, model=model, seeds=1, folder=tmp_path)
        return len(list(tmp_path.iterdir()))

    assert stored() == stored(name="renamed") == 1
    assert stored(descent(0.2)) == 2 and stored(descent(0.2, squared=True)) == 3
    assert stored(model=lambda: models.BayesianMLP([5, 9, 3], bias=True)) == 4
    assert stored(tasks=TASKS[1:2]) == 5


def test_regression_loaders_heads_and_a_shared_replay():
    (x, y), replay = blobs(120), inference.Reservoir()
    real = compare(
        {"a": {"likelihood": "gaussian"}}, ((x, x[:, :3]),) * 2, model=lambda: fly("full")
    )
    assert list(real["a"][0].figures) == ["R²", "seconds"] and real["a"][0].figures["R²"] > 0.9
    loader = DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), 8, shuffle=True)
    tasks, body = [data.Task(loader, loader)] * 2, nn.Linear(5, 8)
    methods = {
        "heads": (lambda: models.MultiHead(body, [nn.Linear(8, 3), nn.Linear(8, 3)]), "adam"),
        "replay": (network, {"replay": replay}),
    }
    first, second = (figures(compare(methods, tasks, seeds=[4], unfamiliar=FAR)) for _ in range(2))
    assert first == second and len(first) == 2 and not replay.seen


def test_names_stay_text_in_every_format():
    name = "[a]_b|$c$\n<i>&%\\x--"
    found = compare({name: "mesu"}, TASKS[:1], model=network, seeds=1)
    assert r"| \[a\]\_b\|\$c\$ \<i\>\&%\\x-- | 1 |" in found.to_markdown()
    latex = r"{[}a]\_b\textbar{}\$c\$ \textless{}i\textgreater{}\&\%\textbackslash{}x-{}- & 1 &"
    assert latex in found.to_latex() and r"accuracy, \%" in found.to_latex()
    assert "<i>" not in found._repr_html_() and not re.search(r"\$c", found._repr_html_())
    found.plot().figure.canvas.draw()


@pytest.mark.parametrize(
    ("methods", "options", "message"),
    [
        (["mesu"], {}, "dict from names"),
        ({"a": "mesu"}, {"model": network()}, "function that builds"),
        ({"a": {"seed": 1}}, {}, "seeds="),
        ({"a": {"search": {"lr": 0.1}}}, {}, "list of values"),
        ({1: "mesu", "1": "si"}, {}, "same as text"),
        ({"a": "mesu"}, {"scenario": [data.Task(iter([]))]}, "iterator"),
        ({"a": "mesu"}, {"scenario": blobs()}, "test sets"),
    ],
)
def test_a_mistake_is_named(methods, options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        compare(methods, **{"scenario": TASKS, "model": network} | options)


def test_a_band_is_the_standard_error_of_the_average_accuracy():
    runs = [np.array([[a, np.nan], [b, 1.0]]) for a, b in [(0.9, 0.2), (0.7, 0.6)]]
    ax = evaluation.plot_average_accuracy({"a": runs})
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [0.8, 0.7])
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1].round(6)) == {0.6, 0.7, 0.8, 0.9}
