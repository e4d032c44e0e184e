"""The base class of all heads, and the codes that they read."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.common.batch import Batch, Categories
from bayesfly.common.moments import Moments
from bayesfly.common.state import LOAD_HOOKS
from bayesfly.likelihoods.base import Likelihood
from bayesfly.likelihoods.outputs import Belief, Calibration, DeferredBelief, resolved
from bayesfly.models.expansion import FlyExpansion

T = TypeVar("T")


class CodeBlock:
    """The sparse codes of some rows, as NumPy arrays.

    Attributes:
        cells: Each row's active cells in rising order, (n, k) int32.
        values: Their activities, (n, k) float32.
        inputs: What the expansion read, after its centre and gain, (n, in_features).
        weights: How many times each row counts, (n,), or None for once.
        categories: A table's, for a head that reads them beside the code.
        together: Whether the labels of all rows came at once, after all had been predicted.
        probs: May receive what the head predicted for each row before it learned, (n, classes).
        intervals: The same for a table's regression: means and 90% intervals, (n, 3, outputs).
    """

    def __init__(
        self,
        cells: np.ndarray,
        values: np.ndarray,
        inputs: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        categories: Categories | None = None,
        together: bool = False,
        probs: np.ndarray | None = None,
        intervals: np.ndarray | None = None,
    ) -> None:
        self.cells, self.values, self.inputs, self.weights = cells, values, inputs, weights
        self.categories, self.together, self.probs = categories, together, probs
        self.intervals = intervals

    def dense(self, kenyon_cells: int) -> np.ndarray:
        """The codes with their zeros, (n, kenyon_cells)."""
        dense = np.zeros((len(self), kenyon_cells), self.values.dtype)
        np.put_along_axis(dense, self.cells, self.values, axis=1)
        return dense

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, rows: slice) -> "CodeBlock":
        parts: dict[str, Any] = {
            name: part[rows] if isinstance(part, np.ndarray) else part
            for name, part in vars(self).items()
        }
        parts["categories"] = self.categories and self.categories.rows(rows)
        return CodeBlock(**parts)


class Views(Generic[T]):
    """Keeps NumPy views of some tensors until one moves, as new ones would slow a live step."""

    def __init__(self) -> None:
        self._kept: tuple[list[int], T] | None = None

    def of(self, tensors: Iterable[Any], outputs: int, make: Callable[[], T]) -> T:
        key, kept = [outputs, *map(Tensor.data_ptr, tensors)], self._kept
        if kept is None or kept[0] != key:
            kept = self._kept = key, make()
        return kept[1]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Views, ()  # a copy starts empty


class Defaults(NamedTuple):
    """The size of the code that suits a head, and its prior."""

    cells: int
    coding_level: float
    prior: float | None = None


class Head(nn.Module):
    """A posterior over the fly's code, for ``FlyModel(head=...)``.

    A head that learns by itself writes `learn` and `belief`, and keeps what it knows in buffers,
    which checkpoints save. Its rule is ``"exact"``, which only gives it the window. If its
    posterior follows from sums over the samples, `ConjugateHead` does most of this.

    Args:
        kenyon_cells: Width of the code.
        n_classes: Number of outputs.

    Attributes:
        likelihoods: The names of those that it can learn under, or None for any.
        defaults: The cells, coding level and prior that suit it: for narrow inputs, then wide.
    """

    likelihoods: ClassVar[tuple[str, ...] | None] = ("categorical",)
    defaults: ClassVar[tuple[Defaults, Defaults]] = Defaults(2000, 0.1), Defaults(10_000, 0.05)
    _least_block_rows = 1  # more, for a head whose `learn` has a large cost for each call
    _optional_state: tuple[str, ...] = ()  # buffers that are saved only once they are not zero
    _closed_form = True  # whether it learns by `learn`. If not, it is a layer that a rule trains.
    _reads_categories = False  # whether a table's categories reach it beside the code
    _forgets = False  # whether it has `_forget`
    _solves = False  # whether the first prediction after some learning has a large cost
    _follows_drift = False  # whether it bears inputs and targets whose scale moves

    def __init__(self, kenyon_cells: int, n_classes: int) -> None:
        super().__init__()
        self.in_features = checks.count("kenyon_cells", kenyon_cells)
        self.out_features = checks.count("n_classes", n_classes)

    def learn(self, code: CodeBlock, y: np.ndarray, batch: int, window: float) -> np.ndarray:
        """Learn from steps of ``batch`` rows, forgetting over ``window`` steps.

        Returns (steps, 2): the summed loss and the hits of what each step would have predicted
        before it learned, or NaN where the head does not work that out.
        """
        raise NotImplementedError(f"{type(self).__name__} must define learn")

    def belief(self, code: CodeBlock) -> Belief | DeferredBelief:
        """What the posterior says about these rows. It must change nothing."""
        raise NotImplementedError(f"{type(self).__name__} must define belief")

    def add_classes(self, n: int) -> None:
        """Append ``n`` classes of which nothing has been seen."""
        raise ValueError(f"{type(self).__name__} cannot grow: it defines no add_classes")

    def merge(self, other: Self) -> None:
        """Add what a head of the same kind has learned from other rows."""
        raise ValueError("only the conjugate heads, 'full' and 'dirichlet', can be merged")

    def draw(self, rng: np.random.Generator) -> nn.Module:
        """One function from the posterior, as a module on dense codes, for `models.draw`."""
        raise ValueError(
            f"{type(self).__name__} cannot draw a function: use head='full' or head='mean-field'"
        )

    def options(self) -> dict[str, Any]:
        """The constructor's further arguments, by default from the attributes of those names."""
        return checks.constructor_arguments(self, skip=2)

    def _check(self, likelihood: Likelihood) -> None:
        # Refuse a likelihood that the head cannot learn or predict under.
        if self.likelihoods is not None and likelihood.name not in self.likelihoods:
            only = (
                "classifies"
                if self.likelihoods == ("categorical",)
                else f"takes {self.likelihoods}"
            )
            raise ValueError(f"this head only {only}: use head='mean-field'")

    @classmethod
    def _stored_numbers(cls, kenyon_cells: int, n_classes: int, **options: Any) -> int:
        # At least how many numbers such a head saves, to refuse a forged checkpoint unbuilt.
        return kenyon_cells * n_classes

    @property
    def _category_units(self) -> int:
        return 1

    def _check_size(self, outputs: int, inputs: int, categories: int) -> None:
        # Refuse sizes to which it could not grow.
        return

    def _make_room(self, **wanted: int) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define make_room")

    def _forget(self, code: CodeBlock, y: np.ndarray) -> None:
        # Take these rows' evidence back, or refuse and change nothing.
        raise NotImplementedError

    def _target_moments(self) -> Moments:
        # Of the real targets that it holds. For a head that `_forgets` or `_follows_drift`.
        raise NotImplementedError

    def _window_weights(self, window: float) -> dict[float, float]:
        # The share of the prediction that each of its memories has, given the rule's window.
        return {window: 1.0}

    def _learn_one(
        self, batch: Batch, expansion: FlyExpansion, window: float, answers: np.ndarray | None
    ) -> tuple[float, float] | None:
        # A quicker way for a single row, which returns its loss and hit. None leaves it to `learn`.
        # ``answers`` is a `CodeBlock`'s probs or intervals.
        return None

    def _predict_one(self, batch: Batch, expansion: FlyExpansion, seed: int) -> list[float] | None:
        # The same for one row's probabilities or means. None leaves it to `belief`.
        return None

    def _observe(self, probs: np.ndarray, y: np.ndarray) -> None:
        # Under a rule: take in the probabilities (rows, classes) from before each step.
        return

    def _calibration(self) -> Calibration | None:
        # Under a rule: the present correction of those, which later steps leave alone.
        return None

    def forward(self, code: Tensor) -> Tensor:
        # Mean outputs (n, classes) of dense codes (n, kenyon_cells). They carry no gradient.
        if code.shape[1:] != (self.in_features,):
            raise ValueError(f"expected codes of {self.in_features} cells, got {tuple(code.shape)}")
        active = max(1, int((code != 0).sum(1).max()))
        cells = code.abs().topk(active).indices.sort().values
        values = code.gather(1, cells).float()
        block = CodeBlock(cells.int().numpy(force=True), values.numpy(force=True))
        return torch.from_numpy(resolved(self.belief(block)).mean).to(code)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        for name in self._optional_state:
            if name in self._buffers and not state[prefix + name].any():
                del state[prefix + name]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for hook in LOAD_HOOKS:
            hook(self, state, prefix)
        if any(key.startswith(prefix) for key in state):  # else the head is left as it is
            for name in self._buffers.keys() & self._optional_state:
                state.setdefault(prefix + name, torch.zeros_like(getattr(self, name)))
        super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        options = (f"{name}={value!r}" for name, value in self.options().items())
        return ", ".join([str(self.in_features), str(self.out_features), *options])
