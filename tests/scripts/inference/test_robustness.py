import pytest

from inference.robustness import checkpoint_faults, endurance, fine_tuning, memory, service_load
from tests.scripts.reports import number, numbers, tiny_run


def test_memory_stays_flat_over_tasks_and_steps(tmp_path):
    tasks, steps, _, _ = (numbers(row[1]) for row in tiny_run(memory, tmp_path))
    assert len(tasks) == 2 and tasks[1] == pytest.approx(tasks[0], abs=100)
    assert len(steps) == 5 and steps[-1] == pytest.approx(steps[0], abs=5)


def test_a_changing_stream_is_followed(tmp_path):
    rows = tiny_run(endurance, tmp_path)
    assert len(rows) == 5 and 2 <= number(rows[4][1]) <= 8


def test_every_fault_leaves_a_checkpoint_or_a_named_refusal(tmp_path):
    rows = tiny_run(checkpoint_faults, tmp_path)
    assert [[number(cell) for cell in row] for row in rows] == [[4, 4], [4, 4], [100, 100]]


def test_the_service_learns_every_label_once_across_a_restart(tmp_path):
    sent, learned, waiting, _ = tiny_run(service_load, tmp_path)
    assert sent[1] == learned[1] != "0, 0, 0" and int(waiting[1]) == 0


def test_a_resnets_covariances_are_a_few_times_its_weights(tmp_path):
    ((name, weights, multiple, *_),) = tiny_run(fine_tuning, tmp_path)
    assert (name, weights) == ("ResNet-18", "11.2") and 1 < float(multiple) < 5
