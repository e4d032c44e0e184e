"""The experiments on converted networks, at a tiny scale."""

import re

import pytest

import bayesfly
from evaluation import cifar_tasks, converted, images
from tests.helpers import assert_same, weights


def table(path):
    lines = re.findall(r"^\| (.*) \|$", path.read_text(encoding="utf-8"), re.MULTILINE)
    return [line.split(" | ") for line in lines[2:]]


def test_a_converted_cnn_is_compared_with_adam(tmp_path, monkeypatch):
    monkeypatch.setattr(converted, "RATES", {"cnn": [1e-3], "resnet": [1e-3]})
    converted.main(["--tiny", "--seeds", "1", "--out", str(tmp_path)])
    rows = table(tmp_path / "converted.md")
    assert [row[0] for row in rows] == ["cnn"] * 3 + ["resnet"] * 3
    assert float(rows[0][3]) > max(55, float(rows[1][3]) - 5)
    converted.main(["--tiny", "--cost", "--out", str(tmp_path)])
    assert [len(row) for row in table(tmp_path / "converted_cost.md")] == [5]


def test_an_interrupted_cifar_run_goes_on_where_it_stopped(tmp_path, monkeypatch):
    for part in ("train", "test"):
        images.paint(tmp_path / "images" / part, list("abcdefghijk"), 1)
    source = {"folders": [str(tmp_path / "images")], "cache": str(tmp_path / "cache")}
    save, saved = bayesfly.Learner.save, []

    def save_and_stop_once(learner, path, extra):
        save(learner, path, extra)
        saved.append(weights(learner.model))
        if len(saved) == 3:
            raise KeyboardInterrupt

    def run():
        return cifar_tasks.learn("adaptive", {}, 1, 0, False, False, **source)

    monkeypatch.setattr(bayesfly.Learner, "save", save_and_stop_once)
    whole = run()
    with pytest.raises(KeyboardInterrupt):
        run()
    assert run() == whole and len(saved) == 4
    assert_same(saved[3], saved[1])
