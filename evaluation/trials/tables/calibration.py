"""Trials of what the estimators say about their own errors, and of the targets' mean and sign."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from evaluation.trials import oracles
from evaluation.trials.runner import Trial
from evaluation.trials.tables import feeding, forms, mishaps
from evaluation.trials.tables.streams import TEST, TRAIN, Stream, Table
from evaluation.trials.tables.subjects import SUBJECTS, Subject

LEVEL = 0.9
BATCH = 1000
RUN = 10  # rows of a sticky stream that are worth one independent row


def _intervals(estimator: Any, X: Any, level: float = LEVEL) -> tuple[np.ndarray, np.ndarray]:
    low, high = estimator.predict_interval(X, level)
    oracles.finite(np.stack([low, high]), "intervals' ends")
    oracles.require((low <= high).all(), f"{np.mean(low > high):.1%} of intervals are reversed")
    return low, high


def _interval_scores(estimator: Any, test: Table) -> np.ndarray:
    """Winkler's score, in deviations of the targets: the width, and a penalty for each miss."""
    low, high = _intervals(estimator, test.frame())
    missed_by = np.abs(test.y - test.y.clip(low, high))
    return (high - low + 2 / (1 - LEVEL) * missed_by) / test.y.std()


def _claims(subject: Subject, estimator: Any, test: Table) -> np.ndarray:
    """For each row: the confidence stated, whether it was right, and an interval's width."""
    if subject.regression:
        low, high = _intervals(estimator, test.frame())
        return np.stack([np.full(len(test), LEVEL), (low <= test.y) & (test.y <= high), high - low])
    probs = subject.answers(estimator, test.frame())
    hits = estimator.classes_[probs.argmax(1)] == test.y
    return np.stack([probs.max(1), hits, np.zeros(len(test))])


def _judge(subject: Subject, stream: Stream, claims: np.ndarray, y: np.ndarray) -> None:
    confidence, hits, widths = claims
    independent = len(hits) / (RUN if stream.target == "sticky" else 1)
    if not subject.regression:
        oracles.calibrated(confidence, hits, independent)
        return
    oracles.covers(hits, LEVEL, at_least=len(np.unique(y)) < len(y), independent=independent)
    oracles.require(
        widths.mean() <= 1.6 * 3.29 * y.std(),  # a Gaussian's is 3.29 deviations wide
        f"intervals are {widths.mean():.3g} wide, for targets that deviate by {y.std():.3g}",
    )


def after_fit(subject: Subject, stream: Stream, mishap: mishaps.Mishap | None, seed: int) -> None:
    rows = stream.draw(seed)
    if mishap is not None:
        mishap.change(rows, np.random.default_rng([seed, 1]))
    estimator, test = subject.fitted(rows[:TRAIN], seed), rows[TRAIN:]
    _judge(subject, stream, _claims(subject, estimator, test), test.y)
    oracles.finite(np.stack(estimator.uncertainty(test[:50].frame())), "uncertainties")
    oracles.finite(estimator.ood_score(test[:50].frame()), "OOD scores")


def _new(subject: Subject, delay: int, seed: int) -> Any:
    """With a ``delay`` of 0 it is given no option."""
    return subject.new(random_state=seed, **({"delay": delay} if delay else {}))


def _in_batches(estimator: Any, rows: Table) -> Iterator[Table]:
    """Each batch of the later half, before the estimator learns it."""
    for start in range(0, len(rows), BATCH):
        batch = rows[start : start + BATCH]
        if start >= len(rows) // 2:
            yield batch
        estimator.partial_fit(batch.frame(), batch.y)


def between_batches(subject: Subject, stream: Stream, delay: int, seed: int) -> None:
    rows, estimator = stream.draw(seed), _new(subject, delay, seed)
    claims = [_claims(subject, estimator, batch) for batch in _in_batches(estimator, rows)]
    _judge(subject, stream, np.concatenate(claims, 1), rows.y)


def delay_does_no_harm(subject: Subject, stream: Stream, seed: int) -> None:
    def scores(delay: int, score: Callable[[Any, Table], np.ndarray]) -> np.ndarray:
        estimator = _new(subject, delay, seed)
        return np.concatenate([score(estimator, b) for b in _in_batches(estimator, rows)])

    rows = stream.draw(seed)
    for score in (subject.losses, _interval_scores) if subject.regression else (subject.losses,):
        without = scores(0, score)
        margin = subject.margin + without.mean() / 4
        what = f"without delay= ({score.__name__.strip('_')})"
        oracles.not_much_worse(scores(BATCH, score), without, margin, what)


def after_a_jump(subject: Subject, seed: int) -> None:
    """Labels come one at a time. From 500 rows after the jump, coverage is back."""
    stream = Stream(True, target="noisy")
    rows = stream.draw(seed, 1400)
    rows.y[500:] += 1000
    estimator, claims = feeding.one_by_one(subject.new(random_state=seed), rows[:1000]), []
    for x, y in zip(forms.dicts(rows[1000:].frame()), rows.y[1000:], strict=True):
        (low,), (high,) = _intervals(estimator, [x])
        claims.append([LEVEL, low <= y <= high, high - low])
        estimator.learn_one(x, y)
    _judge(subject, stream, np.array(claims).T, rows.y[1000:])


def after_two_rows(subject: Subject, seed: int) -> None:
    """Student's t with one degree of freedom gives a width of 11. A fifth of it is asked for."""
    X = np.random.default_rng(seed).standard_normal((3, 4))
    estimator = subject.new(random_state=seed).fit(X[:2], [3.0, 3.1])
    (low,), (high,) = estimator.predict_interval(X[2:], 0.99)
    oracles.require(high - low > 2.2, f"a 99% interval of {low:.3g} to {high:.3g} after two rows")


def after_repeats(subject: Subject, seed: int) -> None:
    """The same rows twenty times over are no more evidence than once."""
    train, test = Stream(subject.regression, target="noisy").split(seed, 300)

    def losses(rows: Table) -> np.ndarray:
        estimator = subject.fitted(rows, seed)
        if subject.regression:
            return subject.losses(estimator, test)
        probs = subject.answers(estimator, test.frame())
        return -np.log(probs[np.arange(TEST), test.y].clip(1e-4))

    repeated = train[np.tile(np.arange(len(train)), 20)]
    oracles.not_much_worse(losses(repeated), losses(train), 2 * subject.margin, "without repeats")


def keeps_the_mean(subject: Subject, stream: Stream, seed: int) -> None:
    """Within the sampling error of the latest 1,000 targets, since a head may forget the rest."""
    train, test = stream.split(seed)
    assert test.expected is not None
    predicted = subject.answers(subject.fitted(train, seed), test.frame())
    oracles.unbiased(predicted, test.expected, 4 * train.y.std() / np.sqrt(1000))


def learns_a_rare_large_target(subject: Subject, seed: int) -> None:
    rows = Stream(True).draw(seed)
    flagged = np.random.default_rng([seed, 1]).permutation(len(rows)) % 100 == 0
    rows.columns["flag"], rows.y = flagged.astype(float), np.where(flagged, 1000.0, 1.0)
    predicted = subject.answers(subject.fitted(rows[:TRAIN], seed), rows[TRAIN:].frame())
    for chosen, allowed in ((flagged[TRAIN:], 250), (~flagged[TRAIN:], 20)):
        oracles.unbiased(predicted[chosen], rows.y[TRAIN:][chosen], allowed)


def keeps_the_sign(subject: Subject, seed: int) -> None:
    rows = Stream(True).draw(seed)
    rows.y = np.exp(2 * rows.columns["x0"])
    predicted = subject.answers(subject.fitted(rows[:TRAIN], seed), rows[TRAIN:].frame())
    negative = np.mean(predicted < 0)
    oracles.require(not negative, f"{negative:.1%} of predictions are negative, and no target was")


def trials() -> Iterator[tuple[str, Trial]]:
    for subject in SUBJECTS:
        for name, trial in _trials_of(subject) if subject.precise else ():
            yield f"tables/{name}/{subject.name}", trial


def _trials_of(subject: Subject) -> Iterator[tuple[str, Trial]]:
    regression = subject.regression
    noisy, sticky = (Stream(regression, target=target) for target in ("noisy", "sticky"))
    targets = ["heavy-tailed", "uneven-noise", "skewed", "counts", "mostly-zero"]
    others = [
        Stream(regression, target=target)
        for target in (targets if regression else ["unrelated", "rare", "bands"])
    ]
    for stream in (noisy, sticky, Stream(regression, "mixed", "noisy"), *others):
        yield f"calibration/fit/{stream}", partial(after_fit, subject, stream, None)
    chosen = ["sentinel-late-run", "level-shift", "gap-at-the-start", "every-row-thrice"]
    chosen += ["stray-target-early", "stray-target-late"] if regression else []
    for name in chosen:
        mishap = (mishaps.OF_COLUMNS | mishaps.OF_TARGETS)[name]
        yield f"calibration/mishap/{name}", partial(after_fit, subject, noisy, mishap)
    for stream in (noisy, sticky):
        yield f"calibration/batches/{stream}", partial(between_batches, subject, stream, 0)
        if subject.forgets:
            yield f"delay/calibration/{stream}", partial(between_batches, subject, stream, BATCH)
    if subject.forgets:
        for stream in (Stream(regression, columns) for columns in ("normal", "mixed", "times")):
            yield f"delay/loss/{stream}", partial(delay_does_no_harm, subject, stream)
    yield "calibration/repeats", partial(after_repeats, subject)
    if regression:
        yield "calibration/two-rows", partial(after_two_rows, subject)
        for stream in others:
            yield f"target/mean/{stream}", partial(keeps_the_mean, subject, stream)
        yield "target/rare-and-large", partial(learns_a_rare_large_target, subject)
        yield "target/sign", partial(keeps_the_sign, subject)
        if subject.forgets:
            yield "calibration/jump", partial(after_a_jump, subject)
