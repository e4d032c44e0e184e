import numpy as np
import pandas as pd
import pytest

from evaluation.boosting import comparison, protocol
from evaluation.drift.streams import Stream
from tests.scripts.reports import cells, number, tiny_run


def test_every_part_is_reported(tmp_path):
    rows = tiny_run(comparison, tmp_path, "--seeds", "1")
    _, ours, theirs, ratio, *_ = cells(rows, "hotel")
    assert number(ratio) == pytest.approx(number(ours) / number(theirs), abs=0.01)
    assert min(map(number, cells(rows, "accuracy, %"))) > 90
    assert number(cells(rows, "adaptive")[0]) > 0.5


@pytest.mark.parametrize("method", [protocol.OURS, protocol.BOOSTING])
def test_a_batch_is_scored_before_it_is_learned(method):
    x = pd.DataFrame({"a": np.arange(200.0) % 7})
    found = protocol.score(method, Stream(x, np.repeat([1.0, 11.0], 100)), 0, batch=100)
    assert found["loss"] == pytest.approx(10, abs=0.1)
