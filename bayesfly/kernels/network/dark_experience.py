"""The fused form of DER++'s loss. It follows the conventions in `losses`."""

import math

import numpy as np

from bayesfly.kernels.compiler import jit
from bayesfly.kernels.compiler.tracing import doubles, floats, longs
from bayesfly.kernels.network import dense
from bayesfly.kernels.network.layout import Field, Plan, padded
from bayesfly.kernels.network.packed_targets import LABEL, LABEL_WEIGHT, LOGIT_WEIGHT, LOGITS

_padded = jit.kernel(padded)


def dark_experience(layer: int, settings: int, targets: int, probabilities: int) -> None:
    """Its score serves only to notice an overflow: the real rows are scored from ``probs``."""
    last, plan, probs = longs(layer), longs(settings), floats(probabilities)
    out, delta = floats(last[Field.OUT.value]), floats(last[Field.DELTA.value])
    total, score = floats(plan[Plan.TOTAL.value]), doubles(plan[Plan.SCORE.value])
    rows, samples = plan[Plan.BATCH.value], plan[Plan.SAMPLES.value]
    classes = last[Field.N_OUT.value]
    weight, stride = 1.0 if last[Field.GAUSSIAN.value] else 1 / rows, _padded(classes)
    check = 0.0
    for row in range(rows):
        target = floats(targets + 4 * row * (LOGITS + classes))
        for i in range(stride):
            total[i] = 0
        for copy in range(row * samples, (row + 1) * samples):
            at = copy * stride
            dense.softmax(layer, copy, weight / samples, plan[Plan.TOTAL.value])
            delta[at + int(target[LABEL])] -= np.float32(weight / samples)
            known, offset = 0, 0.0
            for i in range(classes):
                delta[at + i] *= target[LABEL_WEIGHT]
                if not math.isnan(target[LOGITS + i]):
                    known, offset = known + 1, offset + out[at + i] - target[LOGITS + i]
            for i in range(classes):
                if not math.isnan(target[LOGITS + i]):
                    gap = out[at + i] - target[LOGITS + i] - offset / known
                    delta[at + i] += 2 * gap * target[LOGIT_WEIGHT] * weight / (samples * known)
                check += delta[at + i]
        for i in range(classes if probabilities else 0):
            probs[row * classes + i] = total[i] / weight
    score[0], score[1] = check, 0
