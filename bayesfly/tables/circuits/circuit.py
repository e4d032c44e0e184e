"""What an estimator asks of the model behind it."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bayesfly.common import records
from bayesfly.common.turns import Turns
from bayesfly.inference.training.learner import Learner
from bayesfly.likelihoods.prediction import Prediction
from bayesfly.models.fly import FlyModel
from bayesfly.models.record import record_of
from bayesfly.tables.circuits import scale
from bayesfly.tables.circuits.vocabulary import UNKNOWN, Vocabulary
from bayesfly.tables.columns.layout import Events, Layout
from bayesfly.tables.columns.values import TIME

Arrays = dict[str, np.ndarray]


class Recipe(NamedTuple):
    """How a circuit's model and learner are built."""

    model: dict[str, Any]  # the arguments of `FlyModel`
    regression: bool
    N: float | None
    warm_up: int
    seed: int

    def build(self, inputs: int, outputs: int) -> Learner:
        model = FlyModel(max(inputs, 1), outputs, seed=self.seed, **self.model)
        window: dict[str, Any] = {} if self.N is None else {"N": self.N}
        likelihood = "gaussian" if self.regression else "categorical"
        return Learner(model, likelihood=likelihood, seed=self.seed, **window)


class Circuit(ABC):
    """A learner with the scale of its numbers and the cells of its keys. Callers hold ``turns``.

    Attributes:
        seen: Rows learned from.
        target_centre: In regression the model learns (target - target_centre) / target_spread.
    """

    most_cells: ClassVar[int]  # for keys

    def __init__(self, recipe: Recipe, learner: Learner, turns: Turns) -> None:
        self.recipe = recipe
        self.seen = 0
        self.scales = np.zeros(0, scale.SCALE)
        self.vocabulary = Vocabulary(self.most_cells)
        self.target_centre, self.target_spread = np.zeros(1), np.ones(1)
        self.adopt(learner, turns)

    def adopt(self, learner: Learner, turns: Turns) -> None:
        """The model takes the estimator's lock, and leaves the scale to it."""
        assert isinstance(learner.model, FlyModel)
        self.learner, self.model, self.record = learner, learner.model, record_of(learner.model)
        self._head, self.turns = learner.model.head, turns
        self.record.turns, learner.trainer.scale.watching = turns, False

    @property
    def outputs(self) -> int:
        return self._head.out_features

    @property
    @abstractmethod
    def alarms(self) -> int:
        """How often the drift alarm has sounded."""

    @property
    def will_rebuild(self) -> bool:
        """Whether a changed recipe would still take effect."""
        return False

    @abstractmethod
    def check(self, outputs: int, weights: np.ndarray | None) -> None:
        """Refuse, before any row of a call is learned, what `learn` would refuse."""

    @abstractmethod
    def learn(
        self, layout: Layout, events: Events, y: np.ndarray, weights: np.ndarray | None
    ) -> np.ndarray:
        """Learn rows of positive weight. Returns whether each was predicted, or NaN."""

    @abstractmethod
    def predict(self, events: Events, samples: int) -> Prediction: ...

    @abstractmethod
    def means(self, events: Events) -> np.ndarray:
        """Only the probabilities, or the targets in their own units, (rows, outputs)."""

    def best_classes(self, events: Events) -> np.ndarray:
        return self.means(events).argmax(axis=1)

    @abstractmethod
    def _ood_score_of_numbers(self, events: Events) -> np.ndarray: ...

    def ood_score(self, events: Events) -> np.ndarray:
        """A category that was never seen is as unfamiliar as new ones have been rare."""
        unknown = self.vocabulary.cells(events.keys, learning=False) == UNKNOWN
        has_new = (unknown & (events.keys != 0)).any(axis=1)
        rarity = 1 - len(self.vocabulary) / (self.seen + 1)
        return np.maximum(self._ood_score_of_numbers(events), has_new * rarity)

    def catch_up(self) -> None:  # noqa: B027
        """Do what has been put off, before the learner is read or the model grows."""

    def strayed(self) -> list[int]:
        """The numbers that have left a fixed scale behind."""
        return []

    def arrays(self) -> Arrays:
        """All that a checkpoint needs beside the learner."""
        return {"scales": records.as_numbers(self.scales), "keys": self.vocabulary.keys}

    def restore(self, layout: Layout, arrays: Arrays) -> None:
        self.scales = records.as_records(arrays["scales"], scale.SCALE)
        self.vocabulary = Vocabulary(self.most_cells, arrays["keys"].tolist())
        changes = self.scales["changes"]
        if len(self.scales) != layout.numbers or not (changes >= 0).all():
            raise ValueError("the scales do not fit the columns")

    def _extend_scales(self, layout: Layout) -> None:
        self.scales = scale.extended(self.scales, [owner.kind == TIME for owner in layout.owners])

    def _standardised(self, numbers: np.ndarray, learning: bool, fixed: bool) -> np.ndarray:
        found = np.zeros((len(numbers), max(len(self.scales), 1)), np.float32)
        scale.standardise(self.scales, np.ascontiguousarray(numbers), learning, fixed, found)
        return found
