"""Pick the engine for a model and a batch size."""

from bayesfly.inference.binding import Binding
from bayesfly.inference.engines.autograd import AutogradEngine
from bayesfly.inference.engines.base import Engine
from bayesfly.inference.engines.conjugate import ConjugateEngine, TorchConjugateEngine
from bayesfly.inference.engines.fused.engine import FusedEngine
from bayesfly.inference.rules.exact import Exact
from bayesfly.models.stack import Stack

NAMES = ("auto", "fused", "autograd")


class Engines:
    """The engines that may run one binding, built when they are first needed."""

    def __init__(self, binding: Binding, wanted: str, samples: int, seed: int) -> None:
        self._arguments = (binding, samples, seed)
        self._wanted = wanted
        self._built: dict[type[Engine], Engine] = {}
        self._chosen: dict[int, Engine] = {}
        self._exact = isinstance(binding.rule, Exact)
        self._obstacle = (ConjugateEngine if self._exact else FusedEngine).obstacle(binding)
        if wanted == "fused" and self._obstacle:
            raise ValueError(
                f"the fused engine cannot run this model: {self._obstacle}. Use engine='autograd'"
            )

    def for_batch(self, batch: int) -> Engine:
        """The choice depends on sizes alone, never on timing, so that runs repeat."""
        if batch not in self._chosen:
            kind = self._kind(batch)
            if kind not in self._built:
                self._built[kind] = kind(*self._arguments)
            self._chosen[batch] = self._built[kind]
        return self._chosen[batch]

    def _kind(self, batch: int) -> type[Engine]:
        binding, samples, _ = self._arguments
        if self._obstacle or self._wanted == "autograd":
            return TorchConjugateEngine if self._exact else AutogradEngine
        if self._exact:
            return ConjugateEngine
        assert isinstance(binding.stack, Stack)
        return FusedEngine
