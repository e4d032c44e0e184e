import re

import numpy as np
import pytest
import torch

from inference.speed import __main__ as speed
from inference.speed import peers, startup


def figures(path):
    """Each table row's leading numbers, by the row's name."""
    rows = [line.strip("| ").split(" | ") for line in path.read_text("utf-8").splitlines()[2:]]
    return {
        name: [float(m[0].replace(",", "")) for cell in rest if (m := re.match(r"[\d,.]+", cell))]
        for name, *rest in rows
        if rest
    }


def test_each_calls_ratio_is_that_of_its_two_times(tmp_path):
    speed.main(["--tiny", "--parts", "calls", "--out", str(tmp_path)])
    rows = figures(tmp_path / "speed_calls.md")
    assert len(rows) == 5
    for ours, peer, ratio, *_ in rows.values():
        assert ratio == pytest.approx(peer / ours, abs=0.06 + 0.5 / ours, rel=0.01)


def test_the_plain_prediction_does_all_of_the_work():
    probs, total, aleatoric = peers.prediction()(torch.randn(5, 784))
    np.testing.assert_allclose(probs.sum(1), 1, atol=1e-5)
    assert ((aleatoric > 0) & (aleatoric < total) & (total < np.log(10))).all()


def test_startup_reports_the_memory_of_a_new_process(tmp_path):
    startup.main(["--tiny", "--out", str(tmp_path)])
    ((*_, cold, warm),) = figures(tmp_path / "startup.md").values()
    assert 20 < warm == pytest.approx(cold, rel=0.2)
