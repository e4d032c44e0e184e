"""Ways to hand the same rows to an estimator. Each returns the estimator that has learned them."""

import copy
import pickle
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import bayesfly
from evaluation.trials.tables import forms
from evaluation.trials.tables.streams import Table

Feed = Callable[[Any, Table], Any]


def in_calls(estimator: Any, rows: Table, cuts: list[int], between: Feed | None = None) -> Any:
    for start, stop in pairwise([0, *cuts, len(rows)]):
        part = rows[start:stop]
        estimator.partial_fit(part.frame(), part.y)
        estimator = estimator if between is None else between(estimator, part)
    return estimator


def one_by_one(estimator: Any, rows: Table) -> Any:
    for x, y in zip(forms.dicts(rows.frame()), rows.y.tolist(), strict=True):
        estimator.learn_one(x, y)
    return estimator


def _events_then_table(estimator: Any, rows: Table) -> Any:
    return in_calls(one_by_one(estimator, rows[:30]), rows[30:], [])


def _table_then_events(estimator: Any, rows: Table) -> Any:
    return one_by_one(in_calls(estimator, rows[:-30], []), rows[-30:])


def _with_weightless_rows(estimator: Any, rows: Table) -> Any:
    """Each row is followed by one of weight 0, with a wild value and another row's target."""
    twice = rows[np.arange(2 * len(rows)) // 2]
    twice.columns["x0"][1::2], twice.y[1::2] = 1e6, rows.y[::-1]
    return estimator.fit(twice.frame(), twice.y, sample_weight=np.tile([1, 0], len(rows)))


def _column_comes_late(form: Callable[[Any], Any]) -> Feed:
    def feed(estimator: Any, rows: Table) -> Any:
        estimator.partial_fit(form(rows[:100].frame().drop(columns="x0")), rows.y[:100])
        return estimator.partial_fit(form(rows[100:].frame()), rows.y[100:])

    return feed


def _column_is_absent(estimator: Any, rows: Table) -> Any:
    in_calls(estimator, rows[:700], [])
    estimator.partial_fit(rows[700:800].frame().drop(columns="x1"), rows.y[700:800])
    return in_calls(estimator, rows[800:], [])


def _saved(estimator: Any, rows: Table) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        estimator.save(path := Path(folder, "estimator.safetensors"))
        return bayesfly.load(path)


def _asked(estimator: Any, rows: Table) -> Any:
    """It is asked about rows unlike any that it has seen."""
    strange = rows.frame().assign(x0=1e6, shop="nowhere")
    estimator.predict(strange), estimator.ood_score(strange)
    estimator.predict_one(forms.dicts(strange)[0])
    return estimator


# These are about as good as `fit`.
FEEDS: dict[str, Feed] = {
    "batches": lambda estimator, rows: in_calls(estimator, rows, [*range(100, len(rows), 100)]),
    "uneven-batches": lambda estimator, rows: in_calls(estimator, rows, [1, 2, 5, 511, 513, 1400]),
    "events-then-table": _events_then_table,
    "table-then-events": _table_then_events,
    "weightless-rows": _with_weightless_rows,
    "dicts-gain-a-column": _column_comes_late(forms.dicts),
    "frames-gain-a-column": _column_comes_late(lambda frame: frame),
    "frames-lose-a-column": _column_is_absent,
}
# Between two calls, these change nothing.
INTERRUPTIONS: dict[str, Feed] = {
    "saved": _saved,
    "pickled": lambda estimator, rows: pickle.loads(pickle.dumps(estimator)),
    "copied": lambda estimator, rows: copy.deepcopy(estimator),
    "asked": _asked,
}
