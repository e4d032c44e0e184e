"""What the heads with a closed-form posterior share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.models.expansion import Code

# Weights stay below exp of this, far from float64's limit even after they are squared.
_LARGEST_AGE = 100.0


class Belief(NamedTuple):
    """The posterior of each row's logits, which are independent Gaussians, and its novelty."""

    logits: np.ndarray  # (n, classes)
    deviation: np.ndarray  # (n, classes), or (n, 1)
    novelty: np.ndarray  # (n,)


class ConjugateHead(nn.Module, ABC):
    """A head whose posterior follows from sums over the samples.

    The sums are float64 and stay in host memory, wherever the rest of the model is moved.

    Forgetting costs nothing: instead of the old sums decaying, each new sample is stored with the
    weight exp(age), where the age is the time in windows, and readers divide by that.

    Attributes:
        balanced: Whether each class is weighted by the inverse of its count.
    """

    totals: Tensor
    age: Tensor

    def __init__(self, kenyon_cells: int, n_classes: int, prior: float, balanced: bool) -> None:
        super().__init__()
        self.in_features = checks.count("kenyon_cells", kenyon_cells)
        self.prior = checks.positive("prior", prior)
        self.balanced = bool(balanced)
        self._statistic("totals", checks.count("n_classes", n_classes))
        self._statistic("age")

    @property
    def out_features(self) -> int:
        return len(self.totals)

    @property
    def class_counts(self) -> np.ndarray:
        """The samples of each class that the head still remembers."""
        return self.totals.numpy() / math.exp(self.age.item())

    @abstractmethod
    def belief(self, cells: np.ndarray, values: np.ndarray) -> Belief:
        """What the posterior says about codes, given as active cells and activities (n, k)."""

    @abstractmethod
    def _add(
        self, cells: np.ndarray, values: np.ndarray, y: np.ndarray, weights: np.ndarray, batch: int
    ) -> np.ndarray:
        """Add weighted rows to the sums. Returns each step's loss and hits, or NaN if unknown."""

    def absorb(
        self, cells: np.ndarray, values: np.ndarray, y: np.ndarray, batch: int, window: float
    ) -> np.ndarray:
        """Learn from steps of ``batch`` codes. Returns each step's summed loss and hits."""
        scores, age = [], self.age.numpy()
        increment = min(1 / window, _LARGEST_AGE / 2)
        while len(y):
            if age + increment > _LARGEST_AGE:
                self._rebase()
            # Summed one step after another, so that the cut into blocks cannot matter.
            ages = np.cumsum(np.append(age, np.full(len(y) // batch, increment)))[1:]
            ages = ages[ages <= _LARGEST_AGE]
            rows, weights = len(ages) * batch, np.repeat([math.exp(a) for a in ages], batch)
            scores.append(self._add(cells[:rows], values[:rows], y[:rows], weights, batch))
            age[...] = ages[-1]
            cells, values, y = cells[rows:], values[rows:], y[rows:]
        return np.concatenate(scores)

    def merge(self, other: Self) -> None:
        """Add what ``other`` remembers now."""
        self.add_classes(max(0, other.out_features - self.out_features))
        factor = math.exp(self.age.item() - other.age.item())
        for name, sums in other._sums().items():
            getattr(self, name)[tuple(map(slice, sums.shape))].add_(sums, alpha=factor)
        self._changed()

    def add_classes(self, n: int) -> None:
        """Append ``n`` classes of which nothing has been seen."""
        if checks.count("n", n, minimum=0):
            for name in self._per_class:
                setattr(self, name, nn.functional.pad(getattr(self, name), (0, n)))
            self._changed()

    def forward(self, code: Tensor) -> Tensor:
        """Mean logits (n, classes) of dense codes (n, kenyon_cells). They carry no gradient."""
        if code.shape[1:] != (self.in_features,):
            raise ValueError(f"expected codes of {self.in_features} cells, got {tuple(code.shape)}")
        active = max(1, int((code != 0).sum(1).max()))
        cells = code.abs().topk(active).indices.sort().values
        found = Code(cells, code.gather(1, cells)).on_host()
        return torch.from_numpy(self.belief(*found).logits).to(code)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, prior={self.prior}"

    _per_class: tuple[str, ...] = ("totals",)  # sums whose last axis is the class

    def _statistic(self, name: str, *shape: int) -> None:
        self.register_buffer(name, torch.from_numpy(np.zeros(shape)))

    def _sums(self) -> dict[str, Tensor]:
        return {name: sums for name, sums in self.named_buffers() if "age" not in name}

    def _rebase(self) -> None:
        for sums in self._sums().values():
            sums.mul_(math.exp(-self.age.item()))
        self.age.zero_()
        self._changed()

    def _changed(self) -> None:
        """Drop whatever was derived from the sums."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._changed()
