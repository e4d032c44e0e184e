"""The circuit of the adaptive head: a running scale, and categories beside the code."""

from typing import Any, cast

import numpy as np

from bayesfly.common import records
from bayesfly.common.turns import Turns
from bayesfly.inference.prepared.codes import Coder
from bayesfly.inference.prepared.familiarity import Scorer
from bayesfly.inference.prepared.noise import draw_from
from bayesfly.inference.training.learner import Learner
from bayesfly.likelihoods.prediction import Prediction
from bayesfly.models.heads.adaptive import storage
from bayesfly.models.heads.adaptive.head import AdaptiveHead
from bayesfly.models.heads.adaptive.job import Job
from bayesfly.models.heads.adaptive.state import MEAN, Rows
from bayesfly.tables.circuits import encoding, scale
from bayesfly.tables.circuits.circuit import Arrays, Circuit, Recipe
from bayesfly.tables.columns.layout import Events, Layout

_BACKLOG = 128  # single rows, which the sketch of the inputs takes together
_LARGEST_MATRIX = 200_000  # synapses, zeros included, up to which the dense encoder is faster


class LiveCircuit(Circuit):
    """It calls the head's kernels itself, since a learner's checks would cost more than a step."""

    most_cells = 2**14

    def __init__(self, recipe: Recipe, learner: Learner, turns: Turns) -> None:
        super().__init__(recipe, learner, turns)
        self.head = cast(AdaptiveHead, self.model.head)
        self.head.begin(recipe.regression, learner.rule.window)
        self.backlog: list[tuple[bytes, float, list[float]]] = []  # rows, targets and answers
        self._bench: Bench | None = None

    @property
    def alarms(self) -> int:
        return self.head.alarms

    def bench(self) -> "Bench":
        bench = self._bench
        if bench is None or bench.state is not self.head.arrays()[0]:
            bench = self._bench = Bench(self)
        return bench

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
        self.head.begin(self.recipe.regression, self.learner.rule.window, groups=layout.slots)
        rows = self._rows(events, learning=True)
        rows.targets[:, 0] = 1 if weights is None else weights
        rows.targets[:, 1:] = y.reshape(len(y), -1)
        answers = self.head.run(rows, learning=True)
        self.seen += len(y)
        self._note(rows.inputs, y, answers[:, MEAN])
        return self.head.scores(answers, y)[:, 1]

    def catch_up(self) -> None:
        if self.backlog:
            (rows, y, answers), self.backlog = zip(*self.backlog, strict=True), []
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
        sizes = self.head.sizes
        if self.vocabulary.room > sizes.categories or max(layout.numbers, 1) != sizes.inputs:
            raise ValueError("the columns do not fit the model")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bench": None}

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
        bench = self.bench()
        shape = len(inputs), self.head.sizes.active_cells
        cells, values = np.empty(shape, np.int32), np.empty(shape, np.float32)
        bench.encode(inputs, cells, values)
        targets = np.zeros((len(inputs), bench.row.targets.shape[1]))
        return Rows(
            inputs, cells, values, categories, np.ascontiguousarray(events.amounts), targets
        )


class Bench:
    """The arrays for one row of numbers alone, laid out once, so that a step allocates nothing."""

    def __init__(self, circuit: LiveCircuit) -> None:
        head, expansion, sizes = circuit.head, circuit.model.expansion, circuit.head.sizes
        self._circuit, self._head, self._run = circuit, head, head.kernel()
        self._regression = circuit.recipe.regression
        self.state, held = head.arrays()
        targets = head.out_features if self._regression else 1
        self.row = storage.blank_rows(1, sizes.inputs, sizes.active_cells, 0, targets)
        self._job = Job(sizes, self.state, held, self.row, sizes.outputs)
        # Python reads and writes single numbers fastest through memory views.
        self._means, self._targets = self._job.answers[0, MEAN].data, self.row.targets[0].data
        self._alarms = records.as_numbers(self.state.alarm)[0].data
        narrow = sizes.inputs * sizes.kenyon_cells <= _LARGEST_MATRIX
        self._matrix = encoding.matrix_of(expansion) if narrow else None
        self._coder, self._latest_outputs = Coder(expansion), 0

    def encode(self, inputs: np.ndarray, cells: np.ndarray, values: np.ndarray) -> None:
        if self._matrix is None:
            cells[:], values[:] = self._coder.sparse(inputs)
        else:
            encoding.encode(inputs, self._matrix, cells, values)

    def answer(self, numbers: np.ndarray, learning: bool = False) -> list[float]:
        """The probabilities, or the predicted targets. What a row took is not done twice."""
        row, outputs = self.row, self._head.out_features
        changed = scale.standardise(self._circuit.scales, numbers, learning, False, row.inputs)
        again = not changed and outputs == self._latest_outputs
        if not again:
            self.encode(row.inputs, row.cells, row.values)
            self._latest_outputs = outputs
        self._run(self._job.parcel, outputs, learning, again)
        return self._means[:outputs].tolist()

    def learn(self, numbers: np.ndarray, y: float, weight: float) -> tuple[list[float], bool]:
        """Learn a class number or a single target.

        Returns the answer from before, and whether the drift alarm sounded.
        """
        self._targets[0], self._targets[1] = weight, y
        alarms = self._alarms[-1]
        answer = self.answer(numbers, True)
        circuit = self._circuit
        circuit.seen += 1
        circuit.backlog.append((self.row.inputs.tobytes(), y, answer))
        if len(circuit.backlog) == _BACKLOG:
            circuit.catch_up()
        return answer, self._alarms[-1] > alarms
