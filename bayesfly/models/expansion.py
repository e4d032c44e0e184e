"""The fly's sparse expansion: frozen random wiring onto Kenyon cells, of which a few fire."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bayesfly.common import checks, wiring
from bayesfly.models import passes
from bayesfly.models.categories import CategoryInputs

MAX_SYNAPSES = 2**30
_CHUNK = 2**21  # activations held at once
SOURCE = "expansion_inputs"  # a dense code's attribute, for a head that reads the inputs as well


class Code(NamedTuple):
    """Sparse codes: each row's active cells in rising order (n, k), and their activities (n, k)."""

    cells: Tensor
    values: Tensor

    def on_host(self) -> tuple[np.ndarray, np.ndarray]:
        return self.cells.int().numpy(force=True), self.values.float().numpy(force=True)

    def dense(self, width: int) -> Tensor:
        zeros = self.values.new_zeros(len(self.values), width)
        return zeros.scatter(1, self.cells.long(), self.values)


# A kernel's faster way to the same winners and activations. It returns None where it has none.
Search = Callable[["FlyExpansion", Tensor], Code | None]
search: ContextVar[Search | None] = ContextVar("search", default=None)


class FlyExpansion(nn.Module):
    """Project (n, in_features) onto (n, kenyon_cells) and silence all but the most active cells.

    By default this is the layer of Zou, Zang and Ji: each cell sums ``synaptic_degree`` distinct
    inputs, and the winners keep their activations. Ties go to the lower cell. Sums run in a fixed
    order, so every backend and device finds the same cells. Gradients reach the input.

    Args:
        in_features: Width of the input. Images are flattened.
        kenyon_cells: Width of the code.
        synaptic_degree: Inputs a cell.
        coding_level: The fraction of cells that fire. At least one does.
        weights: ``"binary"`` (all 1), ``"signed"`` (+1 or -1), ``"normal"``, or ``"mixed"``: a
            cell then uses from one to all of its synapses, with normal weights of length 1.
        offset: Add a normal offset to each cell, as large as the length of its weights, which
            lets the code tell inputs apart by their length as well as their direction.
        subtract_kth: Subtract the last winner's activation, which makes the code continuous.
        unit_length: Scale each code to length 1.
        seed: Fixes the wiring.

    >>> code = FlyExpansion(50, 2000, 6, 0.01, seed=0)(torch.rand(3, 50))
    >>> (code != 0).sum(1).tolist()
    [20, 20, 20]
    """

    indices: Tensor
    strengths: Tensor | None
    offsets: Tensor | None
    centre: Tensor
    gain: Tensor
    _category_inputs: CategoryInputs | None = None  # if some inputs stand for a table's categories

    @torch.inference_mode(False)
    def __init__(
        self,
        in_features: int,
        kenyon_cells: int = 2000,
        synaptic_degree: int = 6,
        coding_level: float = 0.01,
        *,
        weights: str = "binary",
        offset: bool = False,
        subtract_kth: bool = False,
        unit_length: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.in_features = checks.count("in_features", in_features)
        self.kenyon_cells = cells = checks.count("kenyon_cells", kenyon_cells)
        self.synaptic_degree = degree = checks.count("synaptic_degree", synaptic_degree)
        self.coding_level = checks.positive("coding_level", coding_level)
        self.weights = checks.one_of("weights", weights, ("binary", "signed", "normal", "mixed"))
        self.subtract_kth, self.unit_length = bool(subtract_kth), bool(unit_length)
        if degree > in_features:
            raise ValueError(f"synaptic_degree {degree} exceeds the {in_features} input features")
        if coding_level > 1:
            raise ValueError(
                f"coding_level is a fraction of the cells, up to 1: got {coding_level}"
            )
        if cells * degree > MAX_SYNAPSES:
            raise ValueError(
                f"{cells:,} cells of degree {degree} exceed the limit of {MAX_SYNAPSES:,} synapses"
            )
        self.active_cells = max(1, round(coding_level * cells))
        if subtract_kth and self.active_cells == 1:
            raise ValueError("one active cell less itself is always zero: raise coding_level")

        rng = np.random.default_rng(checks.draw_seed(seed))
        strengths = offsets = None
        if weights == "mixed":
            indices, used = wiring.mixed_wiring(rng, in_features, cells, degree)
            strengths = torch.from_numpy(used)
        else:
            indices = wiring.uniform_wiring(rng, in_features, cells, degree)
        self.register_buffer("indices", torch.from_numpy(indices))
        if weights == "signed":
            strengths = torch.from_numpy(rng.integers(2, size=(cells, degree), dtype="i1") * 2 - 1)
        elif weights == "normal":
            strengths = torch.from_numpy(rng.standard_normal((cells, degree), dtype="f4"))
        if offset:
            length = 1.0 if weights == "mixed" else math.sqrt(degree)
            offsets = torch.from_numpy(rng.standard_normal(cells, dtype="f4") * length)
        self.register_buffer("strengths", strengths)
        self.register_buffer("offsets", offsets)
        self.register_buffer("centre", torch.zeros(in_features))
        self.register_buffer("gain", torch.ones(in_features))

    def forward(self, x: Tensor) -> Tensor:
        passes.leave_graph()
        rows = self._rows(x)
        dense = self._code(rows).dense(self.kenyon_cells)
        if math.prod(x.shape[1:]) != self.in_features:
            return dense.view(*x.shape[:-1], -1)
        vars(dense)[SOURCE] = (rows.detach() - self.centre) * self.gain
        return dense

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The code without its zeros: active cells in rising order, and activities, (n, k)."""
        return self._code(self._rows(x))

    def _typical_deviation(self) -> float:
        # Of a cell's activation, for standardised inputs.
        squares = self.synaptic_degree if self.strengths is None else self.strengths.float() ** 2
        total = torch.as_tensor(squares).sum(-1) + (0 if self.offsets is None else self.offsets**2)
        return math.sqrt(total.float().mean())

    @torch.inference_mode(False)
    def _add_inputs(self, n: int, seed: int, cells_each: int | None = None) -> np.ndarray:
        # Append inputs and return their positions. Rows in which they are 0 keep their codes.
        # They are wired like the others, or else with the weight 1 onto `cells_each` cells.
        new = np.arange(self.in_features, self.in_features + n)
        if self.strengths is None:
            self.weights, self.strengths = "signed", torch.ones_like(self.indices, dtype=torch.int8)
        indices, strengths = self.indices.numpy().copy(), self.strengths.numpy().copy()
        for position in new.tolist():
            rng = np.random.default_rng([seed, position])
            indices, strengths = wiring.wire_new_input(
                rng, indices, strengths, position, self.weights, cells_each
            )
        self.in_features, self.synaptic_degree = self.in_features + n, indices.shape[1]
        self.indices, self.strengths = torch.from_numpy(indices), torch.from_numpy(strengths)
        self.centre = nn.functional.pad(self.centre, (0, n))
        self.gain = nn.functional.pad(self.gain, (0, n), value=1.0)
        return new

    def _rows(self, x: Tensor) -> Tensor:
        if self.in_features not in (x.shape[-1], math.prod(x.shape[1:])):
            raise ValueError(f"expected {self.in_features} features, got shape {tuple(x.shape)}")
        return x.reshape(-1, self.in_features)

    def _code(self, rows: Tensor) -> Code:
        x = (rows - self.centre) * self.gain
        with torch.no_grad():
            faster = search.get()
            cells, values = (faster and faster(self, rows)) or self._search(x)
        if x.requires_grad:
            terms = x.gather(1, self.indices[cells].flatten(1).long()).view(*cells.shape, -1)
            sums = (terms if self.strengths is None else terms * self.strengths[cells]).sum(2)
            values = values + (sums - sums.detach())
        if self.subtract_kth:
            values = values - values.min(1, keepdim=True).values
        if self.unit_length:
            length = torch.linalg.vector_norm(
                values, dim=1, keepdim=True, dtype=checks.widest_float(values.device)
            )
            values = values / torch.where(length > 0, length, 1).to(values.dtype)
        return Code(cells, values)

    def _search(self, x: Tensor) -> Code:
        parts = [self._winners(part) for part in x.split(max(1, _CHUNK // self.kenyon_cells))]
        return Code(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def _winners(self, x: Tensor) -> tuple[Tensor, Tensor]:
        by_input = x.T.contiguous()
        sums = x.new_zeros(self.kenyon_cells, len(x))
        for j, inputs in enumerate(self.indices.T.int().contiguous()):
            term = by_input.index_select(0, inputs)
            sums += term if self.strengths is None else term.mul_(self.strengths[:, j, None])
        if self.offsets is not None:
            sums += self.offsets[:, None]
        sums, k = sums.T.contiguous(), self.active_cells
        last = sums.topk(k, sorted=False).values.min(1, keepdim=True).values
        # topk orders ties as it likes, so rank again by keys that are all different.
        early = torch.arange(self.kenyon_cells, 0, -1, device=x.device, dtype=torch.int32)
        keys = torch.where(sums > last, early + self.kenyon_cells, early * (sums == last))
        cells = keys.topk(k, sorted=False).indices.sort().values
        return cells, sums.gather(1, cells)

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, kenyon_cells={self.kenyon_cells}, "
            f"synaptic_degree={self.synaptic_degree}, active_cells={self.active_cells}, "
            f"weights={self.weights!r}"
        )
