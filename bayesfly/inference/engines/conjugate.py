"""Both engines' form for conjugate heads. They differ only in how the codes are computed."""

import numpy as np

from bayesfly.common.inputs import Inputs
from bayesfly.inference.engines.base import Engine, Outputs, Task
from bayesfly.inference.engines.binding import Binding
from bayesfly.inference.prepared.codes import encode, has_fused_encoder
from bayesfly.inference.prepared.noise import draw_logits
from bayesfly.models.fly import FlyModel
from bayesfly.models.heads.conjugate import ConjugateHead


class ConjugateEngine(Engine):
    """Encodes a block, and has the head absorb it."""

    name = "fused"

    @staticmethod
    def obstacle(binding: Binding) -> str | None:
        assert isinstance(binding.model, FlyModel)
        return None if has_fused_encoder(binding.model.expansion) else "it needs float32 on the CPU"

    def run(
        self, x: Inputs, y: np.ndarray, batch: int, task: Task, probs: np.ndarray | None = None
    ) -> np.ndarray:
        scores = self._head.absorb(*self._encode(x), y, batch, self.binding.rule.window)
        self.binding.record.steps += len(scores)
        return scores

    def prepare_outputs(self, x: Inputs) -> None:
        self._belief = self._head.belief(*self._encode(x))

    def outputs(self) -> Outputs:
        return draw_logits(self._belief, self.samples, self.seed)

    @property
    def _head(self) -> ConjugateHead:
        head = self.binding.model.head
        assert isinstance(head, ConjugateHead)
        return head

    def _encode(self, x: Inputs) -> tuple[np.ndarray, np.ndarray]:
        assert isinstance(self.binding.model, FlyModel)
        return encode(self.binding.model.expansion, x, fused=self.name == "fused").on_host()


class TorchConjugateEngine(ConjugateEngine):
    """The same, with the codes computed by torch on the expansion's device."""

    name = "autograd"
