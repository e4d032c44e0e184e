"""Prediction with uncertainty, for any model."""

import math
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

from bayesfly.common import checks
from bayesfly.common.batch import BadInputError, BadRowError, Batch, Shape, TaskKey
from bayesfly.inference.backends import BACKENDS
from bayesfly.inference.prepared.activation_cache import extra_pass
from bayesfly.inference.prepared.features import FeatureTap
from bayesfly.inference.prepared.model import PreparedModel, prepare, rows_in_one_pass
from bayesfly.inference.streams import by_task
from bayesfly.likelihoods import registry
from bayesfly.likelihoods.base import Likelihood
from bayesfly.likelihoods.noise import SAMPLES
from bayesfly.likelihoods.outputs import DeferredOutputs, Outputs
from bayesfly.likelihoods.prediction import DeferredPrediction, Fields, Prediction, concatenate
from bayesfly.models.structure import last_layers_axis, unwrapped
from bayesfly.models.training_state import training_state
from bayesfly.ood.scoring import Scorer

MAX_SAMPLES = 10**6
_OUTPUTS_AT_ONCE, _POSITIONS_AT_ONCE = (
    2**20,
    2**23,
)  # the second where each pixel or token has its own


def predict(
    model: nn.Module,
    x: Any,
    samples: int = SAMPLES,
    seed: int | None = None,
    *,
    task: TaskKey = None,
    likelihood: registry.Choice = None,
    noise: float | None = None,
) -> Prediction:
    """Predict, and split the uncertainty into its aleatoric and epistemic parts.

    Every row meets the same draws, so its result does not depend on the rows beside it. The model,
    its modes and torch's random state are left as they were.

    Args:
        model: Any module, trained or not.
        x: Rows, as an array, tensor, list, DataFrame or ``DataLoader``. One sample counts as one
            row. A loader's targets are passed over.
        samples: Draws from the posterior.
        seed: Fixes the draws. By default it is the seed last given to ``torch.manual_seed``.
        task: The head of a `MultiHead`.
        likelihood: How to read the outputs of a model that was trained in your own loop. By
            default it is the one under which the model last learned, or else ``"categorical"``.
        noise: With ``likelihood="gaussian"``, the targets' standard deviation. If the model has not
            learned it, it counts as 1.

    >>> from bayesfly.models import BayesianMLP
    >>> result = predict(BayesianMLP([4, 16, 3]), torch.ones(5, 4))
    >>> result.probs.shape, result.epistemic.shape
    ((5, 3), (5,))
    """
    samples = checks.count("samples", samples, maximum=MAX_SAMPLES)
    seed = checks.draw_seed(torch.initial_seed() if seed is None else seed)
    model = unwrapped(model)
    training = training_state(model)
    with training.lock:
        chosen = registry.resolve(likelihood, noise, training.likelihood)
        return Predictor(prepare(model), chosen, samples, seed).predict(x, task)


class Predictor(NamedTuple):
    """Takes rows through validation, a backend and the likelihood. The caller holds the lock.

    Attributes:
        scored: Whether rows are held against the OOD detector. Probabilities, labels, means and
            novelty do without.
        raw: Whether to leave out that, and all calibration too.
    """

    model: PreparedModel
    likelihood: Likelihood
    samples: int
    seed: int
    scored: bool = True
    raw: bool = False

    def predict(self, x: Any, task: TaskKey = None) -> Prediction:
        """On rows, or on each of a loader's batches with any task that they bring."""
        if not isinstance(x, DataLoader):
            return self._predict(x, task)
        if isinstance(x.sampler, RandomSampler):
            checks.warn("The loader shuffles, so the predictions are not in the data set's order.")
        parts = []
        for index, item in enumerate(x):
            try:
                tasks = item[2] if isinstance(item, tuple | list) and len(item) == 3 else None
                runs = by_task(_without_targets(item), tasks, in_order=True)
                parts += [self._predict(rows, self.model.task_of(task, own)) for own, rows in runs]
            except BadInputError as error:
                raise BadInputError(f"batch {index + 1} (index {index}): {error}") from None
        if not parts:
            raise BadInputError("the loader is empty")
        return concatenate(parts)

    def _predict(self, x: Any, task: TaskKey) -> Prediction:
        model, likelihood = self.model, self.likelihood
        model.check(likelihood)
        batch = model.validator.inputs(
            model.with_categories(x) if isinstance(x, Batch) else x, task
        )
        shape, head = model.validator.outputs(batch), model.structure.head
        # An optimizer leaves no steps on the clock, but it does move a head's means off zero.
        if head is None or (
            shape == (1,) and not model.training.steps and any(g.mu.any() for g in model.gaussians)
        ):
            likelihood._check_outputs(shape)
        sketch = model.training.sketch if self.scored and not self.raw else None
        scale, scorer = None, Scorer(sketch, model.gain, len(batch.x))
        calibration = None if self.raw else model.calibration()
        if not self.raw and head is None and len(shape) == 1 and model.training.sketch:
            calibration = model.training.sketch.conformal.calibration
        parts: list[Fields | DeferredOutputs] = []
        for outputs in self._outputs(batch, shape, scorer):
            if isinstance(outputs, Outputs):
                outputs = outputs._replace(calibration=calibration)
                if batch.task in model.validator.endings:
                    draws = model.logits(torch.from_numpy(outputs.draws), batch.task, likelihood)
                    outputs = outputs._replace(draws=draws.numpy())
            scorer.add_outputs(outputs)
            if isinstance(outputs, DeferredOutputs):
                parts.append(outputs)
            else:
                parts.append(likelihood._summarise(outputs))
                scale = outputs.interval_scale
        if not any(isinstance(part, DeferredOutputs) for part in parts):
            return Prediction(_joined(parts, likelihood), scale, scorer.finished())
        later = partial(_joined, parts, likelihood._snapshot())
        return DeferredPrediction(later, scale, scorer.finished(), cache(partial(_labels, parts)))

    def _outputs(
        self, batch: Batch, shape: Shape, scorer: Scorer
    ) -> Iterator[Outputs | DeferredOutputs]:
        """Of a block of rows at a time, so that memory stays bounded."""
        model, stochastic = self.model, self.model.stochastic
        axis = last_layers_axis(model.caller.model(), shape) if len(shape) > 1 else None
        if not len(batch.x):
            yield Outputs(np.zeros((1, 0, *shape)), last_layers_axis=axis)
        samples = self.samples if stochastic else 1
        size = min(max(_OUTPUTS_AT_ONCE // (samples * math.prod(shape)), 16), 1024)
        if model.structure.widths is None:
            size = min(256, rows_in_one_pass(batch.x))
        if len(shape) > 1:
            size = max(1, min(size, _POSITIONS_AT_ONCE // (samples * math.prod(shape))))
        for start in range(0, len(batch.x), size):
            try:
                with model.training.lock.interruptible():
                    part = batch.rows(slice(start, start + size))
                    part = part._replace(x=model.validator.clean_inputs(part.x, part.columns))
                    outputs = self._draw(model.features(part), samples, scorer)
                    if model.encoder is not None:
                        outputs = model.encoder.finish(part.x, outputs)
                if isinstance(outputs, Outputs):
                    _check_finite(outputs.draws)
                    outputs = outputs._replace(stochastic=stochastic, last_layers_axis=axis)
            except BadRowError as error:
                raise error.located(start) from None
            yield outputs

    def _draw(self, batch: Batch, samples: int, scorer: Scorer) -> Outputs | DeferredOutputs:
        """Draw outputs, and give the scorer the same rows as the detector holds them."""
        model = self.model
        backend = next(kind for kind in BACKENDS if kind.why_unsupported(model, None) is None)
        draw = partial(backend.predict, model, batch, samples, self.seed)
        if not scorer.wants_rows:
            return draw()
        if not model.sketches_features(batch.x):
            scorer.add(model.sketched(batch))
            return draw()
        if model.stochastic:
            with extra_pass(lambda: scorer.add(model.sketched(batch))):
                return draw()
        tap = FeatureTap(model.caller.model(), len(batch.x))  # the one pass is at the means already
        with tap.reading():
            outputs = draw()
        scorer.add(tap.features)
        return outputs


def _joined(parts: list[Fields | DeferredOutputs], likelihood: Likelihood) -> Fields:
    found = [
        likelihood._summarise(part.resolve()) if isinstance(part, DeferredOutputs) else part
        for part in parts
    ]
    if len(found) == 1:
        return found[0]
    return {name: np.concatenate([fields[name] for fields in found]) for name in found[0]}


def _labels(parts: list[Fields | DeferredOutputs]) -> np.ndarray:
    found = [p.labels() if isinstance(p, DeferredOutputs) else p["labels"] for p in parts]
    return np.concatenate(found)


def _check_finite(draws: np.ndarray) -> None:
    if not np.isfinite(draws).all():
        finite = np.isfinite(draws).all(0).reshape(draws.shape[1], -1).all(1)
        fault = "overflows the model's output: is its scale too large?"
        raise BadRowError(int(finite.argmin()), fault)


def _without_targets(item: Any) -> Any:
    if isinstance(item, Mapping):
        return {key: part for key, part in item.items() if key != "labels"}
    if not isinstance(item, tuple | list):
        return item
    if len(item) > 3:
        raise BadInputError(f"expected x, (x, y) or (x, y, task), got {len(item)} parts")
    return item[0]
