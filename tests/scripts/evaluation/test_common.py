import gzip

import numpy as np
import pytest

from evaluation.common import backbones, images, sweep, text, unfamiliar
from tests.scripts.evaluation.layouts import cub, vtab
from tests.scripts.reports import cells, tiny_run


def test_a_sweep_keeps_what_finished_and_resumes(tmp_path):
    args, calls = sweep.sweep_parser("").parse_args(["--out", str(tmp_path)]), []

    def job(n):
        calls.append(n)
        if calls == [0, 1, 2]:
            raise KeyboardInterrupt
        return {"square": n * n}

    settings = [{"n": n} for n in range(4)]
    with pytest.raises(KeyboardInterrupt):
        sweep.run(job, settings, "squares", args)
    assert [result["square"] for result in sweep.run(job, settings, "squares", args)] == [
        0,
        1,
        4,
        9,
    ]
    assert calls == [0, 1, 2, 2, 3]


def test_a_fresh_sweep_replaces_what_is_stored(tmp_path):
    calls = iter(range(9))

    def job(n):
        return {"call": next(calls)}

    def run(*flags):
        args = sweep.sweep_parser("").parse_args(["--out", str(tmp_path), *flags])
        return sweep.run(job, [{"n": 5}], "calls", args)

    assert run() == run() == [{"n": 5, "call": 0}]
    assert run("--fresh") == run() == [{"n": 5, "call": 1}]


def test_cubs_lists_may_come_from_windows_and_must_be_whole(tmp_path):
    train, test = images.splits(cub(tmp_path, "\r\n", "\ufeff"))
    assert (len(train), len(test)) == (30, 10)
    assert {test.dataset.paths[row].name for row in test.indices} == {"0.png"}
    images.paint(tmp_path / "images", ["011.Unlisted"], 1)
    with pytest.raises(SystemExit, match="Unlisted.* in neither split"):
        images.splits(tmp_path)


def test_extraction_resumes_at_the_chunk_that_failed(tmp_path, monkeypatch):
    folder, (prepare, network) = (
        images.splits(vtab(tmp_path))[0],
        backbones._load(backbones.THUMBNAIL),
    )
    sizes = []

    def counted(batch):
        sizes.append(len(batch))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return network(batch)

    monkeypatch.setattr(backbones, "CHUNK", 12)
    monkeypatch.setattr(backbones, "_load", lambda _: (prepare, counted))
    with pytest.raises(KeyboardInterrupt):
        backbones.features("counted", folder, tmp_path / "cache")
    x, _ = backbones.features("counted", folder, tmp_path / "cache")
    assert sizes == [12, 12, 12, 6]
    np.testing.assert_array_equal(x, [prepare(image).flatten() for image, _ in folder])


def test_both_sides_of_a_pair_have_the_same_black_and_white(tmp_path):
    pair = unfamiliar.load("MNIST, Fashion", 0, True, False, tmp_path)
    extremes = [(part.min(), part.max()) for part in (pair.familiar, pair.unfamiliar)]
    np.testing.assert_allclose(*extremes, rtol=1e-5)


def test_messages_are_read_with_their_quotes_and_line_breaks(tmp_path, monkeypatch):
    (tmp_path / "text").mkdir()
    for split in ("train", "test"):
        rows = 'text,category\n"Lost, I\nthink",card\n£5?,fee\n'
        (tmp_path / f"text/banking77_{split}.csv.gz").write_bytes(gzip.compress(rows.encode()))
    monkeypatch.setenv("BAYESFLY_DATA", str(tmp_path))
    assert text.messages("banking77")["test"] == [("Lost, I\nthink", "card"), ("£5?", "fee")]


def test_the_messages_are_counted(tmp_path):
    assert cells(tiny_run(text, tmp_path), "clinc150") == ["10", "300", "100", "20"]
