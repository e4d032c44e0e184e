"""The forms in which users hold one and the same pandas frame."""

import csv
import io
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from scipy import sparse


class Form(NamedTuple):
    of: Callable[[pd.DataFrame], Any]
    columns: str = "mixed"  # the kind that it is tried on
    refusable: bool = False  # whether an error is a right answer too


def dicts(frame: pd.DataFrame) -> list[dict[Any, Any]]:
    return frame.to_dict("records")


def _without_gaps(frame: pd.DataFrame) -> list[dict[Any, Any]]:
    """Only the first dict keeps its gaps, so that the columns come in the same order."""
    first, *others = dicts(frame)
    return [first, *({k: v for k, v in row.items() if not pd.isna(v)} for row in others)]


def _read_as_csv(frame: pd.DataFrame) -> list[dict[str, str]]:
    return list(csv.DictReader(io.StringIO(frame.to_csv(index=False))))


def _first_value(text: str) -> Callable[[pd.DataFrame], list[dict[str, str]]]:
    def form(frame: pd.DataFrame) -> list[dict[str, str]]:
        rows = _read_as_csv(frame)
        rows[0]["x0"] = text
        return rows

    return form


def _spelled(pattern: str) -> Callable[[pd.DataFrame], pd.DataFrame]:
    return lambda frame: frame.assign(when=frame["when"].dt.strftime(pattern))


def _in_zone(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.assign(when=frame["when"].dt.as_unit("ns").dt.tz_localize("UTC"))


FOR_EVERY_HEAD = {"dicts", "array", "csv-integers", "csv-starts-with-NA", "iso-times"}
# These hold the very same values, and so get the very same answers.
TYPED = {
    "dicts": Form(dicts),
    "dicts-without-gaps": Form(_without_gaps),
    "polars": Form(pl.from_pandas),
    "pyarrow": Form(pa.Table.from_pandas),
    "objects": Form(lambda frame: frame.astype(object)),
    "nullable": Form(lambda frame: frame.convert_dtypes()),
    "narrow-types": Form(
        lambda frame: frame.astype({"x0": "float32", "count": "uint8", "shop": "category"})
    ),
    "decimals": Form(lambda frame: frame.assign(x0=frame["x0"].map(Decimal))),
    "nanoseconds-in-utc": Form(_in_zone),
    "other-index": Form(lambda frame: frame.set_axis(np.arange(len(frame))[::-1] // 2)),
    "array": Form(lambda frame: np.asfortranarray(frame), "normal"),
    "lists": Form(lambda frame: frame.to_numpy().tolist(), "integers"),
    "sparse-matrix": Form(lambda frame: sparse.csr_array(frame.to_numpy()), "sparse"),
    "flags-as-numbers": Form(lambda frame: frame.astype(float), "flags"),
}
# Here a column's kind has to be inferred, which may take some rows.
TEXT = {
    "csv": Form(_read_as_csv),
    "csv-integers": Form(_read_as_csv, "integers"),
    "csv-starts-empty": Form(_first_value(""), "normal"),
    "csv-starts-with-NA": Form(_first_value("NA"), "normal"),
    "padded-numbers": Form(lambda frame: frame.map("{:12.4e}".format), "normal"),
    "iso-times": Form(_spelled("%Y-%m-%dT%H:%M:%S"), "times"),
    "iso-times-in-utc": Form(_spelled("%Y-%m-%d %H:%M:%SZ"), "times"),
    "times-with-month-names": Form(_spelled("%d %b %Y %H:%M"), "times"),
    "times-day-first": Form(_spelled("%d/%m/%Y %H:%M"), "times", refusable=True),
}
