"""Every oracle of the trial suite passes a sound little regressor, and fails one with a fault."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from evaluation.trials import oracles
from evaluation.trials.tables import (
    accuracy,
    calibration,
    equivalence,
    feeding,
    forms,
    mishaps,
    orders,
    refusals,
)
from evaluation.trials.tables.streams import Stream
from evaluation.trials.tables.subjects import Subject


class Line:
    """Least squares on x0, over all rows whose x0 is not wild."""

    def __init__(self, random_state):
        self.x = self.y = np.empty(0)

    def read(self, X):
        return pd.DataFrame(X)["x0"].to_numpy(float)

    def kept(self):
        return np.abs(self.x) < 100

    def fit(self, X, y):
        return self.partial_fit(X, y)

    def partial_fit(self, X, y):
        if len(X) != len(y):
            raise ValueError("X and y differ in length")
        self.x, self.y = np.append(self.x, self.read(X)), np.append(self.y, y)
        return self

    def at(self, x):
        return np.polyval(np.polyfit(self.x[self.kept()], self.y[self.kept()], 1), x)

    def predict(self, X):
        return self.at(self.read(X))

    def predict_interval(self, X, level):
        half = np.quantile(np.abs(self.y - self.at(self.x)), level)
        return self.predict(X) - half, self.predict(X) + half

    def uncertainty(self, X):
        return np.ones((3, len(X)))

    def ood_score(self, X):
        return np.zeros(len(X))


class Threshold(Line):
    """The true probabilities of the noisy classes."""

    classes_, slope = np.array([0, 1]), 1.5

    def predict_proba(self, X):
        return stats.logistic.cdf(np.outer(self.read(X), [-self.slope, self.slope]))


def faulty(base=Line, **methods):
    return type("Faulty", (base,), methods)


def widened(factor):
    def predict_interval(self, X, level):
        middle = self.predict(X)
        return [middle + factor * (end - middle) for end in Line.predict_interval(self, X, level)]

    return faulty(predict_interval=predict_interval)


def learns_then_refuses(self, X, y):
    Line.partial_fit(self, X[: len(y)], y)
    return Line.partial_fit(self, X[len(y) :], [])


def misreads_dicts(self, X):
    return Line.read(self, X).round(0 if isinstance(X, list) else 9)


def one_wild_answer(self, X):
    return Line.predict(self, X) + 1000 * (np.arange(len(X)) == 0)


def trial(function, *arguments):
    return lambda subject, seed: function(subject, *arguments, seed)


LINEAR, NOISY = Stream(True), Stream(True, target="noisy")
REFERENCE = trial(accuracy.near_the_references, LINEAR)
COVERAGE = trial(calibration.after_fit, NOISY, None)
CONFIDENCE = trial(calibration.after_fit, Stream(False, target="noisy"), None)
REFUSAL = trial(refusals.leaves_no_trace, refusals.BAD_CALLS["too-few-targets"])
FAULTS = {
    "flat": (REFERENCE, faulty(predict=lambda self, X: np.full(len(X), 10)), "for a linear fit"),
    "one wild answer": (REFERENCE, faulty(predict=one_wild_answer), "for a linear fit"),
    "NaN": (REFERENCE, faulty(predict=lambda self, X: np.full(len(X), np.nan)), "not finite"),
    "trusts sentinels": (
        trial(accuracy.survives, LINEAR, mishaps.OF_COLUMNS["sentinel-early-run"]),
        faulty(kept=lambda self: slice(None)),
        "on the clean stream",
    ),
    "forgets": (
        trial(accuracy.ignores_the_order, orders.ORDERS["by-target-within-pages"]),
        faulty(kept=lambda self: slice(-20, None)),
        "when shuffled",
    ),
    "misreads dicts": (
        trial(equivalence.in_another_form, forms.TYPED["dicts"]),
        faulty(read=misreads_dicts),
        "differ by",
    ),
    "loses rows when copied": (
        trial(equivalence.interrupted, feeding.INTERRUPTIONS["copied"]),
        faulty(__getstate__=lambda self: {"x": self.x[-50:], "y": self.y[-50:]}),
        "differ by",
    ),
    "narrow": (COVERAGE, widened(0.6), "intervals cover"),
    "wide": (COVERAGE, widened(2), "intervals cover 100|intervals cover 99"),
    "biased": (
        trial(calibration.keeps_the_mean, Stream(True, target="mostly-zero")),
        faulty(predict=lambda self, X: np.full(len(X), np.median(self.y))),
        "on average",
    ),
    "overconfident": (CONFIDENCE, faulty(Threshold, slope=6), "ECE"),
    "unnormalised": (
        CONFIDENCE,
        faulty(Threshold, predict_proba=lambda self, X: np.ones((len(X), 2))),
        "sum of 1",
    ),
    "learns, then refuses": (REFUSAL, faulty(partial_fit=learns_then_refuses), "after the refusal"),
    "refuses nothing": (
        REFUSAL,
        faulty(partial_fit=lambda self, X, y: Line.partial_fit(self, X[: len(y)], y)),
        "accepted",
    ),
}


@pytest.mark.parametrize(("run", "kind", "failure"), FAULTS.values(), ids=FAULTS)
def test_a_trial_passes_the_sound_learner_and_fails_the_faulty_one(run, kind, failure):
    sound = kind.__base__
    for seed in range(3):
        run(Subject("sound", sound, regression=sound is Line), seed)
    with pytest.raises(oracles.OracleError, match=failure):
        run(Subject("faulty", kind, regression=sound is Line), 0)
