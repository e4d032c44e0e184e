"""Draw the outputs of a head that is more than one linear layer."""

from dataclasses import replace

import numpy as np

from bayesfly.common.batch import Categories
from bayesfly.common.inputs import Inputs, TaskKey
from bayesfly.inference.prepared.codes import Coder
from bayesfly.inference.prepared.noise import draw_from
from bayesfly.inference.prepared.route import Route
from bayesfly.inference.prepared.stack_route import device_code, through_layers
from bayesfly.likelihoods.outputs import DeferredBelief, DeferredOutputs, Outputs
from bayesfly.models.heads.base import Head
from bayesfly.models.stack import Dense, Stack


class HeadRoute(Route):
    """From the head's belief, or from each of its layers as the parts of a mixture."""

    def __init__(self, head: Head, coder: Coder, categories: Categories | None = None) -> None:
        self._categories = categories
        self._head, self._coder, self.width = head, coder, head.out_features
        self._parts = [Stack(None, (Dense(layer),)) for layer in head.layers()]  # type: ignore[arg-type]

    def reading(self, categories: Categories) -> "HeadRoute":
        """For the rows that have these categories."""
        return HeadRoute(self._head, self._coder, categories)

    def sample(
        self, x: Inputs, samples: int, seed: int, task: TaskKey
    ) -> Outputs | DeferredOutputs:
        if not self._parts:
            found = self._head.belief(replace(self._coder.block(x), categories=self._categories))
            if not isinstance(found, DeferredBelief):
                return draw_from(found, samples, seed)
            resolve = found.resolve
            return DeferredOutputs(found.labels, lambda: draw_from(resolve(), samples, seed))
        code = device_code(self._coder, x)
        draws = [through_layers(part, code, samples, seed) for part in self._parts]
        return Outputs(np.concatenate(draws), shares=self._head.weights)
