"""All that an estimator has learned from its stream, and how a checkpoint holds it."""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils import check_random_state

from bayesfly.common import checks
from bayesfly.common.inputs import BadInputError
from bayesfly.common.turns import Turns
from bayesfly.inference.checkpoint import snapshot
from bayesfly.inference.training.learner import Learner
from bayesfly.tables import labels as class_labels
from bayesfly.tables.circuits.bench import Bench
from bayesfly.tables.circuits.circuit import Circuit, Recipe
from bayesfly.tables.circuits.fixed import FixedCircuit
from bayesfly.tables.circuits.live import LiveCircuit
from bayesfly.tables.columns.layout import Events, Layout
from bayesfly.tables.columns.quick import QuickReader
from bayesfly.tables.columns.reader import Columns, Input
from bayesfly.tables.columns.tables import Blocks

MOST_WARM_UP = 2**20
WEIGHTS = (1e-12, 1e12)  # the range of a sample's weight, besides 0
_NOT_OF_THE_MODEL = ("N", "warm_up", "random_state", "categorical")
_FIXED_AT_THE_START = ("random_state", "categorical", "delay")

Parameters = dict[str, Any]


class Stream:
    """The columns, the circuit and the labels. Callers hold the estimator's lock.

    Attributes:
        parameters: The estimator's, as far as they are in effect.
        numbers: Each label's number, in the order of first appearance.
        announced: How many classes have a column even if they were never seen.
        hits: Rows whose class was predicted before it was learned.
        flat: Whether a regression's targets came as a vector.
        drifted: Whether the drift alarm sounded during the latest call that learned.
        checked: Whether the estimator's parameters have been compared with those in effect.
    """

    def __init__(self, columns: Columns, circuit: Circuit, parameters: Parameters) -> None:
        self.columns, self.circuit, self.parameters = columns, circuit, parameters
        self.numbers: dict[Hashable, int] = {}
        self.announced, self.hits = 1, 0.0
        self.flat, self.drifted = True, False
        self._reader: QuickReader | None = None
        self.checked = False
        self._warned: set[int] = set()

    @classmethod
    def begin(
        cls, rows: Input, parameters: Parameters, regression: bool, outputs: int, turns: Turns
    ) -> tuple[Self, Blocks]:
        """A stream that has learned nothing, and its first rows."""
        columns = rows.first_columns(parameters["categorical"])
        blocks = rows.blocks(columns, first=True, learning=True)
        first = next(blocks)
        if parameters["random_state"] is None:
            seed = checks.draw_seed(None)
        else:
            seed = int(check_random_state(parameters["random_state"]).randint(2**31))
        recipe = _recipe(parameters, regression, seed)
        circuit = _circuit(recipe, recipe.build(first[0].numbers, outputs), turns)
        return cls(columns, circuit, parameters), itertools.chain([first], blocks)

    def feed(
        self, rows: Input, blocks: Blocks, y: np.ndarray, weights: np.ndarray | None
    ) -> Iterator[bool]:
        """Learn a block at each request, and say whether there are more."""
        done, alarms = 0, self.circuit.alarms
        while True:
            layout, events = next(blocks)
            here = slice(done, done + len(events.numbers))
            if weights is None:
                self._learn(layout, events, y[here], None)
            elif (kept := weights[here] > 0).any():
                self._learn(layout, events.rows(kept), y[here][kept], weights[here][kept])
            done, layout = here.stop, self.columns.layout
            self.drifted = self.circuit.alarms > alarms
            yield done < len(y)
            if self.columns.layout is not layout:  # another thread has added columns meanwhile
                blocks = _after(rows.blocks(self.columns, first=False, learning=True), done)

    def change(self, parameters: Parameters) -> list[str]:
        """Take over the parameters that can still take effect. Returns the names of the others."""
        changed = [n for n, v in parameters.items() if repr(v) != repr(self.parameters.get(n, v))]
        if not self.circuit.will_rebuild:
            return changed
        possible = {n: parameters[n] for n in changed if n not in _FIXED_AT_THE_START}
        if possible:
            old = self.circuit.recipe
            recipe = _recipe(self.parameters | possible, old.regression, old.seed)
            self.checked = False  # so that a refusal is repeated until the parameter is mended
            trial = _circuit(recipe, recipe.build(len(self.circuit.scales), 1), Turns())
            if type(trial) is not type(self.circuit):
                return changed
            self.circuit.recipe, self.parameters = recipe, self.parameters | possible
        return [name for name in changed if name not in possible]

    def quickly(self, x: Any, learning: bool) -> Bench | None:
        """A bench on which the dict lies ready, if it and the head allow that."""
        circuit, reader = self.circuit, self._reader
        if type(circuit) is not LiveCircuit:
            return None
        if reader is None:
            reader = self._reader = QuickReader(self.columns.layout)
        return circuit.lay_out(reader.numbers, reader.keys, learning) if reader.read(x) else None

    def warn_of_strays(self) -> None:
        new = set(self.circuit.strayed()) - self._warned
        if new:
            self._warned |= new
            names = ", ".join(repr(self.columns.layout.owners[at].name) for at in sorted(new)[:10])
            checks.warn(
                f"Column {names} now lies far outside the scale that the warm-up fixed, and may "
                "drown the others. If it is a time, pass it as a datetime. If it drifts, use "
                "head='adaptive', whose scale follows it; or drop it, or raise warm_up."
            )

    def snapshot(
        self, extra: Any, kind: str, present: Parameters
    ) -> tuple[Any, dict[str, torch.Tensor]]:
        circuit = self.circuit
        circuit.catch_up()
        circuit.learner.trainer.engines()  # the rule's state follows a model that has grown
        contents, tensors = snapshot.take(circuit.learner.trainer.state, extra)
        self.change(present)
        parameters = self.parameters | {"categorical": sorted(self.columns.coded) or None}
        if not isinstance(parameters["random_state"], int | np.integer | None):
            parameters["random_state"] = circuit.recipe.seed
        own = {
            "parameters": parameters,
            "class": kind,
            "input": self.columns.describe(),
            "labels": [class_labels.to_json(label) for label in self.numbers],
            "counters": [circuit.recipe.seed, circuit.seen, self.announced, self.hits],
            "flat": self.flat,
            "drifted": self.drifted,
        }
        for name, array in circuit.arrays().items():
            tensors[f"estimator/{name}"] = torch.from_numpy(np.ascontiguousarray(array))
        return contents | {"kind": "estimator", "estimator": snapshot.plain(own)}, tensors

    @classmethod
    def restore(
        cls,
        learner: Learner,
        own: dict[str, Any],
        tensors: dict[str, torch.Tensor],
        parameters: Parameters,
        regression: bool,
        turns: Turns,
    ) -> Self:
        mine = (name for name in tensors if name.startswith("estimator/"))
        arrays = {name.removeprefix("estimator/"): tensors[name].numpy() for name in mine}
        seed, seen, announced, hits = own["counters"]
        circuit = _circuit(_recipe(parameters, regression, seed), learner, turns)
        circuit.seen = seen
        if "input" in own:
            columns = Columns.restore(own["input"])
            circuit.restore(columns.layout, arrays)
        else:
            named = own["feature_names"] is not None
            columns = Columns.of_numbers(own["columns"], len(arrays["centre"]), named)
            assert isinstance(circuit, FixedCircuit)
            circuit.restore_released(columns.layout, arrays)
        new = cls(columns, circuit, parameters)
        new.numbers = {class_labels.from_json(label): n for n, label in enumerate(own["labels"])}
        new.announced, new.hits = announced, hits
        new.flat, new.drifted = own.get("flat", True), own.get("drifted", False)
        return new

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None, "checked": False}

    def _learn(
        self, layout: Layout, events: Events, y: np.ndarray, weights: np.ndarray | None
    ) -> None:
        """Grow the head just before each new class's first row."""
        circuit = self.circuit
        circuit.catch_up()
        if layout is not self.columns.layout:
            self.columns, self._reader = self.columns.under(layout), None
        if y.ndim > 1:
            circuit.learn(layout, events, y, weights)
            return
        named = max(self.announced, circuit.model.n_classes)
        needed = np.maximum.accumulate(np.concatenate([[named], y + 1]))
        firsts = set(np.flatnonzero(needed[1:] > needed[:-1]).tolist())
        for start, stop in itertools.pairwise(sorted({0, *firsts, len(y)})):
            if new := int(needed[start + 1]) - circuit.model.n_classes:
                circuit.model.add_classes(new)
            first_of_its_class, part = start in firsts or not circuit.seen, slice(start, stop)
            weighted = None if weights is None else weights[part]
            hits = circuit.learn(layout, events.rows(part), y[part], weighted)
            if first_of_its_class and not np.isnan(hits[0]):
                hits[0] = 0  # a class that nobody had named cannot have been predicted
            self.hits += float(hits.sum())


def clean_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = checks.as_array(sample_weight).astype(np.float64)
    if weights.shape not in ((), (rows,)):
        raise ValueError(f"sample_weight has the shape {weights.shape}, and X has {rows} rows")
    weights = np.full(rows, weights)
    for row in np.flatnonzero(~((weights >= 0) & (weights <= WEIGHTS[1])))[:1]:
        raise BadInputError(
            f"sample {row + 1} (index {row}) has the sample_weight {weights[row]}, "
            f"which is not a number from 0 to {WEIGHTS[1]:g}"
        )
    return np.where(weights < WEIGHTS[0], 0, weights)


def _recipe(parameters: Parameters, regression: bool, seed: int) -> Recipe:
    warm_up = checks.count("warm_up", parameters["warm_up"], maximum=MOST_WARM_UP)
    model = {name: value for name, value in parameters.items() if name not in _NOT_OF_THE_MODEL}
    return Recipe(model, regression, parameters["N"], warm_up, seed)


def _circuit(recipe: Recipe, learner: Learner, turns: Turns) -> Circuit:
    kind = LiveCircuit if getattr(learner.model.head, "reads_categories", False) else FixedCircuit
    return kind(recipe, learner, turns)


def _after(blocks: Blocks, done: int) -> Blocks:
    for layout, events in blocks:
        if done < len(events.numbers):
            yield layout, events.rows(slice(max(done, 0), None))
        done -= len(events.numbers)
