"""Let the package's own networks set the scale of their inputs and targets from the stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from bayesfly.common.inputs import Inputs
from bayesfly.inference.prepared.structure import Structure, own_ends
from bayesfly.likelihoods.base import Likelihood
from bayesfly.models.expansion import FlyExpansion
from bayesfly.models.gaussian import gaussians
from bayesfly.models.scaling import RunningScale
from bayesfly.models.training_state import training_state


class Scaler:
    """Feeds the running scales on a network's record, and puts them into its end layers.

    A step that brings a check is learned under the scale that its own rows have led to.

    Attributes:
        applied: The inputs' centre and gain, (2, width), unless they are left as they come.
    """

    def __init__(self, model: nn.Module, structure: Structure) -> None:
        first, last = own_ends(model, structure)
        self._record, self._closed_form = training_state(model), structure.learns_itself
        # A record and a layer each, since holding the network itself would keep it alive.
        self._ends: dict[str, tuple[Any, Any]] = {
            name: (training_state(chain), chain[side])
            for name, chain, side in (("inputs", first, 0), ("targets", last, -1))
            if chain is not None
        }
        self._input_scales = {} if first is None else training_state(first).scales
        self._applied: tuple[object, np.ndarray | None] = None, None

    @property
    def applied(self) -> np.ndarray | None:
        scale = self._input_scales.get("inputs")
        if scale is None or not scale.applied:
            return None
        if scale.table is not self._applied[0]:
            self._applied = scale.table, scale.affine.astype(np.float32)
        return self._applied[1]

    def follows(self, name: str) -> bool:
        return name in self._ends and name in self._ends[name][0].scales

    def start(self, x: Inputs, y: np.ndarray, likelihood: Likelihood) -> None:
        """Begin to follow, unless the model's weights already rest on the scale as it is."""
        if self._record.steps or self._record.sketch is not None:
            return
        wanted = {"inputs": x, "targets": y if likelihood._needs_standard_targets else None}
        for name, (record, layer) in self._ends.items():
            rows, width = (
                wanted[name],
                layer.in_features if name == "inputs" else layer.out_features,
            )
            fits = isinstance(rows, np.ndarray) and rows.dtype.kind == "f" and rows[0].size == width
            if fits and not record.steps and all(_is_fresh(end) for _, end in self._ends.values()):
                record.scales.setdefault(name, RunningScale.of(width))

    def observe_one(self, row: np.ndarray, label: np.ndarray) -> None:
        """`observe` for a row of the right width and its class number."""
        if (scale := self._input_scales.get("inputs")) is not None:
            self._input_scales["inputs"] = scale.observed(row, label)

    @property
    def checks_next_input(self) -> bool:
        scale = self._input_scales.get("inputs")
        return scale is not None and scale.rows_to_check == 1

    def is_due(self, rows: int) -> bool:
        """Whether a check falls within so many further rows."""
        return any(scale.rows_to_check <= rows for _, scale in self._scales())

    def steps_at_once(self, rows: int, batch: int) -> int:
        """A step that brings a check goes alone."""
        waits = [max((scale.rows_to_check - 1) // batch, 1) for _, scale in self._scales()]
        return min([rows // batch, *waits])

    def observe(self, x: Any, y: np.ndarray) -> None:
        labels = y if y.ndim == 1 and y.dtype.kind == "i" else None
        for name, scale in self._scales():
            rows = x if name == "inputs" else y
            fits = isinstance(rows, np.ndarray) and rows.size == len(y) * scale.table.shape[1]
            if fits:
                self._ends[name][0].scales[name] = scale.observed(rows, labels)

    @contextmanager
    def following(
        self, x: Inputs, y: np.ndarray, batch: int, likelihood: Likelihood
    ) -> Iterator[None]:
        """Around the learning of `steps_at_once`. A step that fails leaves the scale as it was."""
        earlier, steps, state = dict(self._scales()), self._record.steps, likelihood.state
        if checks := self.is_due(batch):
            self.observe(x, y)
            for name, scale in self._scales():
                early, layer = earlier[name].is_early, self._ends[name][1]
                due = earlier[name].rows_to_check <= batch and scale is not earlier[name]
                if due:
                    scale = scale.checked(early, _heeds_length(layer), self._closed_form)
                    self._set(name, scale, likelihood)
        try:
            yield
        finally:
            rows = (self._record.steps - steps) * batch
            if checks and not rows:
                for name, scale in earlier.items():
                    self._set(name, scale, likelihood)
                likelihood.state = state
            elif rows and earlier and not checks:
                self.observe(x[:rows], y[:rows])

    def _scales(self) -> list[tuple[str, RunningScale]]:
        return [
            (name, end[0].scales[name]) for name, end in self._ends.items() if name in end[0].scales
        ]

    def _set(self, name: str, scale: RunningScale, likelihood: Likelihood) -> None:
        record, layer = self._ends[name]
        (old_centre, old_gain), (centre, gain) = record.scales[name].affine, scale.affine
        sketch = self._record.sketch
        record.scales[name] = scale
        if (centre == old_centre).all() and (gain == old_gain).all():
            return
        neutral = not scale.applied
        if name == "targets":
            gain = np.exp2(np.log2(gain).round())  # so that the noise changes units exactly
            layer._set_scale(
                "output_scale", None if neutral else torch.tensor(np.stack([centre, gain]))
            )
            likelihood._restart(gain)
            return
        if isinstance(layer, FlyExpansion):
            layer.centre.copy_(torch.from_numpy(centre))
            layer.gain.copy_(torch.from_numpy(gain))
        else:
            layer._set_scale("input_scale", None if neutral else torch.from_numpy(scale.affine))
        if sketch is not None and not sketch.of_features and sketch.width == len(gain):
            sketch.rescale(gain / old_gain, (old_centre - centre) * gain)


def _is_fresh(layer: nn.Module) -> bool:
    """Whether neither `adapt` nor an optimizer has been at work."""
    if isinstance(layer, FlyExpansion):
        return not layer.centre.any() and bool((layer.gain == 1).all())
    found = gaussians(layer).values()
    return all(g.mu.grad is None and g.sigma.min() == g.sigma.max() for g in found)


def _heeds_length(layer: nn.Module) -> bool:
    return not isinstance(layer, FlyExpansion) or layer.offsets is not None
