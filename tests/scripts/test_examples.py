import re

import pytest
from torch import nn
from torchvision.transforms.functional import to_tensor

from evaluation.images import paint
from examples import backbone_with_fly_head as folders
from tests.helpers import ROOT, python


@pytest.mark.parametrize(
    ("command", "least"),
    [
        ("own_rule.py", 0.75),
        ("own_loop.py", 0.8),
        ("variational_continual_learning.py --epochs 2", 0.7),
        ("sharded_fit.py", 0.9),
    ],
)
def test_scripts_learn(command, least):
    printed = python(*f"examples/{command}".split())
    assert min(map(float, re.findall(r"accuracy ([\d.]+)", printed))) > least
    assert all(float(gap) < 1e-5 for gap in re.findall(r"from one pass (\S+)", printed))


@pytest.mark.parametrize("name", ["uncertainty", "ood_detection", "forgetting"])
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
    assert pictures() == saved >= 2


def test_the_backbone_example_matches_classes_by_name(tmp_path):
    train, test = paint(tmp_path / "train", list("abc"), 4), paint(tmp_path / "test", list("bc"), 2)
    backbone = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert folders.learn_and_test(train, test, to_tensor, backbone) == 1
