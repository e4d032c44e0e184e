"""The heads' experiments at a tiny scale. Times are never judged here."""

import re
import runpy

import numpy as np

from evaluation.heads import bandit, calibration, gap
from inference.speed import full_head
from tests.helpers import ROOT


def rows(script, tmp_path, *flags):
    """The cells of each row in the script's tables."""
    script.main([*flags, "--tiny", "--out", str(tmp_path)])
    (text,) = (path.read_text() for path in tmp_path.glob("*.md"))
    return [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| ")]


def test_the_full_heads_band_widens_in_the_gap(tmp_path):
    found = [row for row in rows(gap, tmp_path, "--seeds", "1") if row[0] == "full head"]
    assert len(found) == 2 and all(float(row[2]) > 3 and float(row[3]) > 80 for row in found)


def test_the_full_head_beats_the_constant_on_a_rare_class(tmp_path):
    found = [r for r in rows(calibration, tmp_path, "--seeds", "1") if r[1] == "full"]
    assert len(found) == 5 and float(found[0][2]) < float(found[0][3])


def test_the_bandit_counts_each_policys_wrong_choices(tmp_path):
    found = rows(bandit, tmp_path, "--seeds", "1")[2:]
    assert [row[1] for row in found] == 2 * list(bandit.GRIDS)
    digits = [int(row[3]) for row in found if row[0] == "MNIST"]
    assert min(digits) > 50 and max(digits) < 100  # of 100, the first 50 of them blind


def test_the_speed_script_times_every_case(tmp_path):
    cells = [cell for row in rows(full_head, tmp_path) for cell in row[1:]]
    figures = [float(cell.replace(",", "")) for cell in cells if re.fullmatch(r"[\d.,]+", cell)]
    assert len(figures) == 2 + 3 * 4 + 3 * 3 and np.isfinite(figures).all()


def test_thompson_sampling_learns_which_arm_pays():
    found = runpy.run_path(str(ROOT / "examples/thompson_sampling.py"))
    assert found["last"] < 0.05 < 0.15 < found["first"]
