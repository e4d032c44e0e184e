"""Trials of the loss: against simple references, and after mishaps, sorting and other feeding."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from evaluation.trials import oracles
from evaluation.trials.runner import Trial
from evaluation.trials.tables import feeding, forms, mishaps, orders, references
from evaluation.trials.tables.streams import CLASSES, COLUMNS, TARGETS, TRAIN, Stream
from evaluation.trials.tables.subjects import SUBJECTS, Subject


@cache
def clean_losses(subject: Subject, stream: Stream, seed: int) -> np.ndarray:
    train, test = stream.split(seed)
    return subject.losses(subject.fitted(train, seed), test)


@cache
def _reference_losses(stream: Stream, seed: int) -> tuple[np.ndarray, np.ndarray]:
    train, test = stream.split(seed)
    return references.mean_losses(train, test), references.linear_losses(train, test)


def near_the_references(subject: Subject, stream: Stream, seed: int) -> None:
    """It gains most of what a linear fit gains over the mean."""
    mean, linear = _reference_losses(stream, seed)
    gain = max(mean.mean() - linear.mean(), 0)
    margin = 2 * subject.margin + (0.15 if subject.precise else 0.4) * gain
    best, name = (linear, "a linear fit") if gain else (mean, "the mean")
    oracles.not_much_worse(clean_losses(subject, stream, seed), best, margin, f"for {name}")


def survives(subject: Subject, stream: Stream, mishap: mishaps.Mishap, seed: int) -> None:
    rows = stream.draw(seed)
    mishap.change(rows, np.random.default_rng([seed, 1]))
    train, test = rows[:TRAIN], rows[TRAIN:]
    more_cells = {"kenyon_cells": 1000 if subject.precise else None}  # None is the default
    options = more_cells if mishap.dilutes and not subject.forgets else {}
    try:
        estimator = subject.fitted(train, seed, **options)
    except oracles.REFUSALS:
        if mishap.refusable:
            return
        raise
    clean, margin = clean_losses(subject, stream, seed), subject.margin
    if mishap.misleads or (mishap.drift and not subject.forgets):
        margin += 0.05 + 1.5 * references.linear_losses(train, test).mean()
    margin += clean.mean() / 4
    oracles.not_much_worse(subject.losses(estimator, test), clean, margin, "on the clean stream")


def ignores_the_order(subject: Subject, order: orders.Order, seed: int) -> None:
    stream = Stream(subject.regression, order.columns)
    train, test = stream.split(seed)
    losses = subject.losses(subject.fitted(order.sort(train), seed), test)
    clean = clean_losses(subject, stream, seed)
    oracles.not_much_worse(losses, clean, subject.margin + clean.mean() / 4, "when shuffled")


def reads_text(subject: Subject, form: forms.Form, seed: int) -> None:
    stream = Stream(subject.regression, form.columns)
    train, test = stream.split(seed)
    try:
        estimator = subject.new(random_state=seed).fit(form.of(train.frame()), train.y)
    except oracles.REFUSALS:
        if form.refusable:
            return
        raise
    losses = subject.losses(estimator, test, form.of(test.frame()))
    clean = clean_losses(subject, stream, seed)
    oracles.not_much_worse(losses, clean, subject.margin + clean.mean() / 4, "on typed columns")


def takes_the_feed(subject: Subject, feed: feeding.Feed, seed: int) -> None:
    stream = Stream(subject.regression)
    train, test = stream.split(seed)
    losses = subject.losses(feed(subject.new(random_state=seed), train), test)
    clean = clean_losses(subject, stream, seed)
    oracles.not_much_worse(losses, clean, subject.margin + clean.mean() / 4, "after fit")


def trials() -> Iterator[tuple[str, Trial]]:
    for subject in SUBJECTS:
        for name, trial in _trials_of(subject):
            yield f"tables/{name}/{subject.name}", trial


def _trials_of(subject: Subject) -> Iterator[tuple[str, Trial]]:
    regression, variants = subject.regression, None if subject.default or subject.forgets else 1
    streams = [Stream(regression, columns) for columns in COLUMNS]
    kinds = ("normal", "mixed") if subject.default else ("normal",)
    for target in [*(TARGETS if regression else CLASSES)][1:]:
        streams += [Stream(regression, columns, target) for columns in kinds]
    for stream in streams:
        yield f"reference/{stream}", partial(near_the_references, subject, stream)
    of_targets = mishaps.OF_TARGETS if regression else mishaps.OF_CLASSES
    for name, mishap in (mishaps.OF_COLUMNS | of_targets).items():
        for stream in (Stream(regression, columns) for columns in mishap.columns[:variants]):
            yield f"mishap/{name}/{stream}", partial(survives, subject, stream, mishap)
    if subject.any_order:
        for name, order in orders.ORDERS.items():
            yield f"order/{name}", partial(ignores_the_order, subject, order)
    for name, form in forms.TEXT.items():
        if subject.default or name in forms.FOR_EVERY_HEAD:
            yield f"text/{name}", partial(reads_text, subject, form)
    for name, feed in feeding.FEEDS.items():
        yield f"feed/{name}", partial(takes_the_feed, subject, feed)
