import re

import numpy as np
import pytest
from PIL import Image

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


def test_image_folders_as_people_keep_them(tmp_path):
    shades = {"a": 10, "b": 120, "c": 250}
    for split, names in (("train", "abc"), ("test", "bc")):
        for name in names:
            (folder := tmp_path / split / name).mkdir(parents=True)
            for mode, file in (("RGB", "1.JPG"), ("L", "2.png"), ("RGBA", "3.PNG")):
                Image.new("L", (6, 4), shades[name]).convert(mode).save(folder / file)
            (folder / "notes.txt").write_text("not an image")
            (folder / "._1.JPG").write_text("hidden")
    (tmp_path / "train/.thumbnails").mkdir()
    (tmp_path / "train/.thumbnails/x.png").write_text("hidden")

    def embed(images):
        return np.array([np.asarray(image).mean((0, 1)) for image in images])

    assert folders.learn_and_test(tmp_path / "train", tmp_path / "test", embed) == 1
    exif = Image.Exif()
    exif[274] = 6  # turned by a quarter
    Image.new("RGB", (6, 4)).save(tmp_path / "turned.jpg", exif=exif)
    assert folders.read(tmp_path / "turned.jpg").size == (4, 6)
    (tmp_path / "test/b/broken.jpg").write_text("?")
    with pytest.raises(SystemExit, match="broken.jpg cannot be read"):
        folders.learn_and_test(tmp_path / "train", tmp_path / "test", embed)
