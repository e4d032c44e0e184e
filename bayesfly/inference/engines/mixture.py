"""Train each layer of a head as a model of its own, and let the head score their mixture."""

import dataclasses

import numpy as np
from torch import nn

from bayesfly.inference.engines.base import Block, Engine
from bayesfly.inference.engines.binding import Binding
from bayesfly.inference.engines.fused.engine import FusedEngine
from bayesfly.inference.rules.mesu import MESU
from bayesfly.likelihoods.outputs import Outputs


def split(binding: Binding) -> list[Binding]:
    """A binding for each of the head's layers, under the same rule with that layer's window."""
    structure, rule = binding.prepared.structure, binding.rule
    head, expansion = structure.head, structure.expansion
    assert head is not None and expansion is not None
    parts: list[Binding] = []
    for layer, window in zip(head.layers(), head.windows(rule.window), strict=True):
        own, period = rule, binding.period
        if parts and isinstance(rule, MESU):
            # At the usual period, a short window would sweep the whole layer at every step.
            own, period = dataclasses.replace(rule, N=window), max(1, int(window) // 3)
        parts.append(binding.part(nn.Sequential(expansion, layer), own, period))
    return parts


class MixtureEngine(Engine):
    """Runs one engine a layer. Fused ones share the codes."""

    def __init__(self, binding: Binding, parts: list[Engine]) -> None:
        super().__init__(binding, parts[0].samples, parts[0].seed)
        head, coder = binding.prepared.structure.head, binding.prepared.coder
        assert head is not None and coder is not None
        self.name, self._parts, self._head, self._coder = parts[0].name, parts, head, coder
        self._shares = head.weights

    def run(self, block: Block) -> np.ndarray:
        head, record, steps = self._head, self.binding.record, len(block.y) // block.batch
        if block.keep_outputs:
            self._shares = head.weights
        found = np.empty((len(self._parts), len(block.y), head.out_features), np.float32)
        code = self._coder.sparse(block.x) if self.name == "fused" else None
        for part, probs in zip(self._parts, found, strict=True):
            part.binding.record.steps, own = record.steps, block._replace(probs=probs)
            if code is not None and isinstance(part, FusedEngine):
                steps = min(steps, len(part.run_codes(*code, own)))
            else:
                steps = min(steps, len(part.run(own)))
        record.steps += steps
        return head.mix(found, block.y[: steps * block.batch], steps) if steps else np.zeros((0, 2))

    def is_ready(self, block: Block) -> bool:
        return self._parts[-1].is_ready(block)

    def prepare(self, block: Block) -> None:
        for part in self._parts:
            part.prepare(block)

    def outputs(self) -> Outputs:
        draws = np.concatenate([part.outputs().draws for part in self._parts])
        return Outputs(draws, shares=self._shares)
