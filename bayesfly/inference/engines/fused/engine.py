"""Decide whether the kernels can train a model, and hand them blocks."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from bayesfly.inference.engines.base import Block, Engine
from bayesfly.inference.engines.binding import Binding
from bayesfly.kernels.network import MAX_SLOTS, slot_names
from bayesfly.likelihoods.outputs import Outputs
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.stack import Stack

if TYPE_CHECKING:
    from bayesfly.inference.engines.fused.workspace import Workspace

_KEPT_WORKSPACES = 4


class FusedEngine(Engine):
    """Trains a stack of linear layers in place, on the tensors' own memory."""

    name = "fused"

    def __init__(self, binding: Binding, samples: int, seed: int) -> None:
        super().__init__(binding, samples, seed)
        assert isinstance(binding.stack, Stack)
        self._stack = binding.stack
        self._workspaces: dict[tuple[int, str], Workspace] = {}

    @staticmethod
    def why_unsupported(binding: Binding) -> str | None:
        rule, stack = binding.rule, binding.stack
        if not rule.fusable or len(slot_names(rule)) > MAX_SLOTS:
            return f"the rule {rule.name!r} has no fused form with these options"
        if rule.bayesian and rule.needs_fisher:
            return "it has no squared gradients under a Bayesian rule"
        if not binding.likelihood._fusable:
            return f"the likelihood {binding.likelihood.name!r} has no fused form"
        if isinstance(stack, str):
            return stack
        if binding.device.type != "cpu":
            return f"it runs on the CPU, and the model is on {binding.device}"
        for layer in stack.layers:
            for weight in layer.weights:
                if rule.bayesian and not isinstance(weight, GaussianParameter):
                    return "the model mixes plain and Gaussian layers"
                trained = binding.find(weight)
                if trained is None or trained.frozen:
                    return "some weights are frozen"
                if any(
                    t.dtype != torch.float32 or not t.is_contiguous() for t in trained.tensors()
                ):
                    return f"{trained.name} is not contiguous float32"
        if rule.bayesian and not stack.local:
            return "it draws pre-activations, and a layer has sampling='weights'"
        return None

    def run(self, block: Block) -> np.ndarray:
        x, coder = block.x, self.binding.prepared.coder
        assert isinstance(x, np.ndarray)
        cells, values = (None, self._stack.scaled(x)) if coder is None else coder.sparse(x)
        return self.run_codes(cells, values, block)

    def run_codes(self, cells: np.ndarray | None, values: np.ndarray, block: Block) -> np.ndarray:
        """`run` on rows that are already encoded."""
        self._latest = self.workspace(block)
        scores = np.empty((len(block.y) // block.batch, 2))
        kept = block.errors if block.probs is None else block.probs
        if (scale := self._stack.layers[-1].scale("output_scale")) is None:
            done = self._latest.run(values, cells, block.y, scores, kept)
        else:
            with self.binding.likelihood._in_units(scale[1]):
                done = self._latest.run(
                    values, cells, (block.y - scale[0]) * scale[1], scores, kept
                )
            scores[:done, 0] -= block.batch * np.log(scale[1], dtype=float).sum()
        self.binding.record.steps += done
        return scores[:done]

    def workspace(self, block: Block) -> "Workspace":
        """The one that runs such blocks, once they have been prepared for."""
        return self._workspaces[self._key(block)]

    def outputs(self) -> Outputs:
        return Outputs(self._stack.unscaled(self._latest.outputs()))

    def is_ready(self, block: Block) -> bool:
        return self._key(block) in self._workspaces

    def prepare(self, block: Block) -> None:
        if self.is_ready(block):
            return
        from bayesfly.inference.engines.fused.workspace import Workspace

        if len(self._workspaces) == _KEPT_WORKSPACES:
            del self._workspaces[next(iter(self._workspaces))]
        key = self._key(block)
        self._workspaces[key] = Workspace(self.binding, self._stack, *key, self.samples, self.seed)

    def _key(self, block: Block) -> tuple[int, str]:
        return block.batch, self.binding.likelihood._kernel(block.y)
