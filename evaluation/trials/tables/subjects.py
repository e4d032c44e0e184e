"""The estimators on trial, what each can do by design, and how its answers are scored."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import bayesfly
from evaluation.trials import oracles
from evaluation.trials.tables.streams import Table


@dataclass(frozen=True)
class Subject:
    """An estimator with one head.

    Attributes:
        new: Makes one, given ``random_state`` and any other arguments.
        forgets: Whether it follows a change in what the columns mean for the target.
        any_order: Whether it is meant for sorted rows.
        precise: Whether it should come close to a linear fit on a few thousand rows, and be
            calibrated. The others are held to wider margins.
        default: Whether it is the estimator's default head. Only that is tried on every form
            of input, since all heads read their input alike.
    """

    name: str
    new: Callable[..., Any]
    regression: bool
    forgets: bool = False
    any_order: bool = True
    precise: bool = True
    default: bool = False

    @property
    def margin(self) -> float:
        """What a mishap may add to the mean loss."""
        return 0.03 if self.precise else 0.06

    def fitted(self, rows: Table, seed: int, **options: Any) -> Any:
        return self.new(random_state=seed, **options).fit(rows.frame(), rows.y)

    def answers(self, estimator: Any, X: Any) -> np.ndarray:
        """Targets or probabilities, once they have been found to be well formed."""
        if self.regression:
            oracles.finite(found := estimator.predict(X), "predictions")
        else:
            oracles.probabilities(found := estimator.predict_proba(X))
        return found

    def losses(self, estimator: Any, test: Table, X: Any = None) -> np.ndarray:
        """Each row's loss, as `Table.losses`. ``X`` is the same rows in another form."""
        found = self.answers(estimator, test.frame() if X is None else X)
        return test.losses(found if self.regression else estimator.classes_[found.argmax(1)])


def _subject(regression: bool, head: str, cells: int | None = None, **design: bool) -> Subject:
    kind = bayesfly.FlyRegressor if regression else bayesfly.FlyClassifier
    name = f"{'regressor' if regression else 'classifier'}-{head}"
    return Subject(name, partial(kind, head, kenyon_cells=cells), regression, **design)


SUBJECTS = (
    _subject(False, "adaptive", forgets=True),
    _subject(False, "full", 300, default=True),
    _subject(False, "dirichlet", 500, precise=False),
    _subject(False, "mean-field", 300, precise=False, any_order=False),
    _subject(True, "adaptive", forgets=True, default=True),
    _subject(True, "full", 300),
)
