"""Trials in which a bad call has to be refused, and to leave no trace."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from evaluation.trials import oracles
from evaluation.trials.runner import Trial
from evaluation.trials.tables import feeding, forms
from evaluation.trials.tables.streams import Stream
from evaluation.trials.tables.subjects import SUBJECTS, Subject

BadCall = Callable[[Any, pd.DataFrame, np.ndarray], object]


def _last(values: Any, value: Any) -> Any:
    return [*values[:-1], value]


def _nested_value(estimator: Any, X: pd.DataFrame, y: np.ndarray) -> None:
    rows = [row | {"new": 1.0} for row in forms.dicts(X)]
    estimator.partial_fit(_last(rows, rows[-1] | {"x0": [1.0, 2.0]}), y)


def _weight(value: float) -> BadCall:
    return lambda model, X, y: model.partial_fit(X, y, sample_weight=_last([1] * len(y), value))


BAD_CALLS: dict[str, BadCall] = {
    "missing-target": lambda model, X, y: model.partial_fit(X, _last(y, np.nan)),
    "missing-target-in-fit": lambda model, X, y: model.fit(X, _last(y, np.nan)),
    "missing-target-of-event": lambda model, X, y: model.learn_one(forms.dicts(X)[0], None),
    "too-few-targets": lambda model, X, y: model.partial_fit(X, y[:-1]),
    "negative-weight": _weight(-1),
    "missing-weight": _weight(np.nan),
    "nested-value": _nested_value,
    "array-too-narrow": lambda model, X, y: model.partial_fit(X[["x0", "x1"]].to_numpy(), y),
    "no-known-key": lambda model, X, y: model.predict(forms.dicts(X.rename(columns=str.upper))),
}
FOR_EVERY_HEAD = {"missing-target", "nested-value", "no-known-key"}


def _answers(subject: Subject, call: BadCall | None, seed: int) -> np.ndarray:
    """After some rows, the bad call and more rows. The call has new categories and targets."""
    train, test = Stream(subject.regression, "mixed").split(seed, 200, 100)
    estimator = subject.fitted(train[:100], seed)
    if call is not None:
        bad = Stream(subject.regression, "mixed").draw(seed + 1, 600)
        oracles.refused(lambda: call(estimator, bad.frame().assign(shop="new"), bad.y + 5))
    return subject.answers(feeding.in_calls(estimator, train[100:], []), test.frame())


_undisturbed = cache(_answers)


def leaves_no_trace(subject: Subject, call: BadCall, seed: int) -> None:
    found, expected = _answers(subject, call, seed), _undisturbed(subject, None, seed)
    oracles.same(found, expected, "after the refusal")


def outgrows_the_limit(subject: Subject, seed: int) -> None:
    """Classes times categories may pass what a head can hold. If so, the refusal is clean."""
    rows = [{"id": f"customer {i}"} for i in range(6000)]
    y, estimator = np.arange(6000) % 2, subject.new(random_state=seed)
    asked = rows[:5] + rows[-5:]
    estimator.partial_fit(rows[:20], y[:20], classes=range(4200))
    before = subject.answers(estimator, asked)
    try:
        estimator.partial_fit(rows, y)
    except oracles.REFUSALS:
        oracles.same(subject.answers(estimator, asked), before, "after the refusal")
    subject.answers(estimator, asked)


def trials() -> Iterator[tuple[str, Trial]]:
    for subject in SUBJECTS:
        for name, call in BAD_CALLS.items():
            if subject.precise or name in FOR_EVERY_HEAD:
                yield (
                    f"tables/refusal/{name}/{subject.name}",
                    partial(leaves_no_trace, subject, call),
                )
        if subject.forgets and not subject.regression:
            yield f"tables/refusal/too-large/{subject.name}", partial(outgrows_the_limit, subject)
