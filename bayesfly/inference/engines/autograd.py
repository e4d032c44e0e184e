"""The autograd engine: any module, rule, batch size and device."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from bayesfly.common import checks
from bayesfly.common.inputs import TaskKey
from bayesfly.inference.engines import fisher
from bayesfly.inference.engines.backward import Differentiator
from bayesfly.inference.engines.base import Block, Engine
from bayesfly.inference.prepared import calling
from bayesfly.inference.prepared.codes import fused_search
from bayesfly.inference.prepared.trunk import Trunk
from bayesfly.likelihoods.outputs import Outputs
from bayesfly.models import passes
from bayesfly.models.stack import LayerCall, Stack
from bayesfly.models.training_state import TrainingState

Gradients = dict[Tensor, Tensor]


class AutogradEngine(Engine):
    """Takes gradients from torch and applies the rule to whole tensors."""

    name = "autograd"
    _latest: Tensor
    _differentiate: Differentiator

    def run(self, block: Block) -> np.ndarray:
        binding, batch = self.binding, block.batch
        device, clocks = binding.device, binding.clocks(block.task)
        x, y = (calling.to_device(part, device, binding.dtype) for part in (block.x, block.y))
        shape, wide = (len(y) // batch, 2), checks.widest_float(device)
        scores = torch.full(shape, torch.nan, dtype=wide, device=device)
        changing = calling.running_statistics(binding.model)
        healthy = torch.ones((), dtype=torch.bool, device=device)
        attempted, probs = 0, []
        self._differentiate = Differentiator()
        with (
            calling.training(binding.model, batch),
            calling.own_randomness(device) as reseed,
            binding.likelihood._on_device(device),
        ):
            for start in range(0, len(y), batch):
                rows = slice(start, start + batch)
                reseed(self.seed, binding.record.steps)
                statistics = [buffer.clone() for buffer in changing]
                # Copied, since BLAS rounds differently at different alignments in memory.
                part = tree_map(lambda tensor, rows=rows: tensor[rows].clone(), x)
                with binding.recycler.watching() if binding.recycler else nullcontext():
                    outputs, grads, squares = self._gradients(part, y[rows], block.task)
                with torch.no_grad():
                    score = binding.likelihood._score(outputs, y[rows])
                    sums = [outputs.square().sum(), *(grad.sum() for grad in grads.values())]
                    healthy = healthy & (torch.stack(sums).sum() + score[0]).isfinite()
                    for buffer, before in zip(changing, statistics, strict=True):
                        buffer.copy_(torch.where(healthy, buffer, before))
                    # An accelerator is never asked for the verdict here: later steps are masked.
                    if healthy.is_cpu and not healthy:
                        break
                    self._update(grads, squares, batch, clocks, healthy)
                    if block.errors is not None:
                        probs.append(binding.likelihood._standard_errors(outputs, y[rows]))
                    binding.likelihood._observe(outputs, y[rows], healthy)
                    scores[attempted] = torch.where(healthy, score, torch.nan)
                attempted += 1
                self._latest = outputs
                if block.probs is not None:
                    probs.append(outputs.softmax(2).mean(0))
        found = scores.numpy(force=True).astype(np.float64)
        done = int(np.isfinite(found[:, 0]).sum())
        for clock in clocks:
            clock.steps -= attempted - done
        if (kept := block.errors if block.probs is None else block.probs) is not None and probs:
            kept[: attempted * batch] = torch.cat(probs).numpy(force=True)
        return found[:done]

    def outputs(self) -> Outputs:
        return Outputs(self._latest.numpy(force=True))

    def _update(
        self,
        grads: Gradients,
        squares: Gradients,
        batch: int,
        clocks: list[TrainingState],
        healthy: Tensor,
    ) -> None:
        """Apply the rule, and any forgetting that is due."""
        binding, mask = self.binding, None if healthy.is_cpu else healthy
        for clock in clocks:
            clock.steps += 1
        due = [clock for clock in clocks if binding.period and clock.steps % binding.period == 0]
        for weights in binding.weights:
            if any(leaf in grads for leaf in weights.leaves):
                weights.update(grads, squares, batch, mask)
            if weights.clock in due and weights.rule is binding.rule:
                weights.forget(binding.period, mask)
        if binding.recycler:
            binding.recycler.recycle(healthy)

    def _gradients(
        self, x: calling.Tensors, y: Tensor, task: TaskKey
    ) -> tuple[Tensor, Gradients, Gradients]:
        """Outputs (samples, rows, ...), gradients, and mean squared gradients if wanted."""
        binding, rule = self.binding, self.binding.rule
        leaves = [leaf for weights in binding.weights for leaf in weights.differentiated]
        positions = binding.likelihood._positions(y)
        scale = 1 / (self.samples if rule.bayesian else len(y) * positions)
        calls: list[LayerCall] = []
        grads: Gradients = {}
        deltas: Sequence[Tensor] = ()
        kept = []
        for outputs in self._passes(x, task, calls if rule.needs_fisher and len(y) > 1 else None):
            loss = binding.likelihood.nll(outputs, y).sum() * scale
            wanted = [*leaves, *(call.output for call in calls)]
            found = self._differentiate(loss, wanted)
            for leaf, grad in zip(leaves, found, strict=False):
                if grad is not None:
                    grad = grad.to_dense()
                    grads[leaf] = grads[leaf] + grad if leaf in grads else grad
            deltas = [delta for delta in found[len(leaves) :] if delta is not None]
            kept.append(outputs.detach())

        for weights in binding.weights:  # plain ones descend a mean, under a Bayesian rule too
            if weights.summed and positions > 1:
                grads |= {leaf: grads[leaf] / positions for leaf in weights.leaves if leaf in grads}
        squares: Gradients = {}
        if rule.needs_fisher and len(y) == 1:
            squares = {leaf: grad * grad for leaf, grad in grads.items()}
        elif calls:  # a Bayesian rule's loss is a sum over the rows, and the Fisher's a mean
            of_mean = [delta / len(y) for delta in deltas] if rule.bayesian else deltas
            squares = fisher.from_calls(calls, of_mean)
        elif rule.needs_fisher:
            squares = fisher.of_module(binding, leaves, x, y, task)
        return torch.cat(kept), grads, squares

    def _passes(
        self, x: calling.Tensors, task: TaskKey, calls: list[LayerCall] | None
    ) -> Iterator[Tensor]:
        """Outputs of shape (samples, rows, ...): all samples at once in a stack, else singly."""
        binding, stack = self.binding, self.binding.stack
        local = isinstance(stack, Stack) and (stack.local or not binding.rule.bayesian)
        if isinstance(stack, Stack) and local and not binding.recycler:
            yield stack.sample(x, self._noise, calls)
            return
        model, rule = binding.trained, binding.rule
        trunk = Trunk(model, True, self.samples, binding.device)
        for _ in range(self.samples):
            this = passes.Pass(rule.bayesian, temperature=rule.noise_scale**2)
            with passes.running(this), trunk.one_pass(), fused_search():
                # A copy, since the first layer may work in place.
                outputs = calling.call(model, tree_map(Tensor.clone, x), task)
            yield binding.prepared.logits(outputs, task, binding.likelihood)[None]
        trunk.finish()

    def _noise(self, mean: Tensor) -> Tensor:
        noise = torch.randn(self.samples, *mean.shape[-2:], dtype=mean.dtype, device=mean.device)
        return noise.mul_(self.binding.rule.noise_scale)
