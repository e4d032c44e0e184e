"""Both engines' form for heads that learn by themselves. They differ only in how they encode."""

from dataclasses import replace

import numpy as np

from bayesfly.inference.engines.base import Block, Engine
from bayesfly.inference.engines.binding import Binding
from bayesfly.inference.prepared.codes import has_fused_encoder
from bayesfly.inference.prepared.noise import draw_from
from bayesfly.likelihoods.outputs import Belief, Outputs, resolved


class ClosedFormEngine(Engine):
    """Encodes a block, and has the head learn it."""

    name = "fused"
    _belief: Belief

    @staticmethod
    def why_unsupported(binding: Binding) -> str | None:
        expansion = binding.prepared.structure.expansion
        assert expansion is not None
        return None if has_fused_encoder(expansion) else "it needs float32 on the CPU"

    def run(self, block: Block) -> np.ndarray:
        binding = self.binding
        head, coder = binding.prepared.structure.head, binding.prepared.coder
        assert head is not None and coder is not None
        code = coder.block(block.x, self.name == "fused", block.weights)
        if block.categories is not None:
            code = replace(
                code, categories=block.categories, together=block.together, probs=block.probs
            )
        if block.keep_outputs:
            self._belief = resolved(head.belief(code))
        scores = head.learn(code, block.y, block.batch, binding.rule.window)
        binding.record.steps += len(scores)
        return scores

    def outputs(self) -> Outputs:
        return draw_from(self._belief, self.samples, self.seed)


class TorchClosedFormEngine(ClosedFormEngine):
    """The same, with the codes computed by torch on the expansion's device."""

    name = "autograd"
