import re
import runpy
import sys

import pytest
from torch import nn
from torchvision.transforms.functional import to_tensor

from evaluation.common.images import paint
from examples import backbone_with_fly_head as folders
from tests.helpers import ROOT, python

# For each script: what it prints before a figure, how often, and the figure's range.
SCRIPTS = {
    "own_rule.py": [("accuracy", 2, 0.75, 1)],
    "own_loop.py": [("accuracy", 1, 0.8, 1)],
    "own_head.py": [("accuracy", 1, 0.8, 1), ("entropy", 1, 0.001, 0.2), ("AUROC", 1, 0.85, 1)],
    "own_likelihood.py": [
        ("true rate", 1, 0.97, 1),
        ("aleatoric", 1, 2.4, 3.1),
        ("epistemic", 1, 0.01, 0.5),
    ],
    "variational_continual_learning.py --epochs 2": [("accuracy", 2, 0.7, 1)],
    "table_service.py": [
        ("accuracy", 1, 0.88, 1),
        ("learned", 1, 5800, 5800),
        ("'kilos'", 1, 0.3, 1),
    ],
    "sharded_fit.py": [("accuracy", 1, 0.9, 1), ("from one pass", 1, 0, 1e-5)],
}
STARTS_WORKERS = {"sharded_fit.py"}  # the others run here, which spares each the import of torch


@pytest.mark.parametrize("command", SCRIPTS)
def test_scripts_learn(command, monkeypatch, capsys):
    script, *flags = command.split()
    path = str(ROOT / "examples" / script)
    if script in STARTS_WORKERS:
        printed = python(path, *flags)
    else:
        monkeypatch.setattr(sys, "argv", [path, *flags])
        runpy.run_path(path, run_name="__main__")
        printed = capsys.readouterr().out
    for label, count, least, most in SCRIPTS[command]:
        figures = [float(text) for text in re.findall(rf"{label} (\d[\d.e+-]*)", printed)]
        assert len(figures) == count and least <= min(figures) <= max(figures) <= most, printed


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("examples/*.ipynb")))
def test_notebooks_run_and_are_saved_with_their_pictures(name, monkeypatch):
    import nbclient
    import nbformat

    def pictures():
        return sum(
            "image/png" in o.get("data", {})
            for cell in notebook.cells
            for o in cell.get("outputs", [])
        )

    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(ROOT / "examples" / f"{name}.ipynb", 4)
    saved = pictures()
    nbclient.execute(notebook)
    assert pictures() == saved >= 1


def test_the_backbone_example_matches_classes_by_name(tmp_path):
    train, test = paint(tmp_path / "train", list("abc"), 4), paint(tmp_path / "test", list("bc"), 2)
    backbone = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert folders.learn_and_test(train, test, to_tensor, backbone) == 1


def test_thompson_sampling_learns_which_arm_pays():
    found = runpy.run_path(str(ROOT / "examples/thompson_sampling.py"))
    assert found["last"] < 0.05 < 0.15 < found["first"]
