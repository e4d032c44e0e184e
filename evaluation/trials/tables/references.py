"""Simple learners that the estimators are compared with."""

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, Ridge

from evaluation.trials.tables.streams import Table


def mean_losses(train: Table, test: Table) -> np.ndarray:
    """Those of the mean target, or of the commonest class."""
    guess = np.bincount(train.y).argmax() if train.expected is None else train.y.mean()
    return test.losses(np.full(len(test), guess))


def linear_losses(train: Table, test: Table) -> np.ndarray:
    """Those of ridge or logistic regression on all training rows, which forgets none."""
    if len(np.unique(train.y)) == 1:
        return mean_losses(train, test)
    X = _features(pd.concat([train.frame(), test.frame()], ignore_index=True))
    model = LogisticRegression(max_iter=500) if train.expected is None else Ridge()
    return test.losses(model.fit(X[: len(train)], train.y).predict(X[len(train) :]))


def _features(frame: pd.DataFrame) -> np.ndarray:
    """Numbers clipped and standardised, and an indicator for each category and each hour."""
    parts = []
    for _, column in frame.items():
        if column.dtype.kind in "fiub":
            numbers = column.astype(float)
            numbers = numbers.clip(*numbers.quantile([0.01, 0.99]))
            parts.append(((numbers - numbers.mean()) / (numbers.std() or 1)).fillna(0))
        else:
            parts.append(pd.get_dummies(column.dt.hour if column.dtype.kind == "M" else column))
    return np.column_stack(parts).astype(float)
