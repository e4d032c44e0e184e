"""One class a sample, under a softmax."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, distributions

from bayesfly.common.inputs import BadInputError, BadRowError, Shape
from bayesfly.likelihoods.base import Likelihood
from bayesfly.likelihoods.entropy import Uncertainty, decompose
from bayesfly.likelihoods.outputs import Outputs
from bayesfly.likelihoods.prediction import Fields, Prediction

LEAST_PROBABILITY = 1e-30  # keeps the reported loss of a confident mistake finite


class Categorical(Likelihood):
    """``y ~ softmax(outputs)``."""

    name = "categorical"
    fusable = True

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        return distributions.Categorical(logits=outputs)

    def nll(self, outputs: Tensor, y: Tensor) -> Tensor:
        labels = y.expand(outputs.shape[:2])[..., None]
        return -outputs.log_softmax(2).gather(2, labels)[..., 0]

    def score(self, outputs: Tensor, y: Tensor) -> Tensor:
        probs = outputs.softmax(2).mean(0)
        loss = -probs.gather(1, y[:, None]).clamp_min(LEAST_PROBABILITY).log().sum()
        return torch.stack([loss, (probs.argmax(1) == y).sum()])

    def shape_targets(self, y: np.ndarray, outputs: Shape) -> np.ndarray:
        if math.prod(y.shape[1:]) != 1:
            raise BadInputError(
                f"labels must be one class number a sample, but y has the shape {y.shape}. "
                "For one-hot labels, pass y.argmax(1)"
            )
        return y.reshape(len(y))

    def check_outputs(self, outputs: Shape) -> None:
        if outputs == (1,):
            raise ValueError(
                "a classifier needs one output a class, and this model has a single output. "
                "Give it two, or pass likelihood='gaussian' for regression"
            )

    def clean_targets(self, y: np.ndarray, outputs: Shape, dtype: type) -> np.ndarray:
        return _clean_labels(y, outputs[0])

    def summarise(self, outputs: Outputs) -> Fields:
        probs, parts = decompose(outputs.draws, outputs.draw_weights)
        better = None if outputs.belief is None else outputs.belief.probs
        if better is None and outputs.calibration is not None:
            better = outputs.calibration(probs)
        if better is not None:
            probs = better.astype(np.float64)
            total = torch.special.entr(torch.from_numpy(probs)).sum(1).numpy()
            epistemic = np.minimum(parts.epistemic, total)
            parts = Uncertainty(total, total - epistemic, epistemic)
        novelty = outputs.novelty
        if novelty is None:
            novelty = parts.epistemic if outputs.stochastic else parts.total
        return {"probs": probs, "labels": probs.argmax(1), **parts._asdict(), "novelty": novelty}

    def test_score(self, tested: Sequence[tuple[Prediction, np.ndarray]]) -> float:
        return float(np.concatenate([found.labels == y for found, y in tested]).mean())


def _clean_labels(block: np.ndarray, classes: int) -> np.ndarray:
    """Class numbers as int64, or a `BadRowError` at the first label that is not one."""
    if block.dtype.kind in "iub":
        labels = block.astype(np.int64)
        unsigned = labels.view(np.uint64)  # in which negative labels are huge
        if (unsigned[0] if len(labels) == 1 else unsigned.max()) < classes:
            return labels
    for row, label in enumerate(block.tolist()):
        if not isinstance(label, int | float | np.number):
            fault = "is not a class number. bayesfly.FlyClassifier takes labels of any type"
        elif label != label:
            fault = "is missing (NaN)"
        elif label < 0:
            fault = "is negative"
        elif label >= classes:
            fault = f"is out of range for a model with {classes} classes, 0 to {classes - 1}"
        elif label != int(label):
            fault = "is fractional. For regression, pass likelihood='gaussian'"
        else:
            continue
        raise BadRowError(row, f"has the label {label!r}, which {fault}")
    return block.astype(np.int64)
