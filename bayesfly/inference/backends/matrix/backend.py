"""The autograd backend under `MatrixMESU`."""

import torch
from torch import Tensor

from bayesfly.common.batch import Batch, TaskKey
from bayesfly.inference.backends.autograd import AutogradBackend, Gradients
from bayesfly.inference.backends.base import Steps
from bayesfly.inference.backends.binding import Binding, Weights
from bayesfly.inference.backends.matrix import network
from bayesfly.inference.backends.matrix.layer import Call
from bayesfly.inference.prepared import calling
from bayesfly.inference.prepared.activation_cache import ActivationCache
from bayesfly.inference.prepared.model import PreparedModel
from bayesfly.inference.rules.matrix_mesu import MatrixMESU
from bayesfly.likelihoods.outputs import Outputs
from bayesfly.models import passes


class MatrixBackend(AutogradBackend):
    """One pass at the means, and two backward passes: of the loss, and of a draw of the Fisher."""

    def __init__(self, binding: Binding) -> None:
        super().__init__(binding)
        assert isinstance(binding.rule, MatrixMESU)
        self._rule, self._layers = binding.rule, network.matrix_layers(binding.module, binding.rule)
        self._calls: network.Calls = {}

    @staticmethod
    def why_unsupported(model: PreparedModel, binding: Binding | None) -> str | None:
        wanted = binding is not None and binding.rule._has_matrices
        return None if wanted else "it only learns, and only under the rule 'matrix-mesu'"

    def learn(self, batch: Batch, steps: Steps) -> None:
        binding, drawn = self.binding, None
        if steps.keep_outputs and binding.samples > 1 and binding.model.encoder is None:
            # The training pass has no draws to give.
            draws = self.predict(binding.model, batch, binding.samples, binding.seed).draws
            logits = binding.model.logits(torch.from_numpy(draws), batch.task, binding.likelihood)
            drawn = Outputs(logits.numpy())
        for layer in self._layers:
            layer.narrow_initial_means()
        try:
            super().learn(batch, steps)
        finally:
            self._calls = {}
            for layer in self._layers if steps.done else ():
                layer.write_sigmas()
        steps.outputs = drawn or steps.outputs

    def _gradients(
        self, x: calling.Tensors, y: Tensor, task: TaskKey
    ) -> tuple[Tensor, Gradients, Gradients]:
        binding, likelihood, layers = self.binding, self.binding.likelihood, self._layers
        cache = ActivationCache(binding.trained, True, 1, binding.model.caller.device)
        this = passes.Pass(sample=True, temperature=self._rule.temperature)
        with network.tapped(layers):
            outputs = self._forward(x, task, this, cache)
            slopes: list[Tensor] = []
            outputs.register_hook(slopes.append)
            tapped = [output for layer in layers for output in layer.tap.outputs or ()]
            # A layer that has met each sample once gets its gradient from its rows.
            spared = {
                id(g.mu)
                for layer in layers
                if layer.rows_give_gradient(len(y))
                for g in layer.gaussians
            }
            spared |= {
                id(g.sigma) for layer in layers if layer.tap.outputs for g in layer.gaussians
            }
            leaves = [t for w in binding.weights for t in w.differentiated if id(t) not in spared]
            found = self._differentiate(
                likelihood.nll(outputs[None], y).sum(), [*leaves, *tapped], True
            )
            first = [len(layer.tap.calls) for layer in layers]
            direction = likelihood._curvature_draw(outputs.detach().nan_to_num(), y)
            if not likelihood._is_quadratic:  # so that a surprising row cannot cause a wild step
                signs = torch.randn_like(slopes[0].flatten(1)[:, 0]).sign()
                # A steep one adds |g| to the precision, not g^2, which would freeze the weights.
                slope = slopes[0] / slopes[0].abs().clamp_min(1).sqrt()
                direction = direction + (slope.movedim(0, -1) * signs).movedim(-1, 0)
            if any(first):
                self._differentiate((outputs * direction).sum(), tapped)
            self._calls = {
                layer: [
                    Call(*call, again[1])
                    for call, again in zip(layer.tap.calls[:n], layer.tap.calls[n:], strict=True)
                ]
                for layer, n in zip(layers, first, strict=True)
                if n
            }
        cache.finish()
        grads = {
            t: grad.to_dense() for t, grad in zip(leaves, found, strict=False) if grad is not None
        }
        self._average_positions(grads, likelihood._positions(y))
        # These only show the caller whether anything has overflowed.
        grads |= {call.grad: call.grad for calls in self._calls.values() for call in calls}
        return outputs.detach()[None], grads, {}

    def _update(
        self,
        grads: Gradients,
        squares: Gradients,
        size: int,
        counts: dict[str, int],
        healthy: Tensor,
    ) -> None:
        if self._calls and healthy:
            with torch.autocast(healthy.device.type, enabled=False):
                bounded = self.binding.likelihood._reads_logits
                network.step(self._calls, grads, size, self._rule.lr_mu, bounded)
        super()._update(grads, squares, size, counts, healthy)

    def _elementwise(self) -> list[Weights]:
        covered = {
            id(g.mu) for layer in self._layers if layer.weight._matrix for g in layer.gaussians
        }
        return [w for w in self.binding.weights if id(w.slots.get("mu")) not in covered]
