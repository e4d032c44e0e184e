"""The compiled backend: kernels that run a stack of linear layers in place, on the CPU."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesfly.common.batch import Batch
from bayesfly.inference.backends.base import Backend, Steps
from bayesfly.inference.backends.binding import Binding, RuleForm
from bayesfly.inference.prepared.model import PreparedModel
from bayesfly.kernels.network import MAX_SLOTS
from bayesfly.likelihoods.noise import stratified_noise
from bayesfly.likelihoods.outputs import Outputs
from bayesfly.models import codes
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.stack import Dense, Stack

_KEPT_WORKSPACES = 4
# What each backend gets through in a microsecond on one thread: multiply-adds, and elements of
# weights or activations. torch also has a fixed overhead, in microseconds a layer.
_FUSED_PRODUCTS, _FUSED_ELEMENTS = 13_000, 3000
_TORCH_PRODUCTS, _TORCH_ELEMENTS, _TORCH_OVERHEAD = 36_000, 55, 600


class CompiledBackend(Backend):
    """Many steps, or all draws of a prediction, in one call that never returns to Python."""

    name = "fused"

    def __init__(self, binding: Binding) -> None:
        self.binding, self._stack = binding, _stack_of(binding.model)
        self._workspaces: dict[tuple[int, str], Any] = {}  # by step size and loss

    @staticmethod
    def why_unsupported(model: PreparedModel, binding: Binding | None) -> str | None:
        stack = model.structure.stack
        if binding is None:
            weights = [] if isinstance(stack, str) else [w for d in stack.layers for w in d.weights]
            draw = weights and all(
                isinstance(w, GaussianParameter)
                and w.stochastic
                and not w._matrix
                and _is_readable(w.mu)
                and _is_readable(w.sigma)
                for w in weights
            )
            return None if draw else "it predicts with Gaussian linear layers in float32 on the CPU"
        rule = binding.rule
        if rule._has_matrices:
            return "it has no matrix posterior"
        if not rule.fusable or len(RuleForm(rule).slots) > MAX_SLOTS:
            return f"the rule {rule.name!r} has no fused form with these options"
        if rule.bayesian and rule.needs_fisher:
            return "it has no squared gradients under a Bayesian rule"
        if not binding.likelihood._losses:
            return f"the likelihood {binding.likelihood.name!r} has no fused form"
        if isinstance(stack, str):
            return stack
        if model.caller.device.type != "cpu":
            return f"it runs on the CPU, and the model is on {model.caller.device}"
        for layer in stack.layers:
            for weight in layer.weights:
                if rule.bayesian and not isinstance(weight, GaussianParameter):
                    return "the model mixes plain and Gaussian layers"
                trained = binding.find(weight)
                if trained is None or trained.frozen:
                    return "some weights are frozen"
                if not all(map(_is_readable, trained.tensors())):
                    return f"{trained.name} is not contiguous float32"
        if rule.bayesian and not stack.local:
            return "it draws pre-activations, and a layer has sampling='weights'"
        return None

    def suits(self, size: int) -> bool:
        """Compare a step's rough costs in microseconds, fitted to ``inference.speed``.

        The kernels have no overhead and sweep the weights once. torch multiplies large matrices
        faster. Both share wide layers among threads, whose number therefore has no say.
        """
        stack, rule, copies = self._stack, self.binding.rule, self.binding.samples
        if stack.expansion is not None:
            return True  # torch's projection alone costs more than a whole fused step
        weights = [layer.module.in_features * layer.module.out_features for layer in stack.layers]
        products = (
            size * (2 * weights[0] + 3 * copies * sum(weights[1:])) * (2 if rule.bayesian else 1)
        )
        units = sum(layer.module.out_features for layer in stack.layers)
        elements = sum(weights) + size * copies * units
        fused = products / _FUSED_PRODUCTS + elements / _FUSED_ELEMENTS
        # A Bayesian rule passes over each element about five times as often as a deterministic one.
        elementwise = elements / _TORCH_ELEMENTS / (1 if rule.bayesian else 5)
        matrices = products / _TORCH_PRODUCTS
        return fused < _TORCH_OVERHEAD * len(weights) + elementwise + matrices

    def learn(self, batch: Batch, steps: Steps, single: bool = False) -> None:
        binding, stack, likelihood = self.binding, self._stack, self.binding.likelihood
        key = steps.size, likelihood._kernel(batch.y)
        workspace = self._workspaces.get(key) or self._add_workspace(*key)
        run = workspace.step if single else workspace.run
        binding.mark_sampling()
        (cells, x), y, clock = _inputs(stack, batch.x), batch.y, binding.model.training.steps
        kept = steps.errors if steps.probs is None else steps.probs
        if (scale := _scale(stack.layers[-1], "output_scale")) is None:
            steps.done = run(likelihood.state, clock, x, cells, y, steps.scores, kept)
        else:
            with likelihood._in_units(scale[1]):
                y = (y - scale[0]) * scale[1]
                steps.done = run(likelihood.state, clock, x, cells, y, steps.scores, kept)
            steps.scores[: steps.done, 0] -= steps.size * np.log(scale[1], dtype=float).sum()
        if steps.keep_outputs:
            steps.outputs = Outputs(_unscaled(workspace.outputs(), scale))

    def learn_one(self, batch: Batch, steps: Steps) -> None:
        """It calls the loop without numba's look at the arguments' types."""
        self.learn(batch, steps, single=True)

    @staticmethod
    def predict(model: PreparedModel, batch: Batch, samples: int, seed: int) -> Outputs:
        from bayesfly.kernels.network import prediction

        stack, layers = _stack_of(model), []
        for index, layer in enumerate(stack.layers):
            found: list[Any] = layer.weights
            addresses = [tensor.data_ptr() for w in found for tensor in (w.mu, w.sigma)]
            n_in, n_out = layer.module.in_features, layer.module.out_features
            noise = _noise(samples, n_out, seed, index)
            layers.append(
                (prediction.Entry(n_in, n_out, layer.relu, noise.ctypes.data, *addresses), noise)
            )
        cells, x = _inputs(stack, batch.x)
        draws = prediction.predict([entry for entry, _ in layers], x, cells, samples)
        return Outputs(_unscaled(draws, _scale(stack.layers[-1], "output_scale")))

    def _add_workspace(self, size: int, loss: str) -> Any:
        """It may compile, which is slow and changes nothing, so Ctrl-C is let through."""
        binding, stack = self.binding, self._stack
        with binding.model.training.lock.interruptible():
            from bayesfly.kernels.network.workspace import LayerArrays, Workspace

            layers = [
                LayerArrays(d.relu, [self._arrays(w) for w in d.weights]) for d in stack.layers
            ]
            active = stack.expansion.active_cells if stack.expansion else 0
            loop = size, binding.samples, binding.seed, binding.period
            workspace = Workspace(
                layers, active, RuleForm(binding.rule), loss, binding.likelihood.state, *loop
            )
        if len(self._workspaces) == _KEPT_WORKSPACES:
            del self._workspaces[next(iter(self._workspaces))]
        return self._workspaces.setdefault((size, loss), workspace)

    def _arrays(self, source: GaussianParameter | Tensor) -> list[np.ndarray]:
        weights = self.binding.find(source)
        assert weights is not None
        return [tensor.detach().numpy() for tensor in weights.tensors()]


def _stack_of(model: PreparedModel) -> Stack:
    assert isinstance(model.structure.stack, Stack)
    return model.structure.stack


def _is_readable(tensor: Tensor) -> bool:
    """Whether a kernel can read it where it lies."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()


def _inputs(stack: Stack, x: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
    """Any active cells, and the values that the first layer's weights meet."""
    if stack.expansion is not None:
        return codes.encode(stack.expansion, x)
    scale = _scale(stack.layers[0], "input_scale")
    return None, x if scale is None else (x - scale[0]) * scale[1]


def _scale(layer: Dense, name: str) -> np.ndarray | None:
    """A layer's centre and gain, which the kernels leave to their caller."""
    found = layer.module._buffers.get(name)
    return None if found is None else found.numpy(force=True)


def _unscaled(outputs: np.ndarray, scale: np.ndarray | None) -> np.ndarray:
    return outputs if scale is None else outputs / scale[1] + scale[0]


@functools.lru_cache(maxsize=32)
def _noise(samples: int, width: int, seed: int, layer: int) -> np.ndarray:
    """A layer's draws as the prediction kernel wants them."""
    from bayesfly.kernels.network.prediction import COLUMNS

    draws = stratified_noise(samples, width, seed, layer)[:, 0].to(torch.float32).numpy()
    return np.ascontiguousarray(draws[np.arange(samples + COLUMNS) % samples].T)
