"""Run what stands around a fly model, so that the fly model itself can keep its fast path."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bayesfly.common.batch import (
    BadRowError,
    Inputs,
    clean_numbers,
)
from bayesfly.inference.prepared.calling import Caller
from bayesfly.likelihoods.outputs import DeferredOutputs, Outputs
from bayesfly.models.passes import sampling
from bayesfly.models.structure import Structure

_ROWS_AT_ONCE = 64


def steps_at_once(batch: int) -> int:
    """How many steps' rows go through the frozen layers together."""
    return max(1, _ROWS_AT_ONCE // batch)


class _ReachedError(Exception):
    """Ends a forward pass at the expansion."""


class FrozenEncoder:
    """The model up to its expansion, in evaluation mode, and whatever it does after its head."""

    def __init__(self, caller: Caller, structure: Structure) -> None:
        assert structure.expansion is not None and structure.head is not None
        self._caller, self._expansion, self._head = caller, structure.expansion, structure.head
        self._examined = structure.is_chain
        self._changes_outputs = False
        self._keeps_ranking = True

    def features(self, x: Inputs, batch: int = 1) -> np.ndarray:
        """The clean rows that the expansion would read."""
        if not self._examined:
            self._examine(x[:1])
        size = steps_at_once(batch) * batch
        rows = np.concatenate([self._read(x[at : at + size]) for at in range(0, len(x), size)])
        dtype = np.float64 if self._expansion.gain.dtype == torch.float64 else np.float32
        try:
            return clean_numbers(rows, dtype)
        except BadRowError as error:
            raise BadRowError(error.row, f"{error.fault} of the frozen layers' output") from None

    def finish(self, x: Inputs, outputs: Outputs | DeferredOutputs) -> Outputs | DeferredOutputs:
        """The model's own outputs, given the head's."""
        if not self._changes_outputs:
            return outputs
        outputs = outputs.resolve() if isinstance(outputs, DeferredOutputs) else outputs
        draws = [self._run_with(x, torch.from_numpy(draw))[0] for draw in outputs.draws]
        belief = outputs.belief
        if belief is not None:  # only its novelty is still that of the whole model
            mean, deviation = torch.stack(draws).mean(0), torch.stack(draws).std(0, correction=0)
            moments = mean.numpy(force=True), deviation.numpy(force=True)
            belief = type(belief)(*moments, novelty=belief.novelty)
        return outputs._replace(draws=torch.stack(draws).numpy(force=True), belief=belief)

    def check_targets(self, y: np.ndarray) -> None:
        """Refuse targets that are not the head's own, since no gradient leads back to it."""
        if self._changes_outputs and not (self._keeps_ranking and y.ndim == 1):
            raise ValueError(
                "the model changes its head's output, and this head can only learn targets that "
                "are its own: transform the targets instead, or use head='mean-field'"
            )

    def _read(self, x: Inputs) -> np.ndarray:
        reached = []

        def stop(rows: Tensor) -> Tensor:
            reached.append(rows)
            raise _ReachedError

        with (
            self._caller.evaluating(),
            sampling(False),
            suppress(_ReachedError),
            _standing_in(self._expansion, stop),
        ):
            self._caller(x, None)
        if not reached:
            raise ValueError("the model's forward never calls its expansion")
        (rows,), width = reached, self._expansion.in_features
        if rows.shape[0] != len(x) or rows[0].numel() != width:
            raise ValueError(
                f"the fly model takes {width} features a sample, but the layers before it give "
                f"the shape {tuple(rows.shape)} for {len(x)} samples"
            )
        rows = rows.float() if rows.dtype.itemsize < 4 else rows
        return rows.reshape(len(x), width).numpy(force=True)

    def _examine(self, row: Inputs) -> None:
        """Put known numbers in the place of the code and of the head's output, and follow them."""
        source = torch.Generator().manual_seed(0)
        given = torch.randn(1, self._head.out_features, generator=source)
        result, code_arrives = self._run_with(row, given)
        if not code_arrives:
            raise ValueError(
                "the model changes the code between its expansion and its head, which only "
                "head='mean-field' can learn through"
            )
        result = result.cpu().float()
        same_shape = result.shape == given.shape
        self._changes_outputs = not (same_shape and torch.equal(result, given))
        self._keeps_ranking = same_shape and bool((result[0, given[0].argsort()].diff() >= 0).all())
        self._examined = True

    def _run_with(self, x: Inputs, outputs: Tensor) -> tuple[Tensor, bool]:
        """The result if the head gave ``outputs``, and whether the head got the code unchanged."""
        like = self._expansion.gain
        code = torch.linspace(-1, 2, self._expansion.kenyon_cells).to(like).expand(len(x), -1)
        received: list[bool] = []

        def head(found: Tensor) -> Tensor:
            received.append(torch.equal(found, code))
            return outputs.to(like, copy=True)

        with (
            self._caller.evaluating(),
            sampling(False),
            _standing_in(self._head, head),
            _standing_in(self._expansion, lambda rows: code.clone()),
        ):
            return self._caller(x, None), received == [True]


@contextmanager
def _standing_in(module: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Replace a module's ``forward`` for this thread. Its hooks still run."""
    original, thread, had_own = module.forward, threading.get_ident(), "forward" in vars(module)

    def either(x: Tensor) -> Any:
        return (forward if threading.get_ident() == thread else original)(x)

    vars(module)["forward"] = either
    try:
        yield
    finally:
        del vars(module)["forward"]
        if had_own:
            vars(module)["forward"] = original
