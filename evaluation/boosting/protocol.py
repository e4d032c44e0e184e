"""Labels come 1,000 at a time. Each batch but the first is predicted, and then learned."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import bayesfly
from evaluation.drift import streams
from evaluation.drift.streams import Stream

BATCH = 1000
OURS, BOOSTING = "bayesfly", "boosting"
_MOST_CATEGORIES = 254  # of a column, for scikit-learn. The rarer ones become missing.

# Learns the rows up to `stop` that it has not had yet, and answers those in the slice.
Method = Callable[[int, slice], np.ndarray]


def score(method: str, stream: Stream, seed: int, batch: int = BATCH) -> dict[str, Any]:
    """The mean absolute error or the log loss, and the seconds of CPU time.

    A row of a class that no batch has brought yet is left out.
    """
    began, y, losses = time.process_time(), stream.y, []
    answer = (_ours if method == OURS else _boosting)(stream, seed)
    for start in range(batch, len(y), batch):
        rows = slice(start, start + batch)
        found = answer(start, rows)
        if y.dtype.kind == "f":
            losses.append(np.abs(found - y[rows]))
        else:  # classes are numbered as they appear
            known = np.flatnonzero(y[rows] < found.shape[1])
            losses.append(-np.log(np.maximum(found[known, y[rows][known]], streams.FLOOR)))
    return {"loss": float(np.concatenate(losses).mean()), "seconds": time.process_time() - began}


def _ours(stream: Stream, seed: int) -> Method:
    (x, y), learned = stream, 0
    kind = bayesfly.FlyRegressor if y.dtype.kind == "f" else bayesfly.FlyClassifier
    model: Any = kind("adaptive", random_state=seed)

    def answer(stop: int, rows: slice) -> np.ndarray:
        nonlocal learned
        model.partial_fit(x[learned:stop], y[learned:stop])
        learned = stop
        return model.predict(x[rows]) if y.dtype.kind == "f" else model.predict_proba(x[rows])

    return answer


def _boosting(stream: Stream, seed: int) -> Method:
    x, y = _with_calendar(streams.with_parsed_times(stream.x)), stream.y
    text = list(x.select_dtypes([object, "string"]))

    def answer(stop: int, rows: slice) -> np.ndarray:
        coded = x.copy()
        for name in text:
            commonest = x[name][:stop].value_counts().index[:_MOST_CATEGORIES]
            coded[name] = pd.Categorical(x[name].where(x[name].isin(commonest)), commonest)
        if y.dtype.kind == "f":
            regressor = HistGradientBoostingRegressor(random_state=seed)
            return regressor.fit(coded[:stop], y[:stop]).predict(coded[rows])
        # Its early stopping splits by class, and refuses a class of one row. That row counts twice.
        single = np.flatnonzero(np.bincount(y[:stop])[y[:stop]] == 1)
        chosen = np.r_[:stop, single]
        classifier = HistGradientBoostingClassifier(random_state=seed)
        classifier.fit(coded.iloc[chosen], y[chosen])
        return classifier.predict_proba(coded[rows])[:, : len(classifier.classes_)]

    return answer


def _with_calendar(x: pd.DataFrame) -> pd.DataFrame:
    for name in x.select_dtypes("datetime"):
        when = x.pop(name)
        x[f"{name} hour"], x[f"{name} weekday"] = when.dt.hour, when.dt.day_of_week
        x[name] = (when - when.min()).dt.total_seconds()
    return x
