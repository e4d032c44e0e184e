"""What the heads with a closed-form posterior share."""

import itertools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from bayesfly.common import checks
from bayesfly.common.batch import Batch
from bayesfly.models import codes
from bayesfly.models.expansion import FlyExpansion
from bayesfly.models.heads import on_device
from bayesfly.models.heads.base import CodeBlock, Head, Views

# Weights stay below exp of this, far from float64's limit even after they are squared.
_LARGEST_AGE = 100.0


class ConjugateHead(Head):
    """A head whose posterior follows from sums over the samples.

    Declare the sums with `add_statistic`, and write `update` and `belief`. Forgetting, growth,
    merging and saving then come by themselves. The sums are float64 and stay in host memory,
    wherever the rest of the model is moved. Only the built-in heads' largest sums follow it.

    Forgetting costs nothing: instead of the old sums decaying, each new sample is stored with the
    weight exp(age), where the age is the time in windows. `remembered` divides by that.

    Args:
        kenyon_cells: Width of the code.
        n_classes: Number of classes.
    """

    age: Tensor
    _clocks: ClassVar[tuple[str, ...]] = ("age",)  # the buffers that are not sums
    _follows_device: ClassVar[tuple[str, ...]] = ()  # the sums that `on_device` can work on

    def __init__(self, kenyon_cells: int, n_classes: int) -> None:
        super().__init__(kenyon_cells, n_classes)
        self._per_class: list[str] = []
        self._views: Views[SimpleNamespace] = Views()
        self.add_statistic("age")

    def add_statistic(self, name: str, *shape: int, per_class: bool = False) -> None:
        """Declare a sum that starts at zero. ``per_class`` appends an axis for the classes."""
        if per_class:
            shape = (*shape, self.out_features)
            self._per_class.append(name)
        with torch.inference_mode(False):
            self.register_buffer(name, torch.from_numpy(np.zeros(shape)))

    def remembered(self, name: str) -> np.ndarray:
        """A sum as it stands after forgetting, in units of one fresh sample."""
        return getattr(self, name).numpy(force=True) / math.exp(self.age.item())

    def update(
        self, code: CodeBlock, y: np.ndarray, weights: np.ndarray, batch: int
    ) -> np.ndarray | None:
        """Add the rows to the sums in place, each times its weight.

        It may return the scores of `Head.learn`. If it does not, online loss and accuracy are NaN.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update")

    def learn(self, code: CodeBlock, y: np.ndarray, batch: int, window: float) -> np.ndarray:
        scores, age = [], self._arrays().age
        increment = min(1 / window, _LARGEST_AGE / 2)
        while True:
            if float(age) + increment > _LARGEST_AGE:
                self._rebase()
            # Summed one step after another, so that the cut into blocks cannot matter.
            sums = itertools.accumulate([increment] * (len(y) // batch), initial=float(age))
            ages = list(itertools.takewhile(lambda age: age <= _LARGEST_AGE, sums))[1:]
            rows, units = len(ages) * batch, np.array(list(map(math.exp, ages))).repeat(batch)
            found = self._absorb(code if rows == len(y) else code[:rows], y[:rows], units, batch)
            scores.append(np.full((len(ages), 2), np.nan) if found is None else found)
            age[...] = ages[-1]
            if rows == len(y):
                return np.concatenate(scores)
            code, y = code[rows:], y[rows:]

    def merge(self, other: Self) -> None:
        self.add_classes(max(0, other.out_features - self.out_features))
        factor = math.exp(self.age.item() - other.age.item())
        self._changing()
        for name, sums in other._sums().items():
            own = getattr(self, name)[tuple(map(slice, sums.shape))]
            own.add_(sums.to(own.device), alpha=factor)

    def add_classes(self, n: int) -> None:
        if checks.count("n", n, minimum=0):
            for name in self._per_class:
                setattr(self, name, _add_columns(getattr(self, name), n))
            self.out_features += n

    def __getstate__(self) -> dict[str, Any]:
        buffers = {name: sums.contiguous() for name, sums in self.named_buffers(recurse=False)}
        return super().__getstate__() | {"_buffers": buffers}  # without their room to grow

    def _absorb(
        self, code: CodeBlock, y: np.ndarray, units: np.ndarray, batch: int
    ) -> np.ndarray | None:
        """``units`` is the stored weight of one fresh sample at each row."""
        return self.update(code, y, stored_weights(code, units), batch)

    def _sums(self) -> dict[str, Tensor]:
        return {name: sums for name, sums in self.named_buffers() if name not in self._clocks}

    def _rebase(self) -> None:
        self._changing()
        for sums in self._sums().values():
            sums.mul_(math.exp(-self.age.item()))
        self.age.zero_()

    def _changing(self) -> None:
        """Let go of whatever was derived from the sums, before they change but by `update`."""

    def _arrays(self) -> SimpleNamespace:
        """The sums by name, each contiguous with its spare columns, or None if on a device."""
        return self._views.of(self._buffers.values(), self.out_features, self._new_arrays)

    def _new_arrays(self) -> SimpleNamespace:
        found = SimpleNamespace()
        for name, sums in self.named_buffers(recurse=False):
            is_away = name in self._follows_device and on_device.holds(sums)
            setattr(found, name, None if is_away else with_room(sums).numpy())
        return found

    @torch.inference_mode(False)
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name in self._follows_device:  # they keep their type, and so need a device that has it
            sums = getattr(self, name)
            device = fn(sums.new_zeros(0, dtype=torch.float32)).device
            if device.type == "meta" or checks.widest_float(device) != torch.float64:
                device = torch.device("cpu")
            if device != sums.device:
                self._changing()
                setattr(self, name, sums.contiguous().to(device))
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        for key in state.keys() & {prefix + name for name in self._per_class}:
            state[key] = state[key].contiguous()

    def _load_from_state_dict(self, *args: Any) -> None:
        self._changing()
        super()._load_from_state_dict(*args)
        for name in self._per_class:  # with assign=True, it could be a view of anything
            setattr(self, name, getattr(self, name).contiguous())


def stored_weights(code: CodeBlock, units: np.ndarray) -> np.ndarray:
    """What each row adds to the sums: a fresh sample's stored weight, times the row's own."""
    return units if code.weights is None else units * code.weights


def with_room(table: Tensor) -> Tensor:
    """A matrix from `_add_columns` together with its spare columns, which are zero."""
    if table.is_contiguous():
        return table
    return table.as_strided((len(table), table.stride(0)), table.stride())


def _add_columns(table: Tensor, n: int) -> Tensor:
    """``table`` with ``n`` more zeros on its last axis. A matrix becomes a view of a wider one.

    One that has to move gets a quarter more room than it needs, as Python's lists do. Adding the
    classes one by one then costs no more than a few copies of the final table.
    """
    if table.ndim != 2:
        return torch.nn.functional.pad(table, (0, n))
    room, columns = with_room(table), table.shape[1] + n
    if room.shape[1] < columns:
        room = torch.nn.functional.pad(table, (0, n + columns // 4))
    return room[:, :columns]


class ClassCountingHead(ConjugateHead):
    """What the full and the Dirichlet head share: a prior, and a count of each class.

    Attributes:
        balanced: Whether each class is weighted by the inverse of its count.
    """

    totals: Tensor

    def __init__(self, kenyon_cells: int, n_classes: int, prior: float, balanced: bool) -> None:
        super().__init__(kenyon_cells, n_classes)
        self.prior = checks.positive("prior", prior)
        self.balanced = bool(balanced)
        self.add_statistic("totals", per_class=True)

    def _learn_one(
        self, batch: Batch, expansion: FlyExpansion, window: float, answers: np.ndarray | None
    ) -> tuple[float, float] | None:
        age = self._arrays().age
        if window < 1 or (later := age.item() + 1 / window) > _LARGEST_AGE:
            return None
        code = CodeBlock(*codes.encode(expansion, batch.x), weights=batch.weight)
        found = self._absorb(code, batch.y, np.array([math.exp(later)]), 1)
        age[...] = later
        return (math.nan, math.nan) if found is None else (found[0, 0], found[0, 1])

    @property
    def class_counts(self) -> np.ndarray:
        """The samples of each class that the head still remembers."""
        return self.remembered("totals")
