from evaluation.replay import absent_classes, comparison
from tests.scripts.reports import cells, table, tiny_run


def test_replay_beats_naive_training(tmp_path):
    rows = tiny_run(comparison, tmp_path, "--seeds", "1", name="replay")
    naive, gaussian = (
        float(cells(rows, "MNIST, a class at a time", "MLP", method)[1])
        for method in ("naive", "gaussian")
    )
    assert gaussian > naive + 20
    assert float(cells(table(tmp_path, "replay_encoder"), "MNIST", "random convolutions")[0]) > 75


def test_the_default_keeps_the_classes_that_the_papers_rule_loses(tmp_path):
    rows = tiny_run(absent_classes, tmp_path, "--seeds", "1")[:2]
    assert all(float(row[2]) > float(row[3]) + 20 for row in rows)
