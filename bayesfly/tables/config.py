"""From an estimator's parameters to its model and learner."""

from typing import Any, NamedTuple, Self

from bayesfly.common import checks
from bayesfly.models.fly import FlyModel
from bayesfly.tables.learner import TableLearner

_MOST_WARM_UP = 2**20
_NOT_OF_THE_MODEL = ("N", "warm_up", "random_state", "categorical")


class Config(NamedTuple):
    """How a pipeline's model and learner are built."""

    model: dict[str, Any]  # the arguments of `FlyModel`
    regression: bool
    N: float | None
    warm_up: int
    seed: int

    @classmethod
    def of(cls, parameters: dict[str, Any], regression: bool, seed: int) -> Self:
        """From an estimator's parameters."""
        warm_up = checks.count("warm_up", parameters["warm_up"], maximum=_MOST_WARM_UP)
        model = {name: value for name, value in parameters.items() if name not in _NOT_OF_THE_MODEL}
        return cls(model, regression, parameters["N"], warm_up, seed)

    def build(self, inputs: int, outputs: int) -> TableLearner:
        arguments: dict[str, Any] = self.model | {"delay": self.model["delay"] or 0}
        model = FlyModel(max(inputs, 1), outputs, seed=self.seed, **arguments)
        window: dict[str, Any] = {} if self.N is None else {"N": self.N}
        likelihood = "gaussian" if self.regression else "categorical"
        return TableLearner(model, likelihood=likelihood, seed=self.seed, **window)
