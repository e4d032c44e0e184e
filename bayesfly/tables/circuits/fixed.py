"""The circuit of the other heads: a scale that a warm-up fixes, and categories as inputs.

The first ``warm_up`` rows are held. Each time their number doubles they set the scale anew, and a
fresh model relearns them. Each category is an input of its own, with strong synapses onto a few
cells, so that it adds those to the code and leaves the rest of it to the numbers.
"""

import math
from typing import NamedTuple

import numpy as np

from bayesfly.common import records
from bayesfly.common.turns import Turns
from bayesfly.inference.prepared.familiarity import Scorer
from bayesfly.inference.prepared.intake import Rows
from bayesfly.inference.training.learner import Learner
from bayesfly.likelihoods.prediction import Prediction
from bayesfly.models.fly import WIDE
from bayesfly.models.sketch.inputs import InputSketch
from bayesfly.models.standardise import centre_and_gain
from bayesfly.tables.circuits import scale, watch
from bayesfly.tables.circuits.circuit import Arrays, Circuit, Recipe
from bayesfly.tables.circuits.vocabulary import UNKNOWN
from bayesfly.tables.columns.layout import Events, Layout, padded

_FARTHEST = 1e9  # deviations, under a first-format checkpoint's scale
_CELLS_A_CATEGORY = 4
_LOUDNESS = 4.0  # of a category, in deviations of a cell's activation


class Held(NamedTuple):
    """Rows of the warm-up, with cells for their keys."""

    x: np.ndarray
    cells: np.ndarray
    amounts: np.ndarray
    y: np.ndarray
    weights: np.ndarray


class FixedCircuit(Circuit):
    """It learns and predicts through its `Learner`.

    Attributes:
        number_inputs: The model's input for each number.
        cell_inputs: The same for each cell of the vocabulary but the first.
        loudness: The value of a category's input.
        emphasis: A factor on each standardised number.
        sketch: Of the numbers alone. It stands in for the model's once keys add to the inputs.
        released: The centre and gain (2, columns) that a first-format checkpoint brought, if any.
    """

    most_cells = 2**11

    def __init__(self, recipe: Recipe, learner: Learner, turns: Turns) -> None:
        super().__init__(recipe, learner, turns)
        self.number_inputs = np.arange(self.model.expansion.in_features)
        self.cell_inputs = np.zeros(0, np.int64)
        self.loudness, self.emphasis = np.ones(1), np.ones(0, np.float32)
        self.released = np.zeros((2, 0))
        self.buckets = np.zeros((watch.FERNS, watch.BUCKETS, 2))
        self.alarm = np.zeros(1, records.ALARM)
        self.held: list[Held] = []
        self.sketch: InputSketch | None = None
        self._warming = True

    @property
    def alarms(self) -> int:
        return int(self.alarm["count"][0])

    @property
    def will_rebuild(self) -> bool:
        return self._warming

    def check(self, outputs: int, weights: np.ndarray | None) -> None:
        if self.model.head.layers() and weights is not None and (weights[weights > 0] != 1).any():
            raise ValueError("the mean-field head takes no sample_weight other than 0 and 1")

    def learn(
        self, layout: Layout, events: Events, y: np.ndarray, weights: np.ndarray | None
    ) -> np.ndarray:
        if layout.numbers > len(self.scales):
            self._extend_scales(layout)
        weights, hits = np.ones(len(y)) if weights is None else weights, []
        while len(y):
            size = self._next_rescale() - self.seen if self._warming else len(y)
            part = events.rows(slice(size))
            cells = self.vocabulary.cells(part.keys, learning=True)
            rows = Held(part.numbers, cells, part.amounts, y[:size], weights[:size])
            hits.append(self._take(rows, layout.slots))
            events, y, weights = events.rows(slice(size, None)), y[size:], weights[size:]
        return np.concatenate(hits)

    def predict(self, events: Events, samples: int) -> Prediction:
        return self.learner.predict(self._model_inputs(events), samples)

    def means(self, events: Events) -> np.ndarray:
        found = self.learner.predict(self._model_inputs(events))
        if not self.recipe.regression:
            return found.probs
        return self.target_centre + self.target_spread * found.mean.reshape(len(found), -1)

    def best_classes(self, events: Events) -> np.ndarray:
        return self.learner.predict(self._model_inputs(events)).labels

    def _model_inputs(self, events: Events) -> np.ndarray:
        cells = self.vocabulary.cells(events.keys, learning=False)
        return self._inputs(self._numbers(events.numbers, learning=False), cells, events.amounts)

    def strayed(self) -> list[int]:
        found = np.flatnonzero(self.scales["strayed"]).tolist()
        drowning = len(found) * WIDE >= len(self.scales)  # a few cannot drown an image's pixels
        return found if drowning and not self._warming else []

    def arrays(self) -> Arrays:
        found = super().arrays() | {name: getattr(self, name) for name in _STORED}
        if self.held:
            found |= {f"held_{name}": part for name, part in self._all_held()._asdict().items()}
        if self.sketch is not None:
            found |= {f"sketch_{name}": part for name, part in self.sketch.arrays().items()}
        return found | {"alarm": records.as_numbers(self.alarm)}

    def restore(self, layout: Layout, arrays: Arrays) -> None:
        super().restore(layout, arrays)
        for name in _STORED:
            setattr(self, name, arrays[name])
        self.buckets = self.buckets.reshape(watch.FERNS, watch.BUCKETS, 2)
        self.alarm = records.as_records(arrays["alarm"], records.ALARM).reshape(1)
        if sketch := {name[7:]: a for name, a in arrays.items() if name.startswith("sketch_")}:
            self.sketch = InputSketch.from_arrays(sketch)
        self._warming = "held_x" in arrays
        if self._warming:
            self.held = [Held(*(arrays[f"held_{name}"] for name in Held._fields))]

    def restore_released(self, layout: Layout, arrays: Arrays) -> None:
        """From the first checkpoint format, whose linear scale goes on being used."""
        self._extend_scales(layout)
        self.released = np.stack([arrays["centre"], arrays["gain"]])
        x, y = arrays["held_x"], arrays["held_y"]
        self._warming = len(y) == self.seen < self.recipe.warm_up
        if self._warming:
            no_keys = np.zeros((len(y), 0), np.int32), np.zeros((len(y), 0), np.float32)
            self.held = [Held(x, *no_keys, y, np.ones(len(y)))]

    def _next_rescale(self) -> int:
        return max(min(1 << self.seen.bit_length(), self.recipe.warm_up), self.seen + 1)

    def _take(self, rows: Held, slots: int) -> np.ndarray:
        rescale = self._warming and self.seen + len(rows.y) == self._next_rescale()
        numbers = self._numbers(rows.x, learning=True)
        hits = self._teach(numbers, rows)
        classes = rows.y.ndim == 1
        y = rows.y.astype(float) if classes else self._targets(rows.y)[:, 0].astype(float)
        groups = np.ascontiguousarray(rows.cells[:, :slots])
        watch.watch(self.buckets, self.alarm, numbers, groups, y, classes)
        self.seen += len(rows.y)
        if self._warming:
            self.held.append(Held(*(part.copy() for part in rows)))
        if rescale:
            self._rescale()
        return hits

    def _rescale(self) -> None:
        learner = self.recipe.build(len(self.scales), self.model.n_classes)
        held, width = self._all_held(), self.released.shape[1]
        scale.refix(self.scales)
        # Should a constant column start to move, that is news, which many others must not drown.
        constant = (self.scales["changes"] == 1) & (self.scales["given"] == 0)
        louder = np.clip(np.sqrt(len(constant) / (32 * max(constant.sum(), 1))), 1, 8)
        self.emphasis = np.where(constant, louder, 1).astype(np.float32)
        if width:
            known = np.where(np.isnan(held.x[:, :width]), self.released[0], held.x[:, :width])
            self.released = np.stack(centre_and_gain(known, width >= WIDE))
        if held.y.ndim > 1:
            low, self.target_centre, high = np.quantile(held.y, [0.1, 0.5, 0.9], axis=0)
            spread = np.where(high > low, (high - low) / 2.5, held.y.std(axis=0))
            self.target_spread = np.where(spread > 0, spread, np.maximum(abs(high), 1e-30))
        self.adopt(learner, self.turns)
        self.number_inputs = np.arange(self.model.expansion.in_features)
        self.cell_inputs, self.sketch = self.cell_inputs[:0], None
        self._teach(self._numbers(held.x, learning=False), held)
        self._warming = self.seen < self.recipe.warm_up
        self.held = [held] if self._warming else []

    def _all_held(self) -> Held:
        x, cells, amounts, y, weights = zip(*self.held, strict=True)
        whole = padded([*x, np.zeros((0, len(self.scales)))], np.nan)
        return Held(whole, padded(cells, 0), padded(amounts, 0), *map(np.concatenate, (y, weights)))

    def _teach(self, numbers: np.ndarray, rows: Held) -> np.ndarray:
        self._grow()
        x, trainer = self._inputs(numbers, rows.cells, rows.amounts), self.learner.trainer
        y = rows.y if rows.y.ndim == 1 else self._targets(rows.y)
        weights = None if (rows.weights == 1).all() else rows.weights
        block = Rows(x, y, (self.model.n_classes,))
        hits = trainer.learn(trainer.engines(), block, 1, weights=weights)[:, 1]
        if len(self.cell_inputs):
            labels, classes = (None, 1) if self.recipe.regression else (y, self.outputs)
            self.record.sketch = self.sketch
            self.record.remember(numbers, labels, classes, self.learner.rule.window)
            self.sketch, self.record.sketch = self.record.sketch, None
        return hits

    def _ood_score_of_numbers(self, events: Events) -> np.ndarray:
        if self.sketch is None:
            return self.learner.predict(self._model_inputs(events)).ood_score
        found, scorer = self.predict(events, 1), Scorer(self.sketch, None, 0)
        scorer.add(self._numbers(events.numbers, learning=False))
        return scorer.finished()({"total": found.total, "epistemic": found.epistemic})

    def _grow(self) -> None:
        """Give new numbers and cells their inputs, in steps that do not depend on the calls."""
        expansion, seed = self.model.expansion, self.recipe.seed
        if (new := len(self.scales) - len(self.number_inputs)) > 0:
            self.number_inputs = np.r_[self.number_inputs, expansion.add_inputs(new, seed)]
        while (size := len(self.cell_inputs) + 1) < self.vocabulary.room:
            if size == 1:
                self.sketch, self.record.sketch = self.record.sketch, None
                self.loudness = np.array([_LOUDNESS * expansion.typical_deviation()])
            cells = max(_CELLS_A_CATEGORY, math.ceil(expansion.kenyon_cells / 1000))
            new = min(max(4 * size, 16), self.most_cells) - size
            self.cell_inputs = np.r_[self.cell_inputs, expansion.add_inputs(new, seed, cells)]

    def _numbers(self, numbers: np.ndarray, learning: bool) -> np.ndarray:
        found = self._standardised(numbers, learning, fixed=True)
        found[:, : len(self.emphasis)] *= self.emphasis
        if width := self.released.shape[1]:
            linear = (numbers[:, :width] - self.released[0]) * self.released[1]
            found[:, :width] = np.nan_to_num(linear.clip(-_FARTHEST, _FARTHEST))
        return found

    @property
    def _target_type(self) -> type:
        return np.float32 if self.model.head.layers() else np.float64

    def _targets(self, y: np.ndarray) -> np.ndarray:
        standard = (y - self.target_centre) / self.target_spread
        return standard.clip(-_FARTHEST, _FARTHEST).astype(self._target_type)

    def _inputs(self, numbers: np.ndarray, cells: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        if not len(self.cell_inputs):
            return numbers
        x = np.zeros((len(numbers), self.model.expansion.in_features), np.float32)
        x[:, self.number_inputs] = numbers
        rows, slots = np.nonzero(cells != UNKNOWN)
        loud = amounts[rows, slots] * np.float32(self.loudness[0])
        np.add.at(x, (rows, self.cell_inputs[cells[rows, slots] - 1]), loud)
        return x


_STORED = (
    *("number_inputs", "cell_inputs", "loudness", "emphasis", "released", "buckets"),
    *("target_centre", "target_spread"),
)
