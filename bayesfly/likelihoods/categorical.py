"""Classes under a softmax: one a sample, or one at each pixel or token."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, distributions

from bayesfly.common.batch import BadInputError, BadRowError, Shape, clean_numbers
from bayesfly.common.numerics import IGNORED, LEAST_PROBABILITY
from bayesfly.likelihoods.base import Likelihood, refuse_labels
from bayesfly.likelihoods.entropy import Uncertainty, decompose
from bayesfly.likelihoods.outputs import Outputs
from bayesfly.likelihoods.prediction import Fields, Prediction

_SAY_WHICH = "pass likelihood=inference.Categorical(axis=1), or axis=-1"


class Categorical(Likelihood):
    """``y ~ softmax(outputs)``: the likelihood ``"categorical"``.

    A target is a class number, or a probability for each class. If the model's output has further
    axes, as for pixels or tokens, there is a target at each position, and -100 stands for none.
    A prediction's ``probs`` always have the classes last.

    Args:
        axis: Where such an output has its classes, 1 or -1. By default the labels' shape tells.
    """

    name = "categorical"
    _losses: ClassVar[tuple[str, ...]] = "categorical", "soft labels"
    _classifies = _reads_logits = _shift_invariant = True

    def __init__(self, axis: int | None = None) -> None:
        if axis not in (None, 1, -1):
            raise ValueError(f"the classes' axis must be 1 or -1, got {axis!r}")
        self.state = np.array([] if axis is None else [axis], dtype=np.float64)

    @property
    def axis(self) -> int | None:
        return int(self.state[0]) if len(self.state) else None

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        return distributions.Categorical(logits=outputs.movedim(self.axis or -1, -1))

    def nll(self, outputs: Tensor, y: Tensor) -> Tensor:
        log_probs = self._classes_last(outputs).log_softmax(-1)
        return -_of_targets(log_probs, y).reshape(*outputs.shape[:2], -1).sum(2)

    def _score(self, outputs: Tensor, y: Tensor) -> Tensor:
        probs = self._classes_last(outputs).softmax(-1).mean(0)
        losses = -_of_targets(probs.clamp_min(LEAST_PROBABILITY).log()[None], y)[0]
        wanted = y.argmax(-1) if y.is_floating_point() else y
        found = torch.stack([losses, probs.argmax(-1) == wanted])
        if wanted.ndim > 1:  # a row counts once, whatever its positions
            found = found.flatten(2).sum(2) / (wanted != IGNORED).flatten(1).sum(1).clamp_min(1)
        return found.sum(1)

    def _check_outputs(self, outputs: Shape) -> None:
        if math.prod(outputs) == 1 or (outputs[0] == 1 and len(outputs) > 2 and self.axis != -1):
            raise ValueError(
                "a classifier needs one output a class, and this model has a single output. Pass "
                "likelihood='bernoulli' if that is a logit, or likelihood='gaussian' for regression"
            )

    def _shape_targets(self, y: np.ndarray, outputs: Shape) -> np.ndarray:
        given = y.shape[1:]
        if len(outputs) == 1 and math.prod(given) == 1:
            return y.reshape(len(y))
        if len(outputs) > 1:
            self._check_outputs(outputs)
            axis = self._find_axis(given, outputs)
            if given == outputs:  # soft labels, laid out like the output
                return np.moveaxis(y, axis, -1)
            if given == (*_positions(outputs, axis), outputs[0 if axis == 1 else -1]):
                return y
            return y.reshape(len(y), *_positions(outputs, axis))
        if given != outputs:
            raise BadInputError(
                f"labels must be one class number a sample, or {outputs[0]} probabilities, but y "
                f"has the shape {y.shape}"
            )
        return y

    def _clean_targets(self, y: np.ndarray, outputs: Shape, dtype: type) -> np.ndarray:
        if y.ndim > len(outputs):
            return _clean_probabilities(y, dtype)
        if len(outputs) == 1:
            return _clean_class_numbers(y, outputs[0])
        classes = outputs[0 if self._find_axis(y.shape[1:], outputs) == 1 else -1]
        return _clean_positions(y, classes)

    def _class_numbers(self, y: np.ndarray) -> np.ndarray:
        return y if y.dtype.kind == "i" else np.where(y.max(-1) == 1, y.argmax(-1), IGNORED)

    def _positions(self, y: Tensor) -> int:
        return math.prod(y.shape[1:-1] if y.is_floating_point() else y.shape[1:])

    def _begin(self, y: np.ndarray, outputs: Shape) -> None:
        if len(outputs) > 1:
            given = y.shape[1:] if y.dtype.kind == "i" else y.shape[1:-1]
            self.state = np.array([self._find_axis(given, outputs)], dtype=np.float64)

    def _kernel(self, y: np.ndarray) -> str:
        return "categorical" if y.ndim == 1 else "soft labels"

    def _summarise(self, outputs: Outputs) -> Fields:
        if outputs.draws.ndim > 3:
            return self._summarise_positions(outputs)
        probs, parts = decompose(outputs.draws)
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

    def _curvature_draw(self, outputs: Tensor, y: Tensor) -> Tensor:
        # Drawn labels would nearly always be the predicted ones, and tell little.
        axis = self.axis or -1
        probs = outputs.softmax(axis)
        noise = probs.sqrt() * torch.randn_like(probs).sign()
        return noise - probs * noise.sum(axis, keepdim=True)

    def _label_value(self, prediction: Prediction) -> np.ndarray:
        return _closeness(prediction.probs)

    def _test_score(self, tested: Sequence[tuple[Prediction, np.ndarray]]) -> float:
        hits = []
        for found, y in tested:
            wanted = y if y.dtype.kind == "i" else y.argmax(-1)
            hits.append((found.labels == wanted)[wanted != IGNORED])
        return float(np.concatenate(hits).mean())

    def _summarise_positions(self, outputs: Outputs) -> Fields:
        """Each position as a row of its own. A row's novelty is the mean over its positions."""
        axis = self.axis or outputs.last_layers_axis
        if axis is None:
            shape = outputs.draws.shape[1:]
            raise ValueError(
                f"which axis of an output {shape} holds the classes? To say, {_SAY_WHICH}"
            )
        draws = np.moveaxis(outputs.draws, 2 if axis == 1 else -1, -1)
        flat = self._summarise(
            outputs._replace(draws=draws.reshape(len(draws), -1, draws.shape[-1]))
        )
        fields = {k: v.reshape(*draws.shape[1:-1], *v.shape[1:]) for k, v in flat.items()}
        return fields | {"novelty": fields["novelty"].mean(tuple(range(1, draws.ndim - 2)))}

    def _classes_last(self, outputs: Tensor) -> Tensor:
        return outputs.movedim(2, -1) if self.axis == 1 else outputs

    def _find_axis(self, given: Shape, outputs: Shape) -> int:
        """The classes' axis, from the shape of one row's labels."""

        def fits(axis: int) -> bool:
            positions, classes = _positions(outputs, axis), outputs[0 if axis == 1 else -1]
            return given in (positions, (1, *positions), (*positions, 1), (*positions, classes))

        axes = [1, -1] if self.axis is None else [self.axis]
        found = axes if given == outputs else [axis for axis in axes if fits(axis)]
        if not found:
            raise BadInputError(
                f"each output has the shape {outputs}, which needs a label at each position, but "
                f"each target has the shape {given}"
            )
        if len(found) > 1 and (len(outputs) == 2 or given == outputs):
            raise ValueError(
                f"either axis of the output {outputs} could hold the classes: {_SAY_WHICH}"
            )
        return found[0]


def _positions(outputs: Shape, axis: int) -> Shape:
    return outputs[1:] if axis == 1 else outputs[:-1]


def _of_targets(values: Tensor, y: Tensor) -> Tensor:
    """From (samples, rows, ..., classes), each target's entry or expectation, and 0 for none."""
    if y.is_floating_point():
        return (values * y).sum(-1)
    chosen = values.gather(-1, y.clamp_min(0).expand(values.shape[:-1])[..., None])[..., 0]
    return chosen if y.ndim == 1 else chosen * (y != IGNORED)


def _clean_class_numbers(block: np.ndarray, classes: int) -> np.ndarray:
    """One class number a row, as int64."""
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


def _clean_positions(block: np.ndarray, classes: int) -> np.ndarray:
    """A class number or `IGNORED` at each position, as int64."""
    values = block if block.dtype.kind in "iub" else clean_numbers(block, float, "label")
    labels = values.astype(np.int64, order="C")
    valid = (labels == values) & ((labels == IGNORED) | ((labels >= 0) & (labels < classes)))
    refuse_labels(
        block, valid, f"is neither a class from 0 to {classes - 1} nor {IGNORED}, for none"
    )
    return labels


def _clean_probabilities(block: np.ndarray, dtype: type) -> np.ndarray:
    """Soft labels, with the classes last. What rounding has left of their sum is divided out."""
    y = clean_numbers(block, dtype, "probability")
    refuse_labels(y, y >= 0, "is no probability")
    sums = y.sum(-1, keepdims=True)
    if (wrong := np.abs(sums - 1) > 0.02).any():
        raise BadRowError(
            int(np.argwhere(wrong)[0, 0]),
            f"has class probabilities that sum to {sums[wrong][0]:.3g}, not 1. If several labels "
            "can hold at once, pass likelihood='bernoulli', and for regression 'gaussian'",
        )
    return y / sums


def _closeness(probs: np.ndarray) -> np.ndarray:
    """Minus the margin between each row's two likeliest classes, averaged over its positions."""
    if probs.shape[-1] < 2:
        return np.zeros(len(probs))
    second, first = np.moveaxis(np.partition(probs, -2, axis=-1)[..., -2:], -1, 0)
    return (second - first).reshape(len(probs), -1).mean(1)
