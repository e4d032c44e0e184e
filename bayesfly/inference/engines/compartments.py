"""Train each compartment of a head as a model of its own, and score their mixture."""

import dataclasses

import numpy as np
import torch

from bayesfly.common.inputs import Inputs
from bayesfly.inference.engines.base import Engine, Outputs, Task
from bayesfly.inference.engines.binding import Binding
from bayesfly.inference.engines.fused.engine import FusedEngine
from bayesfly.inference.prepared.codes import encode
from bayesfly.inference.rules.mesu import MESU
from bayesfly.models.fly import FlyModel
from bayesfly.models.heads import compartments
from bayesfly.models.heads.compartments import CompartmentHead


def split(binding: Binding) -> list[Binding]:
    """A binding for each compartment, under the same rule with that compartment's window."""
    model, rule = binding.model, binding.rule
    assert isinstance(model, FlyModel) and isinstance(model.head, CompartmentHead)
    parts = []
    for index, (readout, window) in enumerate(
        zip(model.head.readouts, model.head.windows(rule.window), strict=True)
    ):
        own, period = rule, binding.period
        if index and isinstance(rule, MESU):
            # At the usual period, a short window would sweep the whole readout at every step.
            own, period = dataclasses.replace(rule, N=window), max(1, int(window) // 3)
        chain = torch.nn.Sequential(model.expansion, readout)
        parts.append(binding.part(chain, readout.posterior.weight, own, period))
    return parts


class CompartmentEngine(Engine):
    """Runs one engine a compartment. Fused ones share the codes."""

    def __init__(self, binding: Binding, parts: list[Engine]) -> None:
        super().__init__(binding, parts[0].samples, parts[0].seed)
        self.name, self._parts = parts[0].name, parts
        model = binding.model
        assert isinstance(model, FlyModel) and isinstance(model.head, CompartmentHead)
        self._expansion, self._head = model.expansion, model.head

    def run(
        self, x: Inputs, y: np.ndarray, batch: int, task: Task, probs: np.ndarray | None = None
    ) -> np.ndarray:
        from bayesfly.models.heads import kernels

        head, record, steps = self._head, self.binding.record, len(y) // batch
        found = np.empty((len(self._parts), len(y), head.out_features), np.float32)
        code = encode(self._expansion, x).on_host() if self.name == "fused" else None
        for part, own in zip(self._parts, found, strict=True):
            part.binding.record.steps = record.steps
            if code is not None and isinstance(part, FusedEngine):
                steps = min(steps, len(part.run_codes(*code, y, batch, own)))
            else:
                steps = min(steps, len(part.run(x, y, batch, task, own)))
        scores, hits = np.zeros((steps, 2)), head.hits.numpy(force=True)
        if steps:
            settings = compartments.SHARPNESS, compartments.DISCOUNT
            kernels.mix_compartments(found, y[: steps * batch], hits, *settings, scores)
            head.hits.copy_(torch.from_numpy(hits))
        record.steps += steps
        return scores

    def prepare(self, batch: int) -> None:
        for part in self._parts:
            part.prepare(batch)

    def prepare_outputs(self, x: Inputs) -> None:
        self._weights = self._head.weights

    def outputs(self) -> Outputs:
        draws = np.concatenate([part.outputs().draws for part in self._parts])
        return Outputs(draws, weights=self._weights)
