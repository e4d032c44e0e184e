"""The experiments on converted networks, at a tiny scale."""

import re

import pytest

import bayesfly
from evaluation.common import images
from evaluation.mesu_paper import cifar_tasks
from evaluation.networks import converted, posterior
from evaluation.replay import absent_classes
from evaluation.uncertainty import alarms, intervals, sets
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


def tiny_run(script, folder):
    script.main(["--tiny", "--seeds", "1", "--out", str(folder)])
    return table(folder / f"{script.__name__.rpartition('.')[2]}.md")


def test_garments_are_flagged_after_each_task(tmp_path):
    rows = tiny_run(alarms, tmp_path)
    assert len(rows) == 4 and all(float(row[3]) < 12 and float(row[4]) > 80 for row in rows)


def test_the_default_keeps_the_classes_that_the_papers_rule_loses(tmp_path):
    rows = tiny_run(absent_classes, tmp_path)[:2]
    assert all(float(row[2]) > float(row[3]) + 20 for row in rows)


def test_a_converted_network_keeps_more_than_adam(tmp_path):
    kept = {(row[0], row[1]): row[2] for row in tiny_run(posterior, tmp_path)}
    assert float(kept["MLP", "no rule named"]) > float(kept["MLP", "Adam, 0.001 as before"]) + 10


def test_intervals_and_sets_are_measured_for_each_model(tmp_path):
    assert [75 < float(row[3].split()[0]) < 98 for row in tiny_run(intervals, tmp_path)] == [
        True
    ] * 3
    assert [85 < float(row[2]) < 97 for row in tiny_run(sets, tmp_path)[:3]] == [True] * 3
