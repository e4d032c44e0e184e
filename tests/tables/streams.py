"""Small made-up streams for the estimators' tests."""

import numpy as np
import pandas as pd

from bayesfly import FlyClassifier, FlyRegressor

HEADS = ("adaptive", "full", "dirichlet", "mean-field")


def classifier(head="adaptive", **options):
    sizes = {} if head == "adaptive" else {"kenyon_cells": 300, "coding_level": 0.1, "warm_up": 32}
    sizes |= {"kenyon_cells": 1000, "coding_level": 0.02} if head == "dirichlet" else {}
    return FlyClassifier(head, **{"random_state": 0} | sizes | options)


def regressor(head="adaptive", **options):
    sizes = {} if head == "adaptive" else {"kenyon_cells": 300, "warm_up": 32}
    return FlyRegressor(head, **{"random_state": 0} | sizes | options)


def four_blobs(n=1500):
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=n)
    return 1.6 * np.random.default_rng(1).normal(size=(4, 8))[y] + rng.normal(size=(n, 8)), y


def shop(n=120):
    """A table with a column of each kind, gaps in each, and one that starts late."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "price": rng.normal(100, 20, n),
            "city": rng.choice(["Oslo", "Lima", "Pune", None], n),
            "when": pd.date_range("2024-03-29", periods=n, freq="47min"),
            "wait": pd.to_timedelta(rng.integers(1000, size=n), unit="s"),
            "member": rng.random(n) < 0.5,
            "visits": rng.integers(9, size=n),
            "rating": np.where(np.arange(n) < 45, np.nan, rng.random(n)),
        }
    )
    frame.loc[[3, 50], ["price", "when", "wait"]] = None
    amount = frame.price.fillna(100) + 60 * (frame.city == "Oslo") + rng.normal(size=n)
    return frame, amount.to_numpy()


def answers(estimator, x):
    return estimator.predict_proba(x) if hasattr(estimator, "classes_") else estimator.predict(x)
