"""Pick the engine for a model and a batch size."""

from bayesfly.inference.binding import Binding
from bayesfly.inference.engines import compartments
from bayesfly.inference.engines.autograd import AutogradEngine
from bayesfly.inference.engines.base import Engine
from bayesfly.inference.engines.compartments import CompartmentEngine
from bayesfly.inference.engines.conjugate import ConjugateEngine, TorchConjugateEngine
from bayesfly.inference.engines.fused.engine import FusedEngine
from bayesfly.inference.rules.exact import Exact
from bayesfly.models.heads.compartments import CompartmentHead

NAMES = ("auto", "fused", "autograd")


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
    return True
