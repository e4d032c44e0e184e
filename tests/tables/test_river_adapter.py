"""The River adapters take mini-batches."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from river import preprocessing

from bayesfly import FlyClassifier, FlyRegressor
from tests.helpers import blobs

X, Y = blobs(300)
FRAME = pd.DataFrame(X, columns=list("abcde"), index=np.arange(300)[::-1])
NAMES = pd.Series(np.array(["mid", "low", "high"])[Y], FRAME.index)


def test_a_pipeline_learns_and_answers_in_batches_under_the_right_names():
    adapter = FlyClassifier("adaptive", random_state=0).to_river()
    assert adapter.predict_many(FRAME).isna().all() and adapter.predict_proba_many(FRAME).empty
    pipeline = preprocessing.StandardScaler() | adapter
    for start in range(0, 300, 100):
        pipeline.learn_many(FRAME.iloc[start : start + 100], NAMES.iloc[start : start + 100])
    labels, probs = pipeline.predict_many(FRAME), pipeline.predict_proba_many(FRAME)
    assert (labels == NAMES).mean() > 0.95 and (probs.idxmax(axis=1) == labels).all()


@pytest.mark.parametrize("form", [pd.DataFrame, pl.from_pandas], ids=["pandas", "polars"])
def test_a_weighted_batch_is_the_estimators_own_partial_fit(form):
    frame, y, weights = form(FRAME), 3.0 * X[:, 0], np.arange(300) % 3
    adapter, estimator = FlyRegressor(random_state=0).to_river(), FlyRegressor(random_state=0)
    assert not adapter.predict_many(frame).to_numpy().any()
    adapter.learn_many(frame, pd.Series(y), w=pd.Series(weights))
    estimator.partial_fit(frame, y, sample_weight=weights)
    found = adapter.predict_many(frame)
    assert type(found) is type(frame["a"])
    assert np.array_equal(found.to_numpy(), estimator.predict(frame))
