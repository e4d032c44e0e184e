"""Feature extraction on small folders, in the layouts of VTAB and CUB-200."""

import numpy as np
import pytest

from evaluation.common import backbones, images
from evaluation.fly_paper import extract, image_classes

BIRDS = [f"{number:03}.Bird_{number}" for number in range(1, 11)]


@pytest.fixture
def thumbnails(monkeypatch):
    """In place of the ViT, which would have to be downloaded."""
    load = backbones._load
    monkeypatch.setattr(backbones, "_load", lambda _: load(backbones.THUMBNAIL))


def cub(root, newline="\n", mark=""):
    images.paint(root / "images", BIRDS, 4)
    files = [f"{bird}/{index}.png" for bird in BIRDS for index in range(4)][::-1]
    flags = [int(not file.endswith("/0.png")) for file in files]
    for name, column in (("images.txt", files), ("train_test_split.txt", flags)):
        lines = (f"{number} {value}{newline}" for number, value in enumerate(column, 1))
        (root / name).write_bytes((mark + "".join(lines)).encode())
    return root


def vtab(root):
    images.paint(root / "Train", BIRDS, 3)
    images.paint(root / "TEST", BIRDS, 1)
    return root


@pytest.mark.parametrize(("name", "layout"), [("cub200", cub), ("vtab", vtab)])
def test_a_folder_becomes_features_that_a_head_learns(
    name, layout, tmp_path, thumbnails, monkeypatch
):
    extract.main([name, str(layout(tmp_path / "in")), "--out", str(tmp_path)])
    with np.load(tmp_path / f"{name}-vit.npz") as stored:
        assert stored["y_train"].tolist() == np.repeat(range(10), 3).tolist()
        assert stored["y_test"].tolist() == list(range(10))
    monkeypatch.setenv("BAYESFLY_DATA", str(tmp_path))
    found = image_classes.learn(name, "dirichlet", {}, {"kenyon_cells": 2000}, 0, tiny=False)
    assert found["accuracy"] >= 0.7


def test_cubs_lists_may_come_from_windows_and_must_be_whole(tmp_path):
    train, test = images.splits(cub(tmp_path, "\r\n", "\ufeff"))
    assert (len(train), len(test)) == (30, 10)
    assert {test.dataset.paths[row].name for row in test.indices} == {"0.png"}
    images.paint(tmp_path / "images", ["011.Unlisted"], 1)
    with pytest.raises(SystemExit, match="Unlisted.* in neither split"):
        images.splits(tmp_path)


def test_extraction_resumes_at_the_chunk_that_failed(tmp_path, monkeypatch):
    folder, (prepare, network) = (
        images.splits(vtab(tmp_path))[0],
        backbones._load(backbones.THUMBNAIL),
    )
    sizes = []

    def counted(batch):
        sizes.append(len(batch))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return network(batch)

    monkeypatch.setattr(backbones, "CHUNK", 12)
    monkeypatch.setattr(backbones, "_load", lambda _: (prepare, counted))
    with pytest.raises(KeyboardInterrupt):
        backbones.features("counted", folder, tmp_path / "cache")
    x, _ = backbones.features("counted", folder, tmp_path / "cache")
    assert sizes == [12, 12, 12, 6]
    np.testing.assert_array_equal(x, [prepare(image).flatten() for image, _ in folder])
