"""A diagonal Laplace approximation around a trained model's weights."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from bayesfly.common.batch import BadInputError, Batch
from bayesfly.inference.backends.backward import Differentiator
from bayesfly.inference.backends.binding import Binding
from bayesfly.inference.prepared import calling
from bayesfly.likelihoods.base import Likelihood
from bayesfly.models.codes import compiled_search
from bayesfly.models.modes import evaluating
from bayesfly.models.passes import sampling

# A converged network's Fisher is tiny, and the more so the longer it trained. So it is scaled to
# multiply the median layer's mean precision by this much.
_EVIDENCE = 40.0


class Laplace:
    """Gathers the Gauss-Newton diagonal of the Gaussians' means, with one backward pass a batch.

    Each row's outputs get a random direction whose covariance is the likelihood's curvature there.
    The rows' directions are independent, so the squared sum of their gradients is an unbiased
    estimate of the sum of their squares.
    """

    def __init__(self, binding: Binding, likelihood: Likelihood, seed: int) -> None:
        self._binding, self._likelihood, self._seed = binding, likelihood, seed
        self._weights = [w for w in binding.weights if w.prior and not w.frozen]
        self._differentiate, self._batches = (
            Differentiator([t for w in binding.weights for t in w.leaves]),
            0,
        )
        self.sums = {w.name: torch.zeros_like(w.slots["mu"]) for w in self._weights}

    def add(self, batch: Batch) -> np.ndarray | None:
        """Take in clean rows. Returns any classes' probabilities at the means."""
        binding, model, x, y, task = (
            self._binding,
            self._binding.trained,
            batch.x,
            batch.y,
            batch.task,
        )
        if binding.model.structure.closed_form:
            return None
        inputs, targets = (
            calling.to_device(a, binding.model.caller.device, binding.model.caller.dtype)
            for a in (x, y)
        )
        with (
            calling.own_randomness(binding.model.caller.device) as reseed,
            evaluating(model),
            calling.recurrent_backward(model),
            torch.inference_mode(False),
            torch.set_grad_enabled(bool(self._weights)),
            sampling(False),
            self._observing(),
            compiled_search(),
        ):
            self._batches += 1
            reseed(self._seed, -self._batches)
            outputs = binding.model.logits(
                calling.call(model, inputs, task), task, self._likelihood
            )
            if not outputs.isfinite().all():
                raise BadInputError("the model's output overflows: is the inputs' scale too large?")
            if self._weights:
                self._gather(outputs, targets)
        classifies = outputs.ndim == 2 and self._likelihood._class_numbers(y) is not None
        return outputs.softmax(1).float().numpy(force=True) if classifies else None

    def _observing(self) -> AbstractContextManager[None]:
        """To stand around a batch's passes."""
        return nullcontext()

    def _gather(self, outputs: Tensor, y: Tensor) -> None:
        direction = self._likelihood._curvature_draw(outputs.detach(), y)
        if not outputs.requires_grad:
            return
        means = [weights.slots["mu"] for weights in self._weights]
        grads = self._differentiate((outputs * direction).sum(), means)
        for weights, grad in zip(self._weights, grads, strict=True):
            if grad is not None:
                self.sums[weights.name] += grad.to_dense().square()

    @torch.no_grad()
    def narrow(self, strength: float) -> None:
        """Bring each sigma down to the posterior's, unless training has left it lower."""
        matrices = [w for w in self._weights if w.slots["mu"].ndim > 1] or self._weights
        gains = [float(self.sums[w.name].mean() * w.prior["sigma_prior"] ** 2) for w in matrices]
        if not (logs := np.log([gain for gain in gains if gain > 0])).size:
            return
        weight = strength * _EVIDENCE / np.exp(np.median(logs))
        for weights in self._weights:
            precision = weights.prior["sigma_prior"] ** -2 + weight * self.sums[weights.name]
            sigma = weights.slots["sigma"]
            sigma.copy_(torch.minimum(sigma, precision.rsqrt().clamp_min(1e-10)))
