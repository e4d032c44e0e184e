"""Trials of rare situations, each with a table of its own."""

import pickle
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.utils.validation import has_fit_parameter

from evaluation.trials import oracles
from evaluation.trials.runner import Trial
from evaluation.trials.tables import forms
from evaluation.trials.tables.streams import Stream, Table
from evaluation.trials.tables.subjects import SUBJECTS, Subject

LABELS = {
    "past-int64": np.array([2**63 + 5, 2**64 - 1], np.uint64),
    "past-int64-and-small": np.array([3, 2**64 - 1], np.uint64),
    "past-int64-as-list": np.array([3, 2**63 + 5], object),
    "past-float-precision": np.array([2**60, 2**60 + 1]),
    "negative": np.array([-1, 1]),
    "text": np.array(["no", "NA"], object),
    "booleans": np.array([False, True]),
}


def returns_the_labels(subject: Subject, labels: np.ndarray, seed: int) -> None:
    train, test = Stream(False, "flags").split(seed, 200, 50)
    y = labels[train.y]
    estimator = subject.new(random_state=seed)
    estimator.fit(train.frame(), y.tolist() if y.dtype == object else y)
    found, expected = set(estimator.predict(test.frame()).tolist()), set(labels.tolist())
    oracles.require(found == expected, f"the labels {expected} came back as {found}")


def long_easy_stretch(subject: Subject, seed: int) -> None:
    """Three shops for a long time, then many new ones. The target is the shop's parity."""
    rng = np.random.default_rng(seed)
    shops = np.concatenate([rng.integers(3, size=60_000), rng.integers(3, 50, size=3500)])
    names = np.array([f"shop {shop}" for shop in range(50)], object)[shops]
    y = shops % 2 * (1.0 if subject.regression else 1)
    rows = Table({"shop": names}, y, y if subject.regression else None)
    estimator = subject.new(random_state=seed)
    for part in (rows[:60_000], rows[60_000:-500]):
        estimator.partial_fit(part.frame(), part.y)
    losses = subject.losses(estimator, rows[-500:])
    oracles.not_much_worse(losses, np.zeros(500), 0.2, "for a table of the shops")


def names_that_look_alike(subject: Subject, seed: int) -> None:
    """The columns 1 and "1" are told apart in any order, or refused."""
    train, test = Stream(subject.regression).split(seed, 600, 100)
    learned, asked = (rows.frame().rename(columns={"x0": 1, "x1": "1"}) for rows in (train, test))
    for form in (forms.dicts, lambda frame: frame):
        try:
            estimator = subject.new(random_state=seed).fit(form(learned), train.y)
            found = subject.answers(estimator, form(asked.iloc[:, ::-1]))
        except oracles.REFUSALS:
            continue
        oracles.same(found, subject.answers(estimator, form(asked)), "columns reversed")
        plain = subject.losses(subject.fitted(train, seed), test)
        losses = subject.losses(estimator, test, form(asked))
        oracles.not_much_worse(losses, plain, 2 * subject.margin, "with other names")


def few_rows(subject: Subject, seed: int) -> None:
    """Answers are well formed from the first row on, also for rows far from all that were seen."""
    train, test = Stream(subject.regression, "mixed").split(seed, 5, 20)
    estimator, X = subject.new(random_state=seed), test.frame()
    for row in range(len(train)):
        estimator.partial_fit(train[row : row + 1].frame(), train.y[row : row + 1])
        for asked in (X, X.assign(x0=1e30, x1=np.nan, shop="nowhere")):
            subject.answers(estimator, asked)
            oracles.finite(estimator.ood_score(asked), "OOD scores")


def weights_count(subject: Subject, seed: int) -> None:
    """Half of the rows have another row's target, and a thousandth of the weight."""
    train, test = Stream(subject.regression).split(seed)
    estimator, rng = subject.new(random_state=seed), np.random.default_rng([seed, 1])
    named = has_fit_parameter(estimator, "sample_weight")
    oracles.require(named, "scikit-learn finds no sample_weight among the arguments of fit")
    wrong = rng.random(len(train)) < 0.5
    clean = subject.losses(subject.fitted(train[~wrong], seed), test)
    y = np.where(wrong, rng.permutation(train.y), train.y)
    estimator.fit(train.frame(), y, sample_weight=np.where(wrong, 0.001, 1))
    losses = subject.losses(estimator, test)
    oracles.not_much_worse(losses, clean, 2 * subject.margin, "without the light rows")


def stores_no_raw_value(subject: Subject, seed: int) -> None:
    train, _ = Stream(subject.regression).split(seed)
    numbers = np.random.default_rng([seed, 1]).integers(10**11, 10**12, len(train))
    train.columns["customer"] = numbers
    estimator = subject.fitted(train, seed)
    with tempfile.TemporaryDirectory() as folder:
        estimator.save(path := Path(folder, "estimator.safetensors"))
        stored = {"file": path.read_bytes(), "pickle": pickle.dumps(estimator)}
    for name, data in stored.items():
        words = np.concatenate(
            [np.frombuffer(data, "i8", (len(data) - i) // 8, i) for i in range(8)]
        )
        found = np.isin(np.stack([numbers, numbers.astype(float).view("i8")]), words).any(0)
        oracles.require(not found.any(), f"the {name} holds {found.sum()} customers' numbers")


def trials() -> Iterator[tuple[str, Trial]]:
    for subject in SUBJECTS:
        chosen = [names_that_look_alike, few_rows, stores_no_raw_value]
        chosen += [weights_count] * subject.precise + [long_easy_stretch] * subject.forgets
        for trial in chosen:
            name = trial.__name__.replace("_", "-")
            yield f"tables/corner/{name}/{subject.name}", partial(trial, subject)
        for name, labels in () if subject.regression else LABELS.items():
            yield (
                f"tables/labels/{name}/{subject.name}",
                partial(returns_the_labels, subject, labels),
            )
