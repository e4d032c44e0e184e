import pytest

from evaluation.uncertainty import alarms, few_labels, intervals, ood, sets
from tests.scripts.reports import cells, number, numbers, tiny_run


def test_ood_score_tells_garments_from_digits(tmp_path):
    rows = tiny_run(ood, tmp_path, "--seeds", "1", "--parts", "MLP", "baselines")
    assert float(cells(rows, "MLP: `ood_score`")[0]) > 0.95
    assert float(cells(rows, "nearest neighbour")[0]) > 0.9
    assert float(cells(rows, "MLP: flagged at 0.95, %")[0]) > 85


def test_garments_are_flagged_after_each_task(tmp_path):
    rows = tiny_run(alarms, tmp_path, "--seeds", "1")
    assert len(rows) == 4 and all(float(row[3]) < 12 and float(row[4]) > 80 for row in rows)


def test_intervals_cover_for_each_model(tmp_path):
    rows = tiny_run(intervals, tmp_path, "--seeds", "1")
    assert len(rows) == 3 and all(75 < number(row[3]) < 98 for row in rows)


def test_sets_cover_for_each_model(tmp_path):
    rows = tiny_run(sets, tmp_path, "--seeds", "1")
    assert [85 < number(row[2]) < 97 for row in rows[:3]] == [True] * 3


def test_a_budget_learns_from_as_many_labels_as_its_random_rival(tmp_path):
    (_, accuracy, _, labels), _ = tiny_run(few_labels, tmp_path, "--seeds", "1")
    assert 55 <= number(accuracy) <= 80 and numbers(labels) == pytest.approx([200, 200], abs=10)
