"""The fused loss of class labels, as `losses` describes. It is traced, for a quick first call."""

from bayesfly.common.numerics import LEAST_PROBABILITY
from bayesfly.kernels.compiler.simd import F32, F64, I64, LANES, Emitter, Span, Value
from bayesfly.kernels.compiler.tracing import inner
from bayesfly.kernels.network import dense
from bayesfly.kernels.network.layout import Layer, Plan


@inner
def _loss(code: Emitter, address: Value, settings: Value, targets: Value, kept: Value) -> None:
    last, plan = Layer(code, address), code.pointer(settings, I64)
    labels, probs = code.pointer(targets, I64), code.pointer(kept)
    total, score = code.pointer(plan[Plan.TOTAL]), code.pointer(plan[Plan.SCORE], F64)
    rows, samples, classes = plan[Plan.BATCH], plan[Plan.SAMPLES], last.n_out
    weight = last.gaussian.select(1.0, 1 / rows)  # the Bayesian rules take the summed loss
    score[0] = score[1] = 0
    for row in code.range(0, rows):
        label, best = labels[row], code.variable(code.constant(0, I64))
        for span in map(Span, code.range(0, classes, LANES)):
            total[span] = 0
        for copy in code.range(row * samples, (row + 1) * samples):
            dense.write_softmax(code, address, copy, weight / samples, total.address)
            last.delta(copy)[label] -= (weight / samples).to(F32)
        for other in code.range(1, classes):
            best.value = (total[other] > total[best.value]).select(other, best.value)
        for other in code.range(0, (kept != 0).select(classes, 0)):
            probs[row * classes + other] = total[other] / weight
        score[0] -= (total[label] / weight).max(LEAST_PROBABILITY).call("log")
        score[1] += (best.value == label).select(1, 0)


def categorical(layer: int, settings: int, targets: int, probabilities: int) -> None:
    _loss(layer, settings, targets, probabilities)
