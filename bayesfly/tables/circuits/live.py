"""The circuit of the adaptive head: a running scale, and categories beside the code."""

from typing import Any, cast

import numpy as np

from bayesfly.common.turns import Turns
from bayesfly.inference.prepared.familiarity import Scorer
from bayesfly.inference.prepared.noise import draw_from
from bayesfly.inference.training.learner import Learner
from bayesfly.likelihoods.prediction import Prediction
from bayesfly.models.heads.adaptive.head import AdaptiveHead
from bayesfly.models.heads.adaptive.state import MEAN, Rows
from bayesfly.tables.circuits.bench import Bench
from bayesfly.tables.circuits.circuit import Arrays, Circuit, Recipe
from bayesfly.tables.columns.layout import Events, Layout

_BACKLOG = 128  # single rows, which the sketch of the inputs takes together


class LiveCircuit(Circuit):
    """It calls the head's kernels itself, since a learner's checks would cost more than a step."""

    most_cells = 2**14

    def __init__(self, recipe: Recipe, learner: Learner, turns: Turns) -> None:
        super().__init__(recipe, learner, turns)
        self.head = cast(AdaptiveHead, self.model.head)
        self.head.begin(recipe.regression, learner.rule.window)
        self._backlog: list[tuple[bytes, float, list[float]]] = []  # rows, targets and answers
        self._total_weight = 0.0
        self._bench: Bench | None = None

    @property
    def alarms(self) -> int:
        return self.head.alarms

    def lay_out(self, numbers: np.ndarray, keys: list[int], learning: bool) -> Bench:
        """Put one row on the bench."""
        cells = self.vocabulary.listed(keys, learning) if keys else keys
        if cells and learning:
            self.head.make_room(categories=self.vocabulary.room, slots=len(cells))
        bench = self._current_bench()
        bench.numbers = numbers
        if cells != bench.cells or keys != bench.keys:
            bench.place(keys, cells)
        return bench

    def relative(self, weight: float) -> float:
        """The next row's weight over the mean so far. The windows count rows, whatever its unit."""
        self._total_weight += weight
        return weight * (self.seen + 1) / self._total_weight

    def arrays(self) -> Arrays:
        return super().arrays() | {"total_weight": np.array([self._total_weight])}

    def check(self, outputs: int, weights: np.ndarray | None) -> None:
        self.head.check_size(outputs=outputs)

    def learn(
        self, layout: Layout, events: Events, y: np.ndarray, weights: np.ndarray | None
    ) -> np.ndarray:
        if layout.numbers > len(self.scales):
            self._extend_scales(layout)
            self.model.expansion.add_inputs(
                layout.numbers - self.head.sizes.inputs, self.recipe.seed
            )
            self.head.make_room(inputs=layout.numbers)
            self._bench = None
        if layout.slots != self.head.groups:
            self._bench = None
        self.head.begin(self.recipe.regression, self.learner.rule.window, groups=layout.slots)
        rows = self._rows(events, learning=True)
        weights = np.ones(len(y)) if weights is None else weights
        totals = np.cumsum(np.append(self._total_weight, weights))[1:]
        rows.targets[:, 0] = weights * (self.seen + 1 + np.arange(len(y))) / totals
        self._total_weight = float(totals[-1])
        rows.targets[:, 1:] = y.reshape(len(y), -1)
        answers = self.head.run(rows, learning=True)
        self.seen += len(y)
        self._note(rows.inputs, y, answers[:, MEAN])
        return self.head.scores(answers, y)[:, 1]

    def catch_up(self) -> None:
        if self._backlog:
            (rows, y, answers), self._backlog = zip(*self._backlog, strict=True), []
            inputs = np.frombuffer(bytearray().join(rows), np.float32).reshape(len(y), -1)
            self._note(inputs, np.array(y), np.array(answers))

    def predict(self, events: Events, samples: int) -> Prediction:
        belief = self.head.belief_about(self._rows(events, learning=False))
        outputs = draw_from(belief, samples, self.recipe.seed)
        return Prediction(self.record.likelihood.summarise(outputs), belief.interval_scale)

    def means(self, events: Events) -> np.ndarray:
        return self.head.run(self._rows(events, learning=False), learning=False)[:, MEAN]

    def restore(self, layout: Layout, arrays: Arrays) -> None:
        super().restore(layout, arrays)
        sizes, self._total_weight = self.head.sizes, arrays["total_weight"].item()
        if self.vocabulary.room > sizes.categories or max(layout.numbers, 1) != sizes.inputs:
            raise ValueError("the columns do not fit the model")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bench": None}

    def _current_bench(self) -> Bench:
        bench = self._bench
        if bench is None or bench.state is not self.head.arrays()[0]:
            bench = self._bench = Bench(
                self.model, self.scales, self.recipe.regression, self.relative, self._defer
            )
        return bench

    def _defer(self, inputs: bytes, y: float, answer: list[float]) -> None:
        self.seen += 1
        self._backlog.append((inputs, y, answer))
        if len(self._backlog) == _BACKLOG:
            self.catch_up()

    def _note(self, inputs: np.ndarray, y: np.ndarray, answers: np.ndarray) -> None:
        """Do the bookkeeping that a learner would."""
        self.record.steps += len(y)
        window = self.learner.rule.window
        if self.recipe.regression:
            self.record.remember(inputs, None, 1, window)
        else:
            self.record.remember(inputs, y, self.outputs, window, answers.astype(np.float32))

    def _ood_score_of_numbers(self, events: Events) -> np.ndarray:
        self.catch_up()
        rows, scorer = self._rows(events, learning=False), Scorer(self.record.sketch, None, 0)
        scorer.add(rows.inputs)
        outputs = draw_from(self.head.belief_about(rows), 1, self.recipe.seed)
        return scorer.finished()(self.record.likelihood.summarise(outputs))

    def _rows(self, events: Events, learning: bool) -> Rows:
        categories = self.vocabulary.cells(events.keys, learning)
        if learning:
            self.head.make_room(categories=self.vocabulary.room)
        inputs = self._standardised(events.numbers, learning, fixed=False)
        bench = self._current_bench()
        shape = len(inputs), self.head.sizes.active_cells
        cells, values = np.empty(shape, np.int32), np.empty(shape, np.float32)
        bench.encode(inputs, cells, values)
        targets = np.zeros((len(inputs), bench.row.targets.shape[1]))
        return Rows(
            inputs, cells, values, categories, np.ascontiguousarray(events.amounts), targets
        )
