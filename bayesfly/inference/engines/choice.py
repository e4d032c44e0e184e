"""Pick the engine for a model and a batch size."""

from bayesfly.inference.engines import mixture
from bayesfly.inference.engines.autograd import AutogradEngine
from bayesfly.inference.engines.base import Engine
from bayesfly.inference.engines.binding import Binding
from bayesfly.inference.engines.closed_form import ClosedFormEngine, TorchClosedFormEngine
from bayesfly.inference.engines.fused.engine import FusedEngine
from bayesfly.models.stack import Stack

NAMES = ("auto", "fused", "autograd")
# What each engine gets through in a microsecond on one thread: multiply-adds, and elements of
# weights or activations. torch also has a fixed overhead, in microseconds a layer.
_FUSED_PRODUCTS, _FUSED_ELEMENTS = 13_000, 3000
_TORCH_PRODUCTS, _TORCH_ELEMENTS, _TORCH_OVERHEAD = 36_000, 55, 600


class Engines:
    """The engines that may run one binding, built when they are first needed."""

    def __init__(self, binding: Binding, wanted: str, samples: int, seed: int) -> None:
        self.binding, self._wanted, self._samples, self._seed = binding, wanted, samples, seed
        structure = binding.prepared.structure
        self._closed_form = structure.learns_itself
        self._mixed = structure.head is not None and len(structure.head.layers()) > 1
        self._parts = mixture.split(binding) if self._mixed else [binding]
        self.block_steps: dict[int, int] = {}  # for each batch size, as many as a block should take
        self._built: dict[type[Engine], Engine] = {}
        self._chosen: dict[int, Engine] = {}
        fast = ClosedFormEngine if self._closed_form else FusedEngine
        self._why_not_fused = next(filter(None, map(fast.why_unsupported, self._parts)), None)
        if wanted == "fused" and self._why_not_fused:
            raise ValueError(
                f"the fused engine cannot run this model: {self._why_not_fused}. "
                "Use engine='autograd'"
            )

    def for_batch(self, batch: int) -> Engine:
        """The choice depends on sizes alone, never on timing, so that runs repeat."""
        if batch not in self._chosen:
            kind = self._kind(batch)
            if kind not in self._built:
                parts = [kind(part, self._samples, self._seed) for part in self._parts]
                self._built[kind] = (
                    mixture.MixtureEngine(self.binding, parts) if self._mixed else parts[0]
                )
            self._chosen[batch] = self._built[kind]
        return self._chosen[batch]

    def _kind(self, batch: int) -> type[Engine]:
        if self._why_not_fused or self._wanted == "autograd":
            return TorchClosedFormEngine if self._closed_form else AutogradEngine
        if self._closed_form:
            return ClosedFormEngine
        if self._wanted == "fused" or _fused_is_faster(self._parts[0], batch, self._samples):
            return FusedEngine
        return AutogradEngine


def _fused_is_faster(binding: Binding, batch: int, samples: int) -> bool:
    """Compare rough costs of a step in microseconds, fitted to ``python -m inference.speed``.

    The kernels have no overhead and sweep the weights once. torch multiplies large matrices faster.
    Both share wide layers among threads, whose number therefore has no say.
    """
    stack, rule = binding.stack, binding.rule
    assert isinstance(stack, Stack)
    if stack.expansion is not None:
        return True  # torch's projection alone costs more than a whole fused step
    sizes = [layer.module.in_features * layer.module.out_features for layer in stack.layers]
    copies = samples if rule.bayesian else 1
    products = batch * (2 * sizes[0] + 3 * copies * sum(sizes[1:])) * (2 if rule.bayesian else 1)
    units = sum(layer.module.out_features for layer in stack.layers)
    elements = sum(sizes) + batch * copies * units
    fused = products / _FUSED_PRODUCTS + elements / _FUSED_ELEMENTS
    # A Bayesian rule passes over each element about five times as often as a deterministic one.
    elementwise = elements / _TORCH_ELEMENTS / (1 if rule.bayesian else 5)
    matrices = products / _TORCH_PRODUCTS
    return fused < _TORCH_OVERHEAD * len(sizes) + elementwise + matrices
