"""Class labels of other types than numbers and text."""

import decimal
import enum

import pandas as pd
import pytest

import bayesfly
from tests.tables.streams import classifier, four_blobs

X, _ = four_blobs()


class Size(enum.Enum):
    SMALL, LARGE = "s", "l"


@pytest.mark.parametrize(
    "names",
    [
        list(Size),
        list(enum.IntEnum("Level", "LOW HIGH")),
        [decimal.Decimal("0.5"), decimal.Decimal("2")],
        list(pd.interval_range(0, 2)),
        [("a", 1), ("b", 2)],
    ],
    ids=lambda names: type(names[0]).__name__,
)
def test_unusual_labels_survive_a_checkpoint(names, tmp_path):
    model = classifier()
    for label in (0, 1, 1, 0):
        model.learn_one({"x": label}, names[label])
    model.save(tmp_path / "file")
    loaded = list(bayesfly.load(tmp_path / "file").predict_proba_one({"x": 0}))
    assert loaded == names and type(loaded[0]) is type(names[0])


def test_labels_that_look_alike_warn_and_those_that_cannot_be_saved_are_refused():
    model = classifier().fit(X[:2], [1, 2])
    with pytest.warns(UserWarning, match="labels 1 and '1'"):
        model.partial_fit(X[:1], ["1"])
    with pytest.raises(TypeError, match="could not be saved"):
        model.partial_fit(X[:1], [object()])
    assert model.n_samples_seen_ == 3 and len(model.classes_) == 3
