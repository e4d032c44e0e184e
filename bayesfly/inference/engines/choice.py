"""Pick the engine for a model and a batch size."""

import torch

from bayesfly.inference.engines import compartments
from bayesfly.inference.engines.autograd import AutogradEngine
from bayesfly.inference.engines.base import Engine
from bayesfly.inference.engines.binding import Binding
from bayesfly.inference.engines.compartments import CompartmentEngine
from bayesfly.inference.engines.conjugate import ConjugateEngine, TorchConjugateEngine
from bayesfly.inference.engines.fused.engine import FusedEngine
from bayesfly.inference.rules.exact import Exact
from bayesfly.models.heads.compartments import CompartmentHead
from bayesfly.models.stack import Stack

NAMES = ("auto", "fused", "autograd")
# What each engine gets through in a microsecond on one thread: multiply-adds, and elements of
# weights or activations. torch also has a fixed overhead, in microseconds a layer.
_FUSED_PRODUCTS, _FUSED_ELEMENTS = 13_000, 3000
_TORCH_PRODUCTS, _TORCH_ELEMENTS, _TORCH_OVERHEAD = 36_000, 55, 600


class Engines:
    """The engines that may run one binding, built when they are first needed."""

    def __init__(self, binding: Binding, wanted: str, samples: int, seed: int) -> None:
        self._binding, self._wanted, self._samples, self._seed = binding, wanted, samples, seed
        self._exact = isinstance(binding.rule, Exact)
        self._divided = isinstance(getattr(binding.model, "head", None), CompartmentHead)
        self._parts = compartments.split(binding) if self._divided else [binding]
        self._built: dict[type[Engine], Engine] = {}
        self._chosen: dict[int, Engine] = {}
        fast = ConjugateEngine if self._exact else FusedEngine
        self._obstacle = next(filter(None, map(fast.obstacle, self._parts)), None)
        if wanted == "fused" and self._obstacle:
            raise ValueError(
                f"the fused engine cannot run this model: {self._obstacle}. Use engine='autograd'"
            )

    def for_batch(self, batch: int) -> Engine:
        """The choice depends on sizes alone, never on timing, so that runs repeat."""
        if batch not in self._chosen:
            kind = self._kind(batch)
            if kind not in self._built:
                parts = [kind(part, self._samples, self._seed) for part in self._parts]
                self._built[kind] = (
                    CompartmentEngine(self._binding, parts) if self._divided else parts[0]
                )
            self._chosen[batch] = self._built[kind]
        return self._chosen[batch]

    def _kind(self, batch: int) -> type[Engine]:
        if self._obstacle or self._wanted == "autograd":
            return TorchConjugateEngine if self._exact else AutogradEngine
        if self._exact:
            return ConjugateEngine
        if self._wanted == "fused" or _fused_is_faster(self._parts[0], batch, self._samples):
            return FusedEngine
        return AutogradEngine


def _fused_is_faster(binding: Binding, batch: int, samples: int) -> bool:
    """Compare rough costs of a step in microseconds, fitted to ``python -m inference.speed``.

    The kernels have no overhead and sweep the weights once. torch multiplies large matrices faster,
    and on all its threads.
    """
    stack, rule = binding.stack, binding.rule
    assert isinstance(stack, Stack)
    if stack.expansion is not None:
        return True  # torch's projection alone costs more than a whole fused step
    sizes = [layer.module.in_features * layer.module.out_features for layer in stack.layers]
    copies = samples if rule.bayesian else 1
    products = batch * (2 * sizes[0] + 3 * copies * sum(sizes[1:])) * (2 if rule.bayesian else 1)
    units = sum(layer.module.out_features for layer in stack.layers)
    elements, threads = sum(sizes) + batch * copies * units, torch.get_num_threads()
    fused = products / _FUSED_PRODUCTS + elements / _FUSED_ELEMENTS
    # A Bayesian rule passes over each element about five times as often as a deterministic one.
    elementwise = elements / _TORCH_ELEMENTS / (1 if rule.bayesian else 5) / threads**0.3
    matrices = products / _TORCH_PRODUCTS / threads**0.9
    return fused < _TORCH_OVERHEAD * len(sizes) + elementwise + matrices
