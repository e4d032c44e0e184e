"""A table's encoder, and the learner that its batches go to."""

import zlib
from typing import Any, Self, cast

import numpy as np

from bayesfly.common.batch import BadRowError, Batch, Categories
from bayesfly.common.lock import ModelLock
from bayesfly.common.state import State, prefixed, section
from bayesfly.inference.training.trainer import OVERFLOW
from bayesfly.kernels.tables import scale
from bayesfly.likelihoods.noise import SAMPLES
from bayesfly.likelihoods.prediction import Prediction
from bayesfly.models.categories import CategoryInputs
from bayesfly.models.fly import FlyModel
from bayesfly.models.heads.adaptive import AdaptiveHead
from bayesfly.models.training_state import training_state
from bayesfly.tables.columns import words
from bayesfly.tables.columns.layout import MOST_COLUMNS, Layout, ParsedRows, padded
from bayesfly.tables.columns.reader import Columns
from bayesfly.tables.config import Config
from bayesfly.tables.drift import DriftDetector
from bayesfly.tables.encoding.encoder import TableEncoder
from bayesfly.tables.encoding.vocabulary import UNKNOWN
from bayesfly.tables.learner import TableLearner
from bayesfly.tables.reports.monitor import LEVEL, THRESHOLD, Monitor, sample
from bayesfly.tables.warm_up import WarmUp

_MOST_UNITS, _MOST_INPUTS = 2**14, 2**11  # for categories: beside the code, or through it
_FARTHEST = 1e9  # of a standardised target, for a head that learns in float32
_MOST_STRAYS = 4096
_CHECK_EVERY, _MOST_CHECKED = 32, 128  # rows, for a head that does not say what it predicted


class Pipeline:
    """Callers hold ``lock``.

    A head that follows drift scales its own targets, and sounds its own alarm. The others need
    their inputs to keep their meaning, so a `WarmUp` fixes the scales. They get a `DriftDetector`.

    Attributes:
        total_weight: The sum of the sample weights of all rows.
        strays: The `checksums` of the latest rows that were left out for their targets.
    """

    def __init__(
        self, config: Config, columns: Columns, learner: TableLearner, lock: ModelLock
    ) -> None:
        self.config, self.total_weight = config, 0.0
        head = cast(FlyModel, learner.model).head
        most = _MOST_UNITS if head._reads_categories else _MOST_INPUTS
        outputs = head.out_features if config.regression else 0
        self.encoder = TableEncoder(columns, most, head._follows_drift, outputs)
        self.warm_up = None if head._follows_drift else WarmUp()
        self.drift = None if head._follows_drift else DriftDetector()
        self.monitor = Monitor()
        self.strays: list[int] = []
        self._plain: tuple[Any, Any] = None, None  # a batch, and what `_joined` made of it
        self._unchecked = 0  # rows since `_check`
        self._asked = False  # whether any was predicted since the last was learned
        self._answered: tuple[Any, ...] = None, None, None  # by `predict_one`: the row, and means
        self.adopt(learner, lock)

    def adopt(self, learner: TableLearner, lock: ModelLock) -> None:
        """The model takes the estimator's lock."""
        self.learner, self.model, self.lock = learner, cast(FlyModel, learner.model), lock
        learner.encoder = self.encoder
        self.head, self.expansion = self.model.head, self.model.expansion
        training_state(self.model).lock = lock
        self.monitor.training = training_state(self.model)
        self._ignore_times()

    def _ignore_times(self) -> None:
        """The clock always moves on, which is no reason for ``ood_score`` to rise."""
        is_time = self.encoder.scales["kind"] == scale.GIVEN
        training_state(self.model).detector.ignored = np.flatnonzero(is_time).tolist()

    def state_dict(self) -> State:
        """Without the learner's own, and the count of rows."""
        encoder = self.encoder
        state = {"input": encoder.columns.state_dict(), **encoder.state_dict()}
        state["total_weight"] = np.array([self.total_weight])
        state |= prefixed("monitor_", self.monitor.state_dict())
        state["strays"] = np.array(self.strays, np.int64)
        if (inputs := self.expansion._category_inputs) is not None:
            state |= {"number_inputs": inputs.numbers, "cell_inputs": inputs.units}
            state["loudness"] = np.array([inputs.loudness])
        if self.warm_up is not None:
            state |= prefixed("held_", self.warm_up.state_dict(encoder.columns.layout))
        return state if self.drift is None else state | self.drift.state_dict()

    @classmethod
    def from_state_dict(
        cls, state: State, config: Config, learner: TableLearner, lock: ModelLock
    ) -> Self:
        new = cls(config, Columns.from_state_dict(state["input"]), learner, lock)
        blank, held = new.encoder, section("held_", state)
        new.encoder = TableEncoder.from_state_dict(
            state, blank.columns, blank.vocabulary.limit, blank.follows, len(blank.targets.centre)
        )
        new.total_weight = state["total_weight"].item()
        new.monitor = Monitor.from_state_dict(section("monitor_", state))
        new.strays = state["strays"].tolist()
        if "loudness" in state:
            inputs = state["number_inputs"], state["cell_inputs"], state["loudness"].item()
            new.expansion._category_inputs = CategoryInputs(*inputs)
        new.warm_up = WarmUp.from_state_dict(held) if held else None
        new.drift = new.drift and DriftDetector.from_state_dict(state)
        new.adopt(learner, lock)
        numbers, categories = new.model._room()
        if numbers != new.encoder.width or categories < new.encoder.vocabulary.room:
            raise ValueError("the columns do not fit the model")
        return new

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plain": (None, None), "_answered": (None,) * 3}  # the latest row

    @property
    def seen(self) -> int:
        return self.encoder.rows

    @property
    def alarm(self) -> Any:
        """The state of the drift alarm, a `records.ALARM`."""
        return (self.drift or cast(AdaptiveHead, self.head).arrays()[0]).alarm[0]

    def check_weights(self, weights: np.ndarray) -> None:
        if not self.head._closed_form and (weights[weights > 0] != 1).any():
            raise ValueError("the mean-field head takes no sample_weight other than 0 and 1")

    def fits(self, outputs: int, inputs: int = MOST_COLUMNS, categories: int = _MOST_UNITS) -> bool:
        """Whether the head could grow so far. By default, as far as any table could ask."""
        try:
            self.model.head._check_size(outputs, inputs, categories)
        except ValueError:
            return False
        return True

    def check_room(self, outputs: int, blocks: list[tuple[Layout, ParsedRows]]) -> None:
        """Refuse rows for which the head could not grow, before any of them is learned."""
        encoder = self.encoder
        inputs = encoder.width + blocks[-1][0].numbers - encoder.columns.layout.numbers
        keys = set().union(*(np.unique(events.keys).tolist() for _, events in blocks))
        self.model.head._check_size(outputs, inputs, encoder.vocabulary.room_with(keys))

    def learn(
        self, layout: Layout, events: ParsedRows, y: np.ndarray, weights: np.ndarray, together: bool
    ) -> np.ndarray:
        """Learn rows of positive weight. Returns whether each was predicted, or NaN.

        ``together`` says that their labels came at once, after all of them had been predicted.
        """
        encoder, hits, done = self.encoder, [], 0
        self.monitor.catch_up()
        encoder.adopt(layout)
        if self.config.regression:
            encoder.targets.note_signs(y)
        while done < len(y):
            size = len(y)
            if self.warm_up is not None:
                size = self.warm_up.rows_to_rescale(self.seen, self.config.warm_up)
            known = len(encoder.vocabulary)
            batch = self._encode(events.rows(slice(done, done + size)), whole=together)
            part = slice(done, done := done + len(batch.x))
            batch = batch._replace(y=y[part], weight=self._relative(weights[part]))
            self._grow(batch.x.shape[1])
            self.monitor.measure(
                batch.x, self._novelty(batch, events.keys[part], known) > THRESHOLD
            )
            hits.append(self._take(_unweighted(batch), together))
            self.monitor.count(batch)
            if self.warm_up is not None:
                self.warm_up.hold(batch._replace(x=events.numbers[part]))
                if len(batch.x) == size:
                    self.relearn()
            self.add_inputs()
        return np.concatenate(hits)

    def learn_one(self, x: Any, y: float, weight: float) -> float | None:
        """`learn` for a dict and a known class's number or one target. None if it needs `learn`."""
        encoder, learner, warm_up = self.encoder, self.learner, self.warm_up
        if (weight != 1 and not self.head._closed_form) or (
            warm_up and warm_up.rows_to_rescale(encoder.rows, self.config.warm_up) == 1
        ):
            return None
        if (batch := encoder.encode_one(x, y)) is None:
            return None
        is_novel = encoder.latest_was_new and self._rarity > THRESHOLD
        self.total_weight += weight
        if encoder.follows:
            weight = weight * (encoder.rows + 1) / self.total_weight
        if weight != 1:
            batch = batch._replace(weight=np.array([weight], float))
        if self.drift is not None and self.config.regression:
            hit, answer = self._take(batch, False).item(), None
        else:
            # A head that learns in closed form holds no addresses, and is not bound for each row.
            binding = (self.head._closed_form and learner._binding) or learner._bind()
            answer, taught = None, batch
            if self.drift is not None:
                answer, taught = self._answer_before(batch), self._joined(batch)
            steps = learner._learn_one(binding, taught)
            if not steps.done:
                raise BadRowError(0, OVERFLOW).located(0)
            if answer is None:
                answer = steps.intervals if steps.probs is None else steps.probs
            if self.drift is not None:
                self.drift.update(batch)
            hit, encoder.rows = steps.scores.item(1), encoder.rows + 1
        self.monitor.count_one(batch, y, answer, is_novel)
        if warm_up is not None:
            warm_up.hold(batch._replace(x=encoder.latest_numbers, weight=np.array([weight], float)))
        if encoder.scales_are_due:
            self.add_inputs()
        return hit

    def _answer_before(self, batch: Batch) -> np.ndarray | None:
        """For the monitor, the probabilities of a head that does not say what it predicted."""
        asked, self._asked = self._asked, False
        if not self.head._closed_form or (self.head._solves and not asked):
            return None
        row, categories, probs = self._answered
        if row != (self.seen, batch.x.tobytes()) or categories is not batch.categories:
            probs = self._means_of_one(batch)
        return np.array(probs, np.float32)

    def add_inputs(self) -> None:
        """Add the scales that are due, and give the model an input for each."""
        self.monitor.catch_up()
        self._add_scales()
        self._grow(self.encoder.width)

    def share_target_scale(self, always: bool = False) -> None:
        """Let unfamiliar rows' intervals widen by the head's own scale, if it has one.

        The sketch sees such a head's targets as they came, with their strays and jumps.
        ``always`` is for a head that has forgotten some.
        """
        if self.config.regression and (self.encoder.follows or always):
            sketch = training_state(self.model).sketch
            if sketch is not None and sketch.targets is not None:
                sketch.targets = self.head._target_moments()

    def predict(self, events: ParsedRows, samples: int, scored: bool) -> Prediction:
        batch, learner, self._asked = self.encoder.encode(events), self.learner, True
        return learner._predict(batch, samples, learner.seed, None, scored)

    def predict_one(self, x: Any) -> list[float] | None:
        """A dict's probabilities, or its targets before their floor. None if it needs `predict`."""
        if (batch := self.encoder.encode_one(x)) is None:
            return None
        if self.drift is None:
            return self.head._predict_one(batch, self.expansion, 0) or self.means(batch)[0].tolist()
        means, self._asked = self._means_of_one(batch), True
        self._answered = (self.seen, batch.x.tobytes()), batch.categories, means
        return means

    def _means_of_one(self, batch: Batch) -> list[float]:
        """Under a head that takes categories as inputs, and standardised targets."""
        learner, joined = self.learner, self._joined(batch)
        if (means := self.head._predict_one(joined, self.expansion, learner.seed)) is None:
            return self.means(batch)[0].tolist()
        if self.config.regression:
            return self.encoder.targets.restored(np.array(means)).tolist()
        return means

    def _joined(self, batch: Batch) -> Batch:
        """With the categories as inputs. A batch that has none is often the same object."""
        if self._plain[0] is not batch or self.expansion._category_inputs is not None:
            learner = self.learner
            self._plain = batch, (learner._binding or learner._bind()).model.with_categories(batch)
        return self._plain[1]

    def means(self, batch: Batch) -> np.ndarray:
        """Probabilities, or targets in their own units, (rows, outputs)."""
        self._asked = True
        found = self.learner._predict(batch, SAMPLES, self.learner.seed, None, False)
        if self.config.regression:
            return self.encoder.targets.restored(
                found.mean.reshape(len(batch.x), self.model.n_classes)
            )
        return found.probs

    def ood_score(self, events: ParsedRows) -> np.ndarray:
        """A category that was never seen is as unfamiliar as new ones have been rare."""
        batch = self.encoder.encode(events)
        novelty = self._novelty(batch, events.keys, len(self.encoder.vocabulary))
        return np.maximum(self.learner.predict(batch).ood_score, novelty)

    @property
    def _rarity(self) -> float:
        return 1 - len(self.encoder.vocabulary) / (self.seen + 1)

    def _novelty(self, batch: Batch, keys: np.ndarray, known: int) -> np.ndarray:
        """The score of each row for its categories, of which the first ``known`` are familiar."""
        assert batch.categories is not None
        is_new = (batch.categories.units == UNKNOWN) | (batch.categories.units > known)
        return (is_new & (keys > 0) & (keys < words.FIRST_KEY)).any(axis=1) * self._rarity

    def _encode(self, events: ParsedRows, whole: bool) -> Batch:
        """Up to the first row that adds a scale, or else all, with 0 for it in the rows before."""
        encoder, done = self.encoder, 0
        parts: list[Batch] = []
        while not parts or (whole and done < len(events.numbers)):
            self._add_scales()
            parts.append(encoder.learn(events.rows(slice(done, None))))
            done += len(parts[-1].x)
        if len(parts) == 1:
            return parts[0]
        units, amounts, slots = zip(*(part.categories or () for part in parts), strict=True)
        categories = Categories(np.concatenate(units), np.concatenate(amounts), slots[0])
        return Batch(padded([part.x for part in parts], 0), categories=categories)

    def _add_scales(self) -> None:
        self.encoder.add_scales(room=self.fits(self.model.n_classes, 2 * self.encoder.width))

    def _relative(self, weights: np.ndarray) -> np.ndarray:
        """For a head whose windows count rows, each weight over the mean of those so far."""
        totals = np.cumsum(np.append(self.total_weight, weights))[1:]
        self.total_weight = float(totals[-1])
        if not self.encoder.follows:
            return weights
        return weights * (self.seen + 1 + np.arange(len(weights))) / totals

    def _take(self, batch: Batch, together: bool) -> np.ndarray:
        encoder, kept = self.encoder, None
        if not encoder.follows:
            self._check(batch)
            kept = (
                encoder.targets.observe(batch.y, encoder.rows) if self.config.regression else None
            )
        hits = self._teach(batch, kept, together)
        if self.drift is not None:
            self.drift.update(batch if kept is None else self._standardised(batch))
        encoder.rows += len(hits)
        return hits

    def _check(self, batch: Batch) -> None:
        """Predict some rows for the monitor, unless that alone would make the head solve."""
        self._unchecked, asked, self._asked = self._unchecked + len(batch.y), self._asked, False
        if self._unchecked < _CHECK_EVERY or not self.seen or (self.head._solves and not asked):
            return
        self._unchecked, chosen = 0, sample(len(batch.y), _MOST_CHECKED)
        self.monitor.catch_up()
        rows = batch.rows(chosen)
        found = self.learner._predict(
            Batch(rows.x, categories=rows.categories), SAMPLES, self.learner.seed
        )
        if self.config.regression:
            answers = np.stack([found.mean, *found.interval(LEVEL)], 1).reshape(len(chosen), 3, -1)
            self.monitor.judge(chosen, rows.y, self.encoder.targets.restored(answers))
        else:
            self.monitor.judge(chosen, rows.y, found.probs, found.sets(LEVEL))

    def _teach(self, batch: Batch, kept: np.ndarray | None, together: bool) -> np.ndarray:
        """Hand the learner the rows that are ``kept``, by default all. They are clean already."""
        if kept is not None and not kept.all():
            hits = np.zeros(len(kept))
            self.strays = (self.strays + checksums(batch.rows(~kept)))[-_MOST_STRAYS:]
            if kept.any():
                hits[kept] = self._teach(batch.rows(kept), None, together)
            return hits
        learner, binding, rows = self.learner, self.learner._bind(), len(batch.y)
        if self.config.regression and not self.encoder.follows:
            batch = self._standardised(batch)
        batch = binding.model.with_categories(batch)
        if rows > 1 or together:
            steps = learner._learn(binding, batch, 1, together=together)
        else:
            steps = learner._learn_one(binding, batch)
        if steps.done < rows:
            raise BadRowError(steps.done, OVERFLOW).located(0)
        answers = steps.intervals if steps.probs is None else steps.probs
        if self.encoder.follows and answers is not None:
            self.monitor.judge(np.arange(rows), batch.y, answers)
        return steps.scores[:, 1].copy()

    def _standardised(self, batch: Batch) -> Batch:
        y = self.encoder.targets.standardised(batch.y)
        return batch._replace(
            y=y if self.head._closed_form else y.clip(-_FARTHEST, _FARTHEST).astype(np.float32)
        )

    def _grow(self, numbers: int) -> None:
        self.model._make_room(numbers, self.encoder.vocabulary.room, self.config.seed)
        self.learner._bind()
        self._ignore_times()

    def relearn(self) -> None:
        """Fix the scales as they now stand, and have a fresh model learn the held rows."""
        assert self.warm_up is not None
        encoder, kept, self.strays = self.encoder, None, []
        held = self.warm_up.rows(encoder.columns.layout)
        is_live = self._answered[0] is not None and self._answered[0][0] == self.seen - 1
        learner = self.config.build(encoder.width, self.model.n_classes)
        learner.extra = self.learner.extra
        scale.refix(encoder.scales)
        if self.config.regression:
            kept = encoder.targets.fit(held.y)
        self.adopt(learner, self.lock)
        self._grow(encoder.width)
        # A few rows are quicker to add to the prior than to solve.
        if self.head._solves and is_live:
            self._means_of_one(Batch(np.zeros((1, self.expansion.in_features), np.float32)))
        self._teach(_unweighted(held._replace(x=encoder.numbers(held.x))), kept, False)
        if self.seen >= self.config.warm_up:
            self.warm_up = None


def checksums(batch: Batch) -> list[int]:
    """Of encoded rows with their own targets. Inputs and flags that come later change none."""
    assert batch.categories is not None
    units = batch.categories.units[:, : batch.categories.columns]
    return [zlib.crc32(row[row != 0].tobytes()) for row in np.hstack([batch.x, units, batch.y])]


def _unweighted(batch: Batch) -> Batch:
    """Without its weights if all are 1."""
    return batch._replace(weight=None) if np.all(batch.weight == 1) else batch
