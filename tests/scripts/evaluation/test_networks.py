from evaluation.networks import converted, defaults, posterior
from tests.scripts.reports import number, tiny_run


def test_default_options_learn_digits(tmp_path):
    rows = tiny_run(defaults, tmp_path, "--seeds", "1")
    assert len(rows) == 7 and 55 <= number(rows[0][3]) <= 90


def test_a_converted_cnn_is_compared_with_adam(tmp_path, monkeypatch):
    monkeypatch.setattr(converted, "RATES", {"cnn": [1e-3], "resnet": [1e-3]})
    rows = tiny_run(converted, tmp_path, "--seeds", "1")
    assert [row[0] for row in rows] == ["cnn"] * 3 + ["resnet"] * 3
    assert float(rows[0][3]) > max(55, float(rows[1][3]) - 5)
    costs = tiny_run(converted, tmp_path, "--cost", name="converted_cost")
    assert [len(row) for row in costs] == [5]


def test_a_converted_network_keeps_more_than_adam(tmp_path):
    kept = {(row[0], row[1]): row[2] for row in tiny_run(posterior, tmp_path, "--seeds", "1")}
    assert float(kept["MLP", "no rule named"]) > float(kept["MLP", "Adam, 0.001 as before"]) + 10
