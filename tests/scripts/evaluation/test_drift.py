"""The comparison on streams, at a tiny scale."""

import json

import numpy as np
import pytest

from evaluation.common import sweep
from evaluation.drift import batches, comparison, peers, streams, timing


def test_the_comparison_reports_every_stream_and_the_walks(tmp_path, monkeypatch):
    for module in (batches, comparison, streams):
        monkeypatch.setattr(module, "CLASSES", ("weather", "flights"))
        monkeypatch.setattr(module, "REGRESSION", ("bikes",))
    monkeypatch.setattr(comparison, "LATE", ("weather",))
    runs, run = [], sweep.run

    def recorded(*arguments):
        runs.extend(found := run(*arguments))
        return list(found)

    monkeypatch.setattr(sweep, "run", recorded)
    comparison.main(["--tiny", "--out", str(tmp_path)])
    text = (tmp_path / "drift.md").read_text(encoding="utf-8")
    assert "nan" not in text and "| weather, 50 late |" in text and peers.FOREST in text
    assert [run["ratio"] for run in runs if "ratio" in run] == [pytest.approx(1, abs=0.2)]
    assert [run["error"] for run in runs if "top" in run] == [pytest.approx(1, abs=0.6)]
    assert "| labels 1,000 at a time, no option |" in text and text.count(" at a time |") == 3


def test_the_peers_figures_are_stored_only_when_published(tmp_path, monkeypatch):
    case = {"method": peers.FOREST, "stream": "weather", "delay": 0, "tiny": True}
    monkeypatch.setattr(peers, "settings", lambda tiny: [case])
    monkeypatch.setattr(peers, "STORED", tmp_path / "peers.json")
    peers.main(["--out", str(tmp_path)])
    assert not peers.STORED.exists()
    peers.main(["--out", str(tmp_path), "--publish"])
    (stored,) = json.loads(peers.STORED.read_text())
    assert stored.items() > case.items() and stored["accuracy"] > 0.6


def test_timing_covers_every_head(tmp_path):
    timing.main(["--tiny", "--out", str(tmp_path)])
    text = (tmp_path / "drift_timing.md").read_text(encoding="utf-8")
    assert all(f"| {head} |" in text for head in timing.HEADS) and "(1.00)" in text


def test_a_first_sighting_is_a_miss_and_costs_no_log_loss():
    probs = np.array([[0, 0], [1, 0], [0.75, 0.25], [0.5, 0.5]])
    found = streams.class_scores(probs, np.array([0, 1, 0, 1]))
    assert found["accuracy"] == 0.25 and found["log_loss"] == pytest.approx(-np.log(0.375) / 2)
