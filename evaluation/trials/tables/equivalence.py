"""Trials in which two ways of doing the same thing have to give the same answers."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import pandas as pd

from evaluation.trials import oracles
from evaluation.trials.runner import Trial
from evaluation.trials.tables import feeding, forms
from evaluation.trials.tables.streams import Stream, Table
from evaluation.trials.tables.subjects import SUBJECTS, Subject

CUTS = [100, 600]


def _rows(subject: Subject, seed: int, columns: str = "mixed") -> tuple[Table, pd.DataFrame]:
    train, test = Stream(subject.regression, columns).split(seed, 700, 100)
    return train, test.frame()


@cache
def _answers(subject: Subject, seed: int, columns: str = "mixed") -> np.ndarray:
    train, X = _rows(subject, seed, columns)
    return subject.answers(subject.fitted(train, seed), X)


@cache
def _answers_in_calls(subject: Subject, seed: int) -> np.ndarray:
    train, X = _rows(subject, seed)
    return subject.answers(feeding.in_calls(subject.new(random_state=seed), train, CUTS), X)


def in_another_form(subject: Subject, form: forms.Form, seed: int) -> None:
    train, X = _rows(subject, seed, form.columns)
    estimator = subject.new(random_state=seed).fit(form.of(train.frame()), train.y)
    expected = _answers(subject, seed, form.columns)
    oracles.same(subject.answers(estimator, form.of(X)), expected, "learned in this form")
    oracles.same(subject.answers(estimator, X), expected, "then asked with a frame")


def interrupted(subject: Subject, between: feeding.Feed, seed: int) -> None:
    train, X = _rows(subject, seed)
    estimator = feeding.in_calls(subject.new(random_state=seed), train, CUTS, between)
    oracles.same(subject.answers(estimator, X), _answers_in_calls(subject, seed), "interrupted")


def fitted_again(subject: Subject, seed: int) -> None:
    train, X = _rows(subject, seed)
    estimator = subject.fitted(_rows(subject, seed + 1, "skewed")[0][:50], seed)
    estimator.fit(train.frame(), train.y)
    oracles.same(subject.answers(estimator, X), _answers(subject, seed), "after an earlier fit")


def with_weights_of_one(subject: Subject, seed: int) -> None:
    train, X = _rows(subject, seed)
    estimator = subject.new(random_state=seed)
    estimator.fit(train.frame(), train.y, sample_weight=np.ones(len(train)))
    oracles.same(subject.answers(estimator, X), _answers(subject, seed), "with weights of 1")


def asked_otherwise(subject: Subject, seed: int) -> None:
    train, X = _rows(subject, seed)
    estimator, expected = subject.fitted(train, seed), _answers(subject, seed)
    oracles.same(subject.answers(estimator, X.iloc[:, ::-1]), expected, "columns reversed")
    oracles.same(subject.answers(estimator, X[::-1])[::-1], expected, "rows reversed")
    oracles.same(subject.answers(estimator, X[5:6]), expected[5:6], "one row alone")


def with_codes_retyped(subject: Subject, codes: np.ndarray, later: np.ndarray, seed: int) -> None:
    """Categories are learned as ``codes``, and asked for as ``later``."""
    train, X = _rows(subject, seed, "categories")
    shops = np.unique(train.columns["shop"])
    train.columns["shop"] = codes[np.searchsorted(shops, train.columns["shop"])]
    estimator = subject.fitted(train, seed, categorical=["shop"])
    asked = np.searchsorted(shops, X["shop"].to_numpy(object))
    expected, found = (subject.answers(estimator, X.assign(shop=c[asked])) for c in (codes, later))
    oracles.same(found, expected, f"{codes[0]!r} as {later[0]!r}")


_NUMBERS = 1010 + 7 * np.arange(12)
CODES = {
    "padded-text-as-integer": (np.array([f"{code:05}" for code in _NUMBERS], object), _NUMBERS),
    "integer-as-float": (_NUMBERS, _NUMBERS.astype(float)),
    "float-as-text": (_NUMBERS.astype(float), _NUMBERS.astype(str).astype(object)),
    "float32-as-float64": ((_NUMBERS / 100).astype(np.float32), _NUMBERS / 100),
}


def trials() -> Iterator[tuple[str, Trial]]:
    for subject in SUBJECTS:
        for name, form in forms.TYPED.items():
            if subject.default or name in forms.FOR_EVERY_HEAD:
                yield f"tables/form/{name}/{subject.name}", partial(in_another_form, subject, form)
        for name, between in feeding.INTERRUPTIONS.items():
            yield f"tables/same/{name}/{subject.name}", partial(interrupted, subject, between)
        for name, pair in CODES.items():
            yield f"tables/code/{name}/{subject.name}", partial(with_codes_retyped, subject, *pair)
        for trial in [with_weights_of_one, asked_otherwise] + [fitted_again] * subject.default:
            name = trial.__name__.replace("_", "-")
            yield f"tables/same/{name}/{subject.name}", partial(trial, subject)
