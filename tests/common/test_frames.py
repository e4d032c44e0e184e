"""Networks read every library's tables by the names of their columns."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from bayesfly import fit_stream, predict
from tests.helpers import assert_same, blobs, fly

X, Y = blobs()
FRAME = pd.DataFrame(X, columns=["a", "b", "c", "column_names", "collect"])
FORMS = {
    "pyarrow": pa.Table.from_pandas,
    "record batch": pa.RecordBatch.from_pandas,
    "polars": pl.from_pandas,
    "dask": lambda frame: dd.from_pandas(frame, npartitions=3),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_columns_are_matched_by_name(form):
    model, expected, turned = fly("full"), fly("full"), FRAME.iloc[:, ::-1]
    fit_stream(model, [(form(FRAME[:30]), Y[:30]), (form(turned[30:]), Y[30:])], seed=0)
    fit_stream(expected, [(FRAME[:30], Y[:30]), (FRAME[30:], Y[30:])], seed=0)
    assert_same(model, expected)
    assert np.array_equal(
        predict(model, form(turned), seed=0).probs, predict(model, X, seed=0).probs
    )
    with pytest.raises(ValueError, match=r"missing \['a'\], unexpected \['A'\]"):
        predict(model, form(FRAME.rename(columns={"a": "A"})))


def test_a_lazy_frame_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"LazyFrame: pass x.collect\(\)"):
        fit_stream(fly(), (pl.from_pandas(FRAME).lazy(), Y))
