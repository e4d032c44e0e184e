"""The experiments on unfamiliar input and replay, at a tiny scale."""

import gzip

import numpy as np

from evaluation.common import text, unfamiliar
from evaluation.replay import comparison
from evaluation.uncertainty import ood


def cells(path, *start):
    """The rest of the row of a report's table that begins with these cells."""
    rows = [line.strip("| ").split(" | ") for line in path.read_text().splitlines()]
    return next(row[len(start) :] for row in rows if tuple(row[: len(start)]) == start)


def test_ood_score_tells_garments_from_digits(tmp_path):
    parts = ["--parts", "MLP", "baselines"]
    ood.main(["--tiny", "--seeds", "1", "--out", str(tmp_path), *parts])
    table = tmp_path / "uncertainty.md"
    assert float(cells(table, "MLP: `ood_score`")[0]) > 0.95
    assert float(cells(table, "nearest neighbour")[0]) > 0.9
    assert float(cells(table, "MLP: flagged at 0.95, %")[0]) > 85


def test_both_sides_of_a_pair_have_the_same_black_and_white(tmp_path):
    pair = unfamiliar.load("MNIST, Fashion", 0, True, False, tmp_path)
    extremes = [(part.min(), part.max()) for part in (pair.familiar, pair.unfamiliar)]
    np.testing.assert_allclose(*extremes, rtol=1e-5)


def test_replay_beats_naive_training(tmp_path):
    comparison.main(["--tiny", "--seeds", "1", "--out", str(tmp_path)])
    naive, gaussian = (
        float(cells(tmp_path / "replay.md", "MNIST, a class at a time", "MLP", method)[1])
        for method in ("naive", "gaussian")
    )
    assert gaussian > naive + 20
    assert float(cells(tmp_path / "replay_encoder.md", "MNIST", "random convolutions")[0]) > 75


def test_messages_are_read_with_their_quotes_and_line_breaks(tmp_path, monkeypatch):
    (tmp_path / "text").mkdir()
    for split in ("train", "test"):
        rows = 'text,category\n"Lost, I\nthink",card\n£5?,fee\n'
        (tmp_path / f"text/banking77_{split}.csv.gz").write_bytes(gzip.compress(rows.encode()))
    monkeypatch.setenv("BAYESFLY_DATA", str(tmp_path))
    assert text.messages("banking77")["test"] == [("Lost, I\nthink", "card"), ("£5?", "fee")]
