from evaluation.matrix import one_pass, permuted_mnist, second_task
from tests.scripts.reports import number, table, tiny_run


def test_permuted_digits_are_learned_at_both_widths(tmp_path):
    rows = tiny_run(permuted_mnist, tmp_path, "--seeds", "1", name="matrix_permuted")
    assert [row[0] for row in rows] == ["50", "256"] and min(number(row[3]) for row in rows) > 50
    assert [row[0] for row in table(tmp_path, "matrix_windows")] == ["mesu", "matrix-mesu"]


def test_one_pass_is_compared_with_several_of_adam(tmp_path):
    rows = tiny_run(one_pass, tmp_path, "--seeds", "1", name="matrix_one_pass")
    assert [row[2] for row in rows] == ["1", "1", "2"] * 3 and number(rows[0][3]) > 60


def test_a_trained_cnn_learns_turned_digits_and_keeps_upright_ones(tmp_path):
    before, after = tiny_run(second_task, tmp_path, "--seeds", "1", name="matrix_second_task")
    assert number(after[1]) > number(before[1]) - 20 and number(after[2]) > number(before[2]) + 10
