from evaluation.heads import bandit, calibration, cifar, gap, mnist, rules
from tests.scripts.reports import number, tiny_run


def test_the_heads_learn_digits(tmp_path):
    rows = tiny_run(mnist, tmp_path, "--seeds", "1")
    assert len(rows) == 8 and 78 <= number(rows[0][3]) <= 92


def test_the_heads_learn_features_in_ten_tasks(tmp_path):
    rows = tiny_run(cifar, tmp_path, "--seeds", "1")
    assert len(rows) == 6 and number(rows[3][2]) >= 90


def test_one_fly_model_learns_under_five_rules(tmp_path):
    rows = tiny_run(rules, tmp_path, "--seeds", "1")
    assert len(rows) == 5 and 45 <= number(rows[0][2]) <= 70


def test_the_full_heads_band_widens_in_the_gap(tmp_path):
    found = [row for row in tiny_run(gap, tmp_path, "--seeds", "1") if row[0] == "full head"]
    assert len(found) == 2 and all(float(row[2]) > 3 and float(row[3]) > 80 for row in found)


def test_the_full_head_beats_the_constant_on_a_rare_class(tmp_path):
    found = [r for r in tiny_run(calibration, tmp_path, "--seeds", "1") if r[1] == "full"]
    assert len(found) == 5 and float(found[0][2]) < float(found[0][3])


def test_the_bandit_counts_each_policys_wrong_choices(tmp_path):
    found = tiny_run(bandit, tmp_path, "--seeds", "1")
    assert [row[1] for row in found] == 2 * list(bandit.GRIDS)
    digits = [int(row[3]) for row in found if row[0] == "MNIST"]
    assert min(digits) > 50 and max(digits) < 100  # of 100, the first 50 of them blind
