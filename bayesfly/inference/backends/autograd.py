"""The autograd backend: any module, rule, batch size and device."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from bayesfly.common import checks
from bayesfly.common.batch import Batch, TaskKey
from bayesfly.inference.backends import fisher
from bayesfly.inference.backends.backward import Differentiator
from bayesfly.inference.backends.base import Backend, Steps
from bayesfly.inference.backends.binding import Binding, Weights
from bayesfly.inference.prepared import calling
from bayesfly.inference.prepared.activation_cache import ActivationCache
from bayesfly.inference.prepared.model import PreparedModel
from bayesfly.likelihoods.noise import stratified_noise
from bayesfly.likelihoods.outputs import Outputs
from bayesfly.models import codes, passes
from bayesfly.models.expansion import Code
from bayesfly.models.stack import LayerCall, Stack

Gradients = dict[Tensor, Tensor]

_ACTIVATIONS_AT_ONCE = 2**20


class AutogradBackend(Backend):
    """Takes gradients from torch and applies the rule to whole tensors."""

    name = "autograd"
    _differentiate: Differentiator

    @staticmethod
    def why_unsupported(model: PreparedModel, binding: Binding | None) -> str | None:
        if binding is not None and binding.rule._has_matrices:
            return "it has no matrix posterior"
        return "its head has no gradients" if model.structure.closed_form else None

    def learn(self, batch: Batch, steps: Steps) -> None:
        binding, size, likelihood = self.binding, steps.size, self.binding.likelihood
        training, (_, device, dtype) = binding.model.training, binding.model.caller
        clocks = {name: clock.steps for name, clock in binding.clocks(batch.task)}
        x, y = (calling.to_device(part, device, dtype) for part in (batch.x, batch.y))
        scores = torch.full(
            steps.scores.shape, torch.nan, dtype=checks.widest_float(device), device=device
        )
        changing = calling.running_statistics(binding.module)
        healthy, by_row = torch.ones((), dtype=torch.bool, device=device), []
        self._differentiate = Differentiator([t for w in binding.weights for t in w.leaves])
        binding.mark_sampling()
        try:
            with (
                calling.training_mode(binding.module, size),
                calling.own_randomness(device) as reseed,
                likelihood._on_device(device),
            ):
                for step in range(len(scores)):
                    rows = slice(step * size, (step + 1) * size)
                    training.steps = clocks[""] + step  # in case the module or a hook asks
                    reseed(binding.seed, training.steps)
                    statistics = [buffer.clone() for buffer in changing]
                    # Copied, since BLAS rounds differently at different alignments in memory.
                    part = tree_map(lambda tensor, rows=rows: tensor[rows].clone(), x)
                    with binding.recycler.watching() if binding.recycler else nullcontext():
                        outputs, grads, squares = self._gradients(part, y[rows], batch.task)
                    with torch.no_grad():
                        score = likelihood._score(outputs, y[rows])
                        sums = [outputs.square().sum(), *(grad.sum() for grad in grads.values())]
                        healthy = healthy & (torch.stack(sums).sum() + score[0]).isfinite()
                        for buffer, before in zip(changing, statistics, strict=True):
                            buffer.copy_(torch.where(healthy, buffer, before))
                        # An accelerator is not asked for the verdict: later steps are masked.
                        if healthy.is_cpu and not healthy:
                            break
                        counts = {name: count + step + 1 for name, count in clocks.items()}
                        self._update(grads, squares, size, counts, healthy)
                        if steps.errors is not None:
                            by_row.append(likelihood._standard_errors(outputs, y[rows]))
                        elif steps.probs is not None:
                            by_row.append(outputs.softmax(2).mean(0))
                        likelihood._observe(outputs, y[rows], healthy)
                        scores[step] = torch.where(healthy, score, torch.nan)
        finally:  # a user's module may raise after some steps have been taken
            training.steps = clocks[""]
            steps.scores[:] = scores.numpy(force=True)
            steps.done = int(np.isfinite(steps.scores[:, 0]).sum())
            if (
                by_row
                and (kept := steps.errors if steps.probs is None else steps.probs) is not None
            ):
                kept[: len(by_row) * size] = torch.cat(by_row).numpy(force=True)
        if steps.keep_outputs:
            steps.outputs = Outputs(outputs.numpy(force=True))

    @staticmethod
    def predict(model: PreparedModel, batch: Batch, samples: int, seed: int) -> Outputs:
        if isinstance(stack := model.structure.stack, Stack):
            width = max(layer.module.out_features for layer in stack.layers)
            size = max(_ACTIVATIONS_AT_ONCE // (samples * width), 16)
            parts = (batch.x[start : start + size] for start in range(0, len(batch.x), size))
            draws = torch.cat([_stack_draws(model, stack, x, samples, seed) for x in parts], 1)
        else:
            with model.caller.evaluating(), codes.compiled_search():
                draws = _module_draws(model, batch, samples, seed)
        return Outputs(draws.numpy(force=True))

    def _update(
        self,
        grads: Gradients,
        squares: Gradients,
        size: int,
        counts: dict[str, int],
        healthy: Tensor,
    ) -> None:
        """Apply the rule, and any forgetting that is due after these counts of steps."""
        binding, mask = self.binding, None if healthy.is_cpu else healthy
        due = [
            name for name, count in counts.items() if binding.period and count % binding.period == 0
        ]
        for weights in self._elementwise():
            if any(leaf in grads for leaf in weights.leaves):
                weights.update(grads, squares, size, mask)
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
        scale = 1 / (binding.samples if rule.bayesian else len(y) * positions)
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

        self._average_positions(grads, positions)
        squares: Gradients = {}
        if rule.needs_fisher and len(y) == 1:
            squares = {leaf: grad * grad for leaf, grad in grads.items()}
        elif calls:  # a Bayesian rule's loss is a sum over the rows, and the Fisher's a mean
            of_mean = [delta / len(y) for delta in deltas] if rule.bayesian else deltas
            squares = fisher.from_calls(calls, of_mean)
        elif rule.needs_fisher:
            squares = fisher.of_module(binding, leaves, x, y, task)
        return torch.cat(kept), grads, squares

    def _elementwise(self) -> list[Weights]:
        """Those that the rule's own `update` trains."""
        return self.binding.weights

    def _average_positions(self, grads: Gradients, positions: int) -> None:
        """Plain weights descend a mean, under a Bayesian rule too."""
        for weights in self.binding.weights:
            if weights.summed and positions > 1:
                grads |= {leaf: grads[leaf] / positions for leaf in weights.leaves if leaf in grads}

    def _passes(
        self, x: calling.Tensors, task: TaskKey, calls: list[LayerCall] | None
    ) -> Iterator[Tensor]:
        """Outputs of shape (samples, rows, ...): all samples at once in a stack, else singly."""
        binding, stack = self.binding, self.binding.model.structure.stack
        local = isinstance(stack, Stack) and (stack.local or not binding.rule.bayesian)
        if isinstance(stack, Stack) and local and not binding.recycler:
            yield stack.sample(x, self._noise, calls)
            return
        rule = binding.rule
        cache = ActivationCache(binding.trained, True, binding.samples, binding.model.caller.device)
        for _ in range(self.binding.samples):
            this = passes.Pass(rule.bayesian, temperature=rule.noise_scale**2)
            yield self._forward(x, task, this, cache)[None]
        cache.finish()

    def _forward(
        self, x: calling.Tensors, task: TaskKey, this: passes.Pass, cache: ActivationCache
    ) -> Tensor:
        """One training pass through the module, as far as the logits."""
        binding = self.binding
        with passes.running(this), cache.one_pass(), codes.compiled_search():
            # A copy, since the first layer may work in place.
            outputs = calling.call(binding.trained, tree_map(Tensor.clone, x), task)
        return binding.model.logits(outputs, task, binding.likelihood)

    def _noise(self, mean: Tensor) -> Tensor:
        noise = torch.randn(
            self.binding.samples, *mean.shape[-2:], dtype=mean.dtype, device=mean.device
        )
        return noise.mul_(self.binding.rule.noise_scale)


@torch.no_grad()
def _stack_draws(
    model: PreparedModel, stack: Stack, x: np.ndarray, samples: int, seed: int
) -> Tensor:
    """All at once, by local reparameterisation, with the draws of the compiled backend."""
    layers = itertools.count()

    def noise(mean: Tensor) -> Tensor:
        return stratified_noise(samples, mean.shape[-1], seed, next(layers)).to(mean)

    if stack.expansion is not None and codes.is_compilable(stack.expansion):
        return stack.sample(Code(*map(torch.from_numpy, codes.encode(stack.expansion, x))), noise)
    return stack.sample(calling.to_device(x, model.caller.device, model.caller.dtype), noise)


def _module_draws(model: PreparedModel, batch: Batch, samples: int, seed: int) -> Tensor:
    """A pass for each draw, from a generator of its own, which other threads cannot disturb."""
    caller, draws = model.caller, []
    generator = torch.Generator(caller.device)
    cache = ActivationCache(caller.model(), False, samples, caller.device)
    for step in range(-1, -1 - samples, -1):
        generator.manual_seed(calling.step_seed(seed, step))
        this = passes.Pass(sample=True, local=False, generator=generator)
        with passes.running(this), cache.one_pass():
            if not model.validator.model_draws_noise:
                draws.append(caller(batch.x, batch.task))
                continue
            this.generator = None  # it is random even in evaluation mode, as under MC dropout
            with calling.own_randomness(caller.device) as reseed:
                reseed(seed, step)
                draws.append(caller(batch.x, batch.task))
    cache.finish()
    return torch.stack(draws)
