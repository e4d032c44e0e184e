"""The autograd engine: any module, rule, batch size and device."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from bayesfly.common.inputs import Inputs
from bayesfly.inference.engines import fisher
from bayesfly.inference.engines.base import Engine, Outputs, Task
from bayesfly.inference.prepared import calling
from bayesfly.inference.prepared.codes import fused_search
from bayesfly.likelihoods import base as likelihoods
from bayesfly.models.passes import sampling
from bayesfly.models.stack import Stack, Tap

Gradients = dict[Tensor, Tensor]


class AutogradEngine(Engine):
    """Takes gradients from torch and applies the rule to whole tensors."""

    name = "autograd"

    def run(
        self, x: Inputs, y: np.ndarray, batch: int, task: Task, probs: np.ndarray | None = None
    ) -> np.ndarray:
        binding = self.binding
        model, device = binding.model, binding.device
        inputs = calling.to_device(x, device, binding.dtype)
        targets = calling.to_device(y, device, binding.dtype)
        likelihood = likelihoods.on_device(binding.record, device)
        scores = torch.full((len(y) // batch, 2), torch.nan, dtype=torch.float64, device=device)
        clocks = binding.clocks(task)
        changing = calling.running_statistics(model)
        healthy = torch.ones((), dtype=torch.bool, device=device)
        attempted, kept = 0, []
        with calling.training(model, batch), calling.own_randomness(device) as reseed:
            for start in range(0, len(y), batch):
                rows = slice(start, start + batch)
                reseed(self.seed, binding.record.steps)
                statistics = [buffer.clone() for buffer in changing]
                # Copied, since BLAS rounds differently at different alignments in memory.
                part = tree_map(lambda tensor, rows=rows: tensor[rows].clone(), inputs)
                with binding.recycler.watching() if binding.recycler else nullcontext():
                    outputs, grads, squares = self._gradients(part, targets[rows], likelihood, task)
                with torch.no_grad():
                    score = likelihood.score(outputs, targets[rows])
                    sums = [outputs.square().sum(), *(grad.sum() for grad in grads.values())]
                    healthy = healthy & (torch.stack(sums).sum() + score[0]).isfinite()
                    # An accelerator is never asked for the verdict here: later steps are masked.
                    mask = None if device.type == "cpu" else healthy
                    for buffer, before in zip(changing, statistics, strict=True):
                        buffer.copy_(torch.where(healthy, buffer, before))
                    if mask is None and not healthy:
                        break
                    for clock in clocks:
                        clock.steps += 1
                    due = [c for c in clocks if binding.period and c.steps % binding.period == 0]
                    for weights in binding.weights:
                        if any(leaf in grads for leaf in weights.leaves):
                            weights.update(grads, squares, batch, mask)
                        if weights.clock in due and weights.rule is binding.rule:
                            weights.forget(binding.period, mask)
                    if binding.recycler:
                        binding.recycler.recycle(healthy)
                    likelihood.observe(outputs, targets[rows], healthy)
                    scores[attempted] = torch.where(healthy, score, torch.nan)
                attempted += 1
                self._latest = outputs
                if probs is not None:
                    kept.append(outputs.softmax(2).mean(0))
        found = scores.numpy(force=True)
        done = int(np.isfinite(found[:, 0]).sum())
        for clock in clocks:
            clock.steps -= attempted - done
        if probs is not None and kept:
            probs[: attempted * batch] = torch.cat(kept).numpy(force=True)
        likelihood.store(binding.record)
        return found[:done]

    def outputs(self) -> Outputs:
        return Outputs(self._latest.numpy(force=True))

    def _gradients(
        self, x: calling.Tensors, y: Tensor, likelihood: likelihoods.OnDevice, task: Task
    ) -> tuple[Tensor, Gradients, Gradients]:
        """Outputs (samples, rows, width), gradients, and mean squared gradients if wanted."""
        binding, rule = self.binding, self.binding.rule
        leaves = [leaf for weights in binding.weights for leaf in weights.leaves]
        scale = 1 / (self.samples if rule.bayesian else len(y))
        taps: list[Tap] = []
        grads: Gradients = {}
        deltas: Sequence[Tensor | None] = ()
        kept = []
        for outputs in self._passes(x, task, taps if rule.needs_fisher and len(y) > 1 else None):
            loss = likelihood.nll(outputs, y).sum() * scale
            wanted = [*leaves, *(tap.output for tap in taps)]
            found = torch.autograd.grad(loss, wanted, allow_unused=True)
            for leaf, grad in zip(leaves, found, strict=False):
                if grad is not None:
                    grad = grad.to_dense()
                    grads[leaf] = grads[leaf] + grad if leaf in grads else grad
            deltas = found[len(leaves) :]
            kept.append(outputs.detach())

        squares: Gradients = {}
        if rule.needs_fisher and len(y) == 1:
            squares = {leaf: grad * grad for leaf, grad in grads.items()}
        elif rule.needs_fisher and isinstance(binding.stack, Stack):
            squares = fisher.from_taps(taps, deltas)
        elif rule.needs_fisher:
            squares = fisher.of_module(binding.model, leaves, x, y, likelihood, task)
        return torch.cat(kept), grads, squares

    def _passes(self, x: calling.Tensors, task: Task, taps: list[Tap] | None) -> Iterator[Tensor]:
        """Outputs of shape (samples, rows, width): all samples at once in a stack, else singly."""
        binding, stack = self.binding, self.binding.stack
        local = isinstance(stack, Stack) and (stack.local or not binding.rule.bayesian)
        if isinstance(stack, Stack) and local and not binding.recycler:
            yield stack.sample(x, self._noise, taps)
            return
        for _ in range(self.samples):
            with sampling(binding.rule.bayesian), fused_search():
                outputs = calling.call(binding.model, x, task)
            yield outputs[None]

    def _noise(self, mean: Tensor) -> Tensor:
        return torch.randn(self.samples, *mean.shape[-2:], dtype=mean.dtype, device=mean.device)
