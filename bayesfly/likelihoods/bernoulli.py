"""A yes or a no for each output, under a sigmoid."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, distributions
from torch.nn.functional import logsigmoid

from bayesfly.common.batch import Shape, clean_numbers
from bayesfly.common.numerics import IGNORED
from bayesfly.likelihoods.base import Likelihood, refuse_labels, reshaped
from bayesfly.likelihoods.entropy import decompose
from bayesfly.likelihoods.outputs import Outputs
from bayesfly.likelihoods.prediction import Fields, Prediction


class Bernoulli(Likelihood):
    """``y_i ~ sigmoid(output_i)``, each on its own. A target of -100 stands for none.

    One logit is predicted as two classes, like any binary classifier. With several, each field has
    an entry for each output, ``probs`` is the chance of a yes, and ``novelty`` is their mean.
    """

    name = "bernoulli"
    _losses = ("bernoulli",)
    _reads_logits = True

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        return distributions.Bernoulli(logits=outputs)

    def nll(self, outputs: Tensor, y: Tensor) -> Tensor:
        return _cross_entropy(logsigmoid(outputs), logsigmoid(-outputs), y).flatten(2).sum(2)

    def _score(self, outputs: Tensor, y: Tensor) -> Tensor:
        yes, no = (logsigmoid(z).logsumexp(0) - math.log(len(z)) for z in (outputs, -outputs))
        given = y != IGNORED
        found = torch.stack([_cross_entropy(yes, no, y), ((yes > no) == (y > 0.5)) & given])
        return (found.flatten(2).sum(2) / given.flatten(1).sum(1).clamp_min(1)).sum(1)

    def _shape_targets(self, y: np.ndarray, outputs: Shape) -> np.ndarray:
        return reshaped(y, outputs)

    def _clean_targets(self, y: np.ndarray, outputs: Shape, dtype: type) -> np.ndarray:
        y = clean_numbers(y, dtype, "target")
        valid = (y == IGNORED) | ((y >= 0) & (y <= 1))
        refuse_labels(y, valid, f"is neither in [0, 1] nor {IGNORED}, for none")
        return y

    def _summarise(self, outputs: Outputs) -> Fields:
        samples, *shape = outputs.draws.shape
        logits = outputs.draws.reshape(samples, -1)
        probs, parts = decompose(np.stack([np.zeros_like(logits), logits], 2))
        fields = {"probs": probs, "labels": probs.argmax(1), **parts._asdict()}
        novelty = parts.epistemic if outputs.stochastic else parts.total
        if shape[1:] == [1]:
            return fields | {"novelty": novelty}
        fields = {k: v.reshape(shape) for k, v in (fields | {"probs": probs[:, 1]}).items()}
        return fields | {"novelty": novelty.reshape(shape).mean(tuple(range(1, len(shape))))}

    def _curvature_draw(self, outputs: Tensor, y: Tensor) -> Tensor:
        deviation = (outputs.sigmoid() * (-outputs).sigmoid()).sqrt()
        return torch.randn_like(outputs).sign() * deviation * (y != IGNORED)

    def _label_value(self, prediction: Prediction) -> np.ndarray:
        return prediction.total.reshape(len(prediction), -1).mean(1)

    def _test_score(self, tested: Sequence[tuple[Prediction, np.ndarray]]) -> float:
        hits = [(found.labels.reshape(y.shape) == (y > 0.5))[y != IGNORED] for found, y in tested]
        return float(np.concatenate(hits).mean())


def _cross_entropy(log_yes: Tensor, log_no: Tensor, y: Tensor) -> Tensor:
    return torch.where(y == IGNORED, 0, -y * log_yes - (1 - y) * log_no)
