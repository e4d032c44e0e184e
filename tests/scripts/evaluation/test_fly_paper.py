import numpy as np
import pytest

from evaluation.common import backbones
from evaluation.fly_paper import extract, image_classes, odours, plasticity, supplement
from tests.scripts.evaluation.layouts import cub, vtab
from tests.scripts.reports import number, tiny_run


def test_odours_are_kept(tmp_path):
    rows = tiny_run(odours, tmp_path, "--seeds", "1", name="odours")
    assert len(rows) == 7 and 50 <= number(rows[5][1]) <= 80


def test_new_classes_are_learned_from_features(tmp_path):
    rows = tiny_run(image_classes, tmp_path, "--seeds", "1")
    assert len(rows) == 8 and 75 <= number(rows[7][5]) <= 95


def test_long_streams_are_learned(tmp_path):
    rows = tiny_run(plasticity, tmp_path)
    assert len(rows) == 14 and 30 <= number(rows[0][5]) <= 45


@pytest.mark.parametrize(
    ("part", "count", "row", "column", "least", "most"),
    [
        ("plasticity", 6, 1, 2, 30, 50),
        ("multilayer", 7, 2, 1, 25, 45),
        ("imbalance", 2, 0, 9, 70, 90),
    ],
)
def test_each_part_of_the_supplement_learns(part, count, row, column, least, most, tmp_path):
    rows = tiny_run(supplement, tmp_path, "--parts", part)
    assert len(rows) == count and least <= number(rows[row][column]) <= most


def test_extraction_reports_the_features_of_both_splits(tmp_path):
    assert [number(row[2]) for row in tiny_run(extract, tmp_path, "vtab")] == [432, 432]


@pytest.fixture
def thumbnails(monkeypatch):
    """In place of the ViT, which would have to be downloaded."""
    load = backbones._load
    monkeypatch.setattr(backbones, "_load", lambda _: load(backbones.THUMBNAIL))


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
