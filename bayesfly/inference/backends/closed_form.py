"""The backend for heads that learn by themselves: it encodes the rows, and hands them on."""

from bayesfly.common.batch import Batch
from bayesfly.inference.backends.base import Backend, Steps
from bayesfly.inference.backends.binding import Binding
from bayesfly.inference.prepared.model import PreparedModel
from bayesfly.likelihoods.noise import draw_from
from bayesfly.likelihoods.outputs import DeferredBelief, DeferredOutputs, Outputs, resolved
from bayesfly.models import codes
from bayesfly.models.expansion import FlyExpansion
from bayesfly.models.heads.base import CodeBlock, Head


class ClosedFormBackend(Backend):
    """It goes by the name ``"fused"`` if the kernels encode, and ``"autograd"`` if torch does."""

    name = "fused"

    def __init__(self, binding: Binding) -> None:
        super().__init__(binding)
        self._expansion, self._head = _parts(binding.model)
        self._compiled = binding.engine != "autograd" and codes.is_compilable(self._expansion)
        if binding.engine == "fused" and not self._compiled:
            raise ValueError(
                "the fused engine cannot run this model: it needs float32 on the CPU. "
                "Use engine='autograd'"
            )
        vars(self)["name"] = "fused" if self._compiled else "autograd"

    @staticmethod
    def why_unsupported(model: PreparedModel, binding: Binding | None) -> str | None:
        return None if model.structure.closed_form else "it has no head that learns in closed form"

    def learn(self, batch: Batch, steps: Steps) -> None:
        binding, head = self.binding, self._head
        head._check(binding.likelihood)
        code = _encoded(self._expansion, batch, self._compiled, steps)
        if steps.keep_outputs:
            steps.outputs = draw_from(resolved(head.belief(code)), binding.samples, binding.seed)
        steps.scores[:] = head.learn(code, batch.y, steps.size, binding.window)
        steps.done = len(steps.scores)

    def learn_one(self, batch: Batch, steps: Steps) -> None:
        plain = self._compiled and not (steps.keep_outputs or steps.together)
        score = plain and self._head._learn_one(
            batch,
            self._expansion,
            self.binding.window,
            steps.intervals if steps.probs is None else steps.probs,
        )
        if not score:
            self.learn(batch, steps)
            return
        scores, steps.done = steps.scores, 1
        scores[0, 0], scores[0, 1] = score

    @staticmethod
    def predict(
        model: PreparedModel, batch: Batch, samples: int, seed: int
    ) -> Outputs | DeferredOutputs:
        expansion, head = _parts(model)
        found = head.belief(_encoded(expansion, batch))
        if not isinstance(found, DeferredBelief):
            return draw_from(found, samples, seed)
        resolve = found.resolve
        return DeferredOutputs(found.labels, lambda: draw_from(resolve(), samples, seed))


def _parts(model: PreparedModel) -> tuple[FlyExpansion, Head]:
    assert model.structure.expansion is not None and model.structure.head is not None
    return model.structure.expansion, model.structure.head


def _encoded(
    expansion: FlyExpansion, batch: Batch, compiled: bool = True, steps: Steps | None = None
) -> CodeBlock:
    cells, values = codes.encode(expansion, batch.x, compiled)
    if len(cells) == 1:  # a head may write to what it is given
        cells, values = cells.copy(), values.copy()
    inputs, asked = (
        codes.standardised(expansion, batch.x),
        (steps.together, steps.probs, steps.intervals) if steps else (),
    )
    return CodeBlock(cells, values, inputs, batch.weight, batch.categories, *asked)
