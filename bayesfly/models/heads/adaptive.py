"""The head for streams whose order matters."""

import weakref
from collections.abc import Callable
from functools import partial
from itertools import chain
from statistics import NormalDist
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bayesfly.common import checks
from bayesfly.common.batch import Batch, Categories
from bayesfly.common.moments import Moments
from bayesfly.kernels import records
from bayesfly.kernels.adaptive import storage
from bayesfly.kernels.adaptive.state import (
    ANSWERS,
    EPISTEMIC,
    FIT_READOUTS,
    FIT_STACK,
    LEARN,
    LEVELS,
    MEAN,
    NOISE,
    PREDICT,
    REVISIT,
    WINDOWS,
    Network,
    Rows,
    State,
)
from bayesfly.kernels.memory import aligned_copy
from bayesfly.likelihoods.base import Likelihood
from bayesfly.likelihoods.outputs import Belief
from bayesfly.models.expansion import SOURCE, FlyExpansion
from bayesfly.models.heads.base import CodeBlock, Defaults, Head
from bayesfly.models.heads.row_buffers import RowBuffers

MOST_DELAY = 100_000
MOST_WEIGHTS = 2**26  # units times outputs, of 44 bytes at most
_ROWS_A_PASS, _MOST_PASSES = 250, 2  # the network's further passes over labels that came together
_EVIDENCE = 20  # rows' worth of loss by which the windows' shares are told apart


class AdaptiveHead(Head):
    """Seven cheap Bayesian readouts with different memories, and a stack that learns whom to trust.

    Three are mean-field readouts of the code, with windows of a million, 3,000 and 100 rows. Three
    are Kalman filters on the inputs. One is a small network, which learns its own features and each
    input's relevance. The stack also sees the latest targets, so how far it may lean on them
    depends on how late labels come. A step's rows count as labels that came together: the stack is
    judged on what was said of them before any was learned. It stays on the CPU on any device.

    Args:
        kenyon_cells: Width of the code.
        n_classes: Number of classes, or of regression outputs.
        inputs: Width of the expansion's input.
        active_cells: Cells that fire for a row.
        delay: How many rows late the labels come. The stack is then judged on what the readouts
            said that long ago, at twice the cost.
        categories: Units for a table's categories, beside the code.
        slots: The most categories that a row has had.
    """

    likelihoods = ("categorical", "gaussian")
    defaults = Defaults(1000, 0.06), Defaults(4000, 0.05)
    _reads_categories = _follows_drift = True
    _narrow_synapses = 4, "mixed"

    def __init__(
        self,
        kenyon_cells: int,
        n_classes: int,
        inputs: int,
        active_cells: int,
        delay: int = 0,
        categories: int = 1,
        slots: int = 0,
    ) -> None:
        super().__init__(kenyon_cells, n_classes)
        self.sizes = storage.Sizes(
            kenyon_cells,
            storage.room_for(self.out_features),
            checks.count("inputs", inputs),
            checks.count("active_cells", active_cells, maximum=kenyon_cells),
            checks.count("delay", delay, minimum=0, maximum=MOST_DELAY),
            checks.count("categories", categories),
            checks.count("slots", slots, minimum=0),
        )
        _check_size(self.sizes)
        self._views: storage.Stored | None = None
        self._moved: list[object] = []
        self._row_buffers: RowBuffers | None = None
        self._adopt(storage.fresh(self.sizes))

    def options(self) -> dict[str, Any]:
        return dict(list(self.sizes._asdict().items())[2:])

    @classmethod
    def _stored_numbers(cls, kenyon_cells: int, n_classes: int, **options: Any) -> int:
        units = kenyon_cells + options["inputs"] + options["categories"]
        held = options["inputs"] + options["active_cells"] + options["slots"]
        return int(units * n_classes + options["delay"] * held)

    def arrays(self) -> storage.Stored:
        """Views of the buffers. Ask again before each use."""
        if self._views is None or self._moved:
            found = {name: aligned_copy(tensor.numpy()) for name, tensor in self.named_buffers()}
            found |= {n: records.as_records(found[n], kind) for n, kind in storage.RECORDS.items()}
            state, net, held = ([found[name] for name in names] for names in storage.BUFFERS)
            return self._adopt((State(*state), Network(*net), Rows(*held)))
        return self._views

    @property
    def _category_units(self) -> int:
        return self.sizes.categories

    def _target_moments(self) -> Moments:
        """Of a regression. They leave strays out, and follow a jump of the level."""
        past = self.arrays()[0].past[0, : self.out_features]
        return Moments.given(past["weight"], past["centre"], past["variance"])

    def _window_weights(self, window: float) -> dict[float, float]:
        """How far the last hundred rows or so favour each of the three windows."""
        losses = self.arrays()[0].stacks["readout_losses"][: self._stacks].mean(axis=0)
        shares, lengths = np.exp(_EVIDENCE * (losses.min() - losses)), np.minimum(WINDOWS, window)
        return {n: float(shares[lengths == n].sum() / shares.sum()) for n in lengths.tolist()}

    def _check(self, likelihood: Likelihood) -> None:
        super()._check(likelihood)
        regression, counters = likelihood.name == "gaussian", self.arrays()[0].counters[0]
        if counters["rows"] and regression != self._regression:
            raise ValueError(f"this head has not learned under likelihood={likelihood.name!r}")
        if regression:
            checks.count("the number of outputs", self.out_features, maximum=storage.MOST_OUTPUTS)
        if getattr(likelihood, "noise", None) is not None:
            raise ValueError("the adaptive head estimates each row's noise: leave noise= out")

    def _check_size(self, outputs: int, inputs: int, categories: int) -> None:
        room = storage.room_for(outputs)
        _check_size(self.sizes._replace(outputs=room, inputs=inputs, categories=categories))

    def forward(self, code: Tensor) -> Tensor:
        if (inputs := getattr(code, SOURCE, None)) is None:
            raise ValueError("the adaptive head must read its expansion's code directly")
        cells = code.topk(self.sizes.active_cells).indices.sort().values
        parts = cells.int(), code.gather(1, cells).float(), inputs.float()
        active, values, read = (part.numpy(force=True) for part in parts)
        return torch.from_numpy(self.belief(CodeBlock(active, values, read)).mean).to(code)

    def learn(self, code: CodeBlock, y: np.ndarray, batch: int, window: float) -> np.ndarray:
        regression = y.dtype.kind == "f"
        if y.shape[1:] != ((self.out_features,) if regression else ()):
            raise ValueError("the adaptive head needs one class, or all targets, for each row")
        if not regression and len(y) and not 0 <= y.min() <= y.max() < self.out_features:
            raise ValueError(f"this head has {self.out_features} classes")
        weights = np.ones(len(y)) if code.weights is None else code.weights
        targets = np.column_stack([weights, y]).astype(np.float64)
        rows, counted = self._rows(code, targets), targets[:, 0] > 0
        self._begin(regression, window * batch, code.categories)
        scores = np.zeros((len(y), 2))
        together = code.together or batch > 1
        size = len(y) if code.together or batch == 1 else batch
        for start in range(0, len(y), size):
            chosen = start + np.flatnonzero(counted[start : start + size])
            step = Rows(*(part[chosen] for part in rows))
            answers = self._learn_together(step) if together else self._run(step, (LEARN,))
            if code.probs is not None:
                code.probs[chosen] = answers[:, MEAN]
            if code.intervals is not None:
                code.intervals[chosen] = answers[:, :EPISTEMIC]
            scores[chosen] = self._scores(answers, y[chosen])
        return scores.reshape(-1, batch, 2).sum(axis=1)

    def _learn_together(self, rows: Rows) -> np.ndarray:
        """A young head learns them in parts, or it would be judged on what it no longer says."""
        answers, done, length = (
            np.zeros((len(rows.inputs), ANSWERS, self.out_features)),
            0,
            len(rows.inputs),
        )
        while done < length:
            size = max(int(self.arrays()[0].counters["rows"][0]) // 5, 1)
            # A short rest joins this part, since alone it would pass for labels that came at once.
            part = slice(done, done := done + size if done + size + size // 4 < length else length)
            modes = (FIT_STACK, FIT_READOUTS) if size > 1 else (LEARN,)
            answers[part] = self._run(Rows(*(array[part] for array in rows)), modes)
        if passes := min(length // _ROWS_A_PASS, _MOST_PASSES):
            self._run(rows, (REVISIT,) * passes)
        return answers

    def _learn_one(
        self, batch: Batch, expansion: FlyExpansion, window: float, answers: np.ndarray | None
    ) -> tuple[float, float] | None:
        if (buffers := self._row_buffers) is None or (
            score := buffers.learn(batch, window, answers)
        ) is None:
            if batch.categories is None or batch.y.size > 1:
                return None
            self._begin(batch.y.ndim > 1, window, batch.categories)
            score = self._new_row_buffers(batch.categories, expansion).learn(batch, window, answers)
        return score

    def _predict_one(self, batch: Batch, expansion: FlyExpansion, seed: int) -> list[float] | None:
        if (buffers := self._row_buffers) is None or (means := buffers.predict(batch)) is None:
            if batch.categories is None:
                return None
            means = self._new_row_buffers(batch.categories, expansion).predict(batch)
        return means

    def _new_row_buffers(self, categories: Categories, expansion: FlyExpansion) -> RowBuffers:
        stored = self.arrays()
        layout = self.sizes, self.out_features, self._stacks, categories.units.shape[1]
        self._row_buffers = RowBuffers(stored, *layout, expansion, self.kernel(), self._moved)
        return self._row_buffers

    def _begin(self, regression: bool, window: float, categories: Categories | None) -> None:
        """Note what is learned, the longest window in rows, and how many slots are columns'."""
        if categories is not None:
            self._make_room(slots=categories.units.shape[1])
        state = self.arrays()[0]
        counters, before = state.counters, state.counters.item(0)
        if not counters["rows"][0]:
            storage.start_stacks(state, regression)
        counters["regression"], counters["forgetting"] = regression, 1 / window
        if categories is not None:
            counters["groups"] = categories.columns
        if counters.item(0) != before:
            self._row_buffers = None

    def kernel(self) -> Callable[..., None]:
        from bayesfly.kernels.adaptive import classes, regression

        return regression.run if self._regression else classes.run

    def _run(self, rows: Rows, modes: tuple[int, ...]) -> np.ndarray:
        """The answers (rows, ANSWERS, outputs), from before each row is learned if it is."""
        from bayesfly.kernels.adaptive.arguments import KernelArguments

        arguments = KernelArguments(self.sizes, self.arrays(), rows, self.out_features)
        for mode in modes:
            self.kernel()(arguments.packed, self.out_features, mode, False)
        return arguments.answers

    def _scores(self, answers: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Each answer's loss and hit."""
        if self._regression:
            variance = answers[:, NOISE] + answers[:, EPISTEMIC]
            losses = (y - answers[:, MEAN]) ** 2 / variance + np.log(2 * np.pi * variance)
            return np.column_stack([losses.sum(axis=1) / 2, np.full(len(y), np.nan)])
        probs = answers[:, MEAN]
        return np.column_stack([-np.log(probs[np.arange(len(y)), y]), probs.argmax(axis=1) == y])

    def belief(self, code: CodeBlock) -> Belief:
        rows = self._rows(code, np.zeros((len(code), 1 + self._stacks)))
        state = self.arrays()[0]
        seen = int(state.counters["rows"][0])
        if not seen:  # for either likelihood
            ones = np.ones((len(rows.inputs), self.out_features))
            return Belief(0 * ones, ones, ones[:, 0], ones / self.out_features, ones)
        mean, epistemic, noise = self._run(rows, (PREDICT,)).swapaxes(0, 1)[
            [MEAN, EPISTEMIC, NOISE]
        ]
        if not self._regression:
            return Belief(np.log(mean), np.sqrt(epistemic), epistemic.min(axis=1), probs=mean)
        params = state.stack_params[seen % len(state.stack_params)]
        widths = params["widths"][: self.out_features].copy()
        novelty, scale = (epistemic / noise).mean(axis=1), partial(_half_width, widths)
        return Belief(mean, np.sqrt(epistemic), novelty, noise=noise, interval_scale=scale)

    def add_classes(self, n: int) -> None:
        outputs = self.out_features + checks.count("n", n, minimum=0)
        if n and self._regression:
            raise ValueError("the adaptive head cannot add outputs to a regression")
        self._make_room(outputs=storage.room_for(outputs))
        self.out_features, self._row_buffers = outputs, None

    def _make_room(self, **wanted: int) -> None:
        """Grow to at least these `Sizes`."""
        if not self.sizes.delay:
            wanted.pop("slots", None)
        larger = {name: size for name, size in wanted.items() if size > getattr(self.sizes, name)}
        if larger:
            sizes = self.sizes._replace(**larger)
            _check_size(sizes)
            self._adopt(storage.grown(self.arrays(), self.sizes, sizes))
            self.sizes = sizes

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_views": None, "_moved": [], "_watchers": [], "_row_buffers": None}

    @property
    def _regression(self) -> bool:
        return bool(self.arrays()[0].counters["regression"][0])

    @property
    def _stacks(self) -> int:
        return self.out_features if self._regression else 1

    def _rows(self, code: CodeBlock, targets: np.ndarray) -> Rows:
        widths = self.sizes.inputs, self.sizes.active_cells
        if code.inputs is None or (code.inputs.shape[1], code.cells.shape[1]) != widths:
            raise ValueError("this head reads {} inputs and {} active cells".format(*widths))
        cells, values = np.array(code.cells, np.int32), np.array(code.values, np.float32)
        if code.categories is None:
            # Softly bounded, so that inputs of any scale leave float32 its precision.
            inputs, none = 8 * np.arcsinh(code.inputs / 8), np.zeros((len(code), 0))
            categories = Categories(none, none, 0)
        else:  # a table's numbers come bounded
            inputs, categories = code.inputs, code.categories
        units = np.array(categories.units, np.int32, order="C")
        if units.size and not 0 <= units.min() <= units.max() < self.sizes.categories:
            raise ValueError(f"this head has units for {self.sizes.categories} categories")
        amounts = np.array(np.broadcast_to(categories.amounts, units.shape), np.float32, order="C")
        return Rows(np.array(inputs, np.float32, order="C"), cells, values, units, amounts, targets)

    @torch.inference_mode(False)
    def _adopt(self, stored: storage.Stored) -> storage.Stored:
        """Make these arrays the buffers. NumPy owns their memory, so a kernel never loses it.

        Torch moves a tensor that is shared with another process, and lets go of its array then.
        """
        self._moved, self._watchers, self._row_buffers = [], [], None
        for name, array in zip(chain(*storage.BUFFERS), chain(*stored), strict=True):
            numbers = records.as_numbers(array) if name in storage.RECORDS else array
            self.register_buffer(name, torch.from_numpy(lent := numbers.view()))
            self._watchers.append(weakref.ref(lent, self._moved.append))
        self._views = stored
        return self._views

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self  # its arrays stay in host memory, and keep their types

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        buffers, self._row_buffers = list(self.buffers()), None
        super()._load_from_state_dict(state, prefix, *args)
        self._moved += [
            old for old, new in zip(buffers, self.buffers(), strict=True) if old is not new
        ]


def _half_width(widths: np.ndarray, level: float) -> Any:
    """The half-width of an interval in deviations, between those of the tracked levels."""
    gaussian = np.array([NormalDist().inv_cdf((1 + p) / 2) for p in (*LEVELS, level)])
    tracked = np.sort(gaussian[:-1] * np.exp(widths), axis=1)  # so that intervals nest
    knots = np.r_[0, gaussian[:-1], 100 * gaussian[-2]]
    found = [np.interp(gaussian[-1], knots, np.r_[0, ends, 100 * ends[-1]]) for ends in tracked]
    return found[0] if len(found) == 1 else np.array(found)


def _check_size(sizes: storage.Sizes) -> None:
    units = sizes.kenyon_cells + sizes.inputs + sizes.categories
    if units * sizes.outputs > MOST_WEIGHTS or sizes.delay * (sizes.inputs + sizes.slots) > 2**28:
        raise ValueError(
            f"an adaptive head of {units:,} cells, inputs and categories, {sizes.outputs:,} "
            f"classes and a delay of {sizes.delay:,} is too large: the limits are {MOST_WEIGHTS:,} "
            f"for the first two multiplied, and {2**28:,} for the delay times the columns"
        )
