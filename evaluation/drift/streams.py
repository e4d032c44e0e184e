"""The streams of the comparison, in time order, and how answers to them are scored."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesfly.evaluation import expected_calibration_error
from evaluation.common import files

ROWS = 20_000
NUMERIC = ("electricity", "weather", "outdoor")
CLASSES = (*NUMERIC, "bank", "flights", "rodents", "occupancy")
REGRESSION = ("bikes", "turbine", "traffic", "hotel", "beijing")
LATE = ("electricity", "weather", "flights")
_TIMES = ("time", "date_time", "scheduled", "arrival_date", "date")
FLOOR = 1e-4  # of a probability in the log loss
_MISSING = -200  # in the air table
SETTLING = 100  # rows that a regression's figures leave out


class Stream(NamedTuple):
    """A table and its targets. Classes are numbered in the order in which they first appear."""

    x: pd.DataFrame
    y: np.ndarray


def read(name: str, tiny: bool) -> Stream:
    """The first rows of a stream. A tiny run gets a made-up one in its place."""
    if name in NUMERIC or tiny:
        numbers, y = files.drifting_stream(name, tiny)
        x = pd.DataFrame(numbers.astype(float)).add_prefix("x")
        if name not in NUMERIC:
            x["time"] = pd.date_range("2020-01-01", periods=len(x), freq="h")
            x["side"] = np.where(x["x0"] > 0, "east", "west")
        if name in REGRESSION:
            y = 50 + 10 * numbers[:, 0] + np.random.default_rng(0).standard_normal(len(y))
    else:
        x, y = raw_table(name, ROWS)
        x = with_parsed_times(x)
    y = y.astype(float) if name in REGRESSION else pd.factorize(y)[0]
    return Stream(x[:ROWS], y[:ROWS])


def air(cleaned: bool, tiny: bool) -> Stream:
    """Hourly readings as `read_csv` gives them, or with -200 made NaN and the time parsed."""
    if tiny:
        x, y = read(REGRESSION[0], tiny)
        times = x.pop("time").dt
        x = x.assign(Date=times.strftime("%d/%m/%Y"), Time=times.strftime("%H.%M.%S"))
        x.loc[::9, "x1"] = _MISSING
    else:
        x, y = raw_table("air")
    return Stream(with_parsed_times(x).replace(_MISSING, np.nan) if cleaned else x, y)


def raw_table(name: str, rows: int | None = None) -> Stream:
    """As `read_csv` gives it."""
    x = pd.read_csv(files.data_file(f"tables/{name}.csv.gz"), nrows=rows, low_memory=False)
    y = x.pop("target").to_numpy()
    return Stream(x, pd.factorize(y)[0] if name in (*CLASSES, "letters") else y.astype(float))


def with_parsed_times(x: pd.DataFrame) -> pd.DataFrame:
    x = x.assign(**{name: pd.to_datetime(x[name]) for name in x.columns.intersection(_TIMES)})
    if "Date" in x:  # of the air table
        x["time"] = pd.to_datetime(x.pop("Date") + x.pop("Time"), format="%d/%m/%Y%H.%M.%S")
    return x


def class_scores(probs: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    """Figures of probabilities (rows, classes), which are all 0 where there was no answer.

    A class's first row counts as a miss, and is left out of the other two figures.
    """
    known = np.ones(len(y), bool)
    known[np.unique(y, return_index=True)[1]] = False
    answered = probs.sum(axis=1) > 0
    given = probs[np.arange(len(y)), y]
    return {
        "accuracy": float(np.mean((probs.argmax(axis=1) == y) & known & answered)),
        "log_loss": float(-np.log(np.maximum(given[known], FLOOR)).mean()),
        "ece": float(expected_calibration_error(probs[known & answered], y[known & answered])),
    }


def regression_scores(predicted: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    return {"error": float(np.abs(predicted - y)[SETTLING:].mean())}
