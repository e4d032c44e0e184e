import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from inference.speed import __main__ as speed
from inference.speed import full_head, networks, peers, startup, timing
from tests.scripts.reports import cells, number, table, tiny_run


def ratio_of(slower, faster):
    """To the rounding of the table's cells."""
    return pytest.approx(number(slower) / number(faster), abs=0.06 + 0.5 / number(faster), rel=0.01)


def test_every_part_runs_and_each_ratio_is_that_of_its_two_times(tmp_path):
    calls = tiny_run(speed, tmp_path, name="speed_calls")
    assert all(table(tmp_path, f"speed_{part}") for part in speed.PARTS)
    assert len(calls) == 5
    for _, ours, _, peer, ratio, *_ in calls:
        assert number(ratio) == ratio_of(peer, ours)
    mesu = table(tmp_path, "speed_mesu")
    peer, _ = cells(mesu, networks.FASTEST_PEER)
    assert len(mesu) == 7
    for _, ours, ratio in mesu:
        assert number(ratio) == ratio_of(peer, ours)
    for _, one, two, ratio in table(tmp_path, "speed_threads"):
        assert number(ratio) == ratio_of(one, two)


def test_a_timer_gives_microseconds_a_row_and_leaves_out_its_warm_up(monkeypatch):
    stopwatch, rows = timing.Stopwatch(tiny=False), []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: 3e-6 * sum(rows)))
    assert stopwatch.interleaved(stopwatch.timer(rows.append, 50, least=2)) == pytest.approx([3])
    assert rows == [2] + [50] * timing.REPEATS


def test_the_plain_prediction_does_all_of_the_work():
    probs, total, aleatoric = peers.prediction()(torch.randn(5, 784))
    np.testing.assert_allclose(probs.sum(1), 1, atol=1e-5)
    assert ((aleatoric > 0) & (aleatoric < total) & (total < np.log(10))).all()


def test_the_full_heads_script_times_every_case(tmp_path):
    found = [cell for row in tiny_run(full_head, tmp_path) for cell in row[1:]]
    assert sum(bool(re.fullmatch(r"[\d.,]+", cell)) for cell in found) == 2 + 3 * 4 + 3 * 3


def test_startup_reports_the_memory_of_a_new_process(tmp_path):
    ((*_, cold, warm),) = tiny_run(startup, tmp_path)
    assert 20 < number(warm) == pytest.approx(number(cold), rel=0.2)
