"""Dark experience replay, DER++ (Buzzega, Boschini, Porrello, Abati and Calderara, 2020)."""

import numpy as np
import torch
from torch import Tensor

from bayesfly.common import checks
from bayesfly.common.batch import are_class_labels
from bayesfly.common.numerics import LEAST_PROBABILITY
from bayesfly.inference.replay.base import Learned
from bayesfly.inference.replay.reservoir import Reservoir
from bayesfly.kernels.network.packed_targets import LABEL, LABEL_WEIGHT, LOGIT_WEIGHT, LOGITS
from bayesfly.likelihoods.base import Likelihood
from bayesfly.likelihoods.categorical import Categorical


class DarkExperience(Reservoir):
    """A reservoir that also keeps the logits z that the model gave each row when it first came.

    ::

        loss = nll(x, y) + alpha mean((logits(x') - z')^2) + beta nll(x'', y'')

    x' and x'' are drawn separately. Unlike in the authors' code, each row's logits are centred
    before they are compared, since a softmax ignores their mean. A Bayesian model's stored logits
    are the logarithms of its predicted probabilities.

    Args:
        size: Rows to keep. They are stored in checkpoints.
        rows: Rehearsed rows in each of the two terms, for each real one.
        alpha: The weight of the stored logits.
        beta: The weight of the stored labels. With 0 this is plain DER.
    """

    name = "der++"

    def __init__(
        self, size: int = 500, rows: int = 1, alpha: float = 0.1, beta: float = 1.0
    ) -> None:
        super().__init__(size, rows)
        self.alpha, self.beta = checks.real("alpha", alpha, low=0), checks.real("beta", beta, low=0)

    @property
    def _rehearsed(self) -> int:
        return 2 * self.rows

    def _check(self, x: np.ndarray, y: np.ndarray) -> None:
        if not are_class_labels(y):
            raise ValueError(
                "replay='der++' needs one class number a sample: use replay='reservoir'"
            )
        super()._check(x, y)

    def _loss(self, likelihood: Likelihood) -> Likelihood:
        if set(DarkLoss._losses).isdisjoint(likelihood._losses):  # it extends one of them
            raise ValueError(
                f"replay='der++' needs the categorical likelihood, not {likelihood.name!r}: "
                "use replay='reservoir'"
            )
        return DarkLoss()

    def remember(self, learned: Learned) -> None:
        assert learned.probs is not None
        if "logits" in self.memory:  # the model may have gained classes
            self.memory["logits"] = _widened(self.memory["logits"], learned.probs.shape[1])
        super().remember(learned)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Packed targets, which take turns in the two terms."""
        places = rng.integers(min(self.seen, self.size), size=count)
        weights = np.resize([(0, self.alpha), (self.beta, 0)], (count, 2))
        columns = self.memory["y"][places], weights, self.memory["logits"][places]
        return self.memory["x"][places], np.column_stack(columns).astype(np.float32)

    def _join_targets(
        self, real: np.ndarray, drawn: np.ndarray, outputs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        packed = np.zeros((len(real), LOGITS + outputs), np.float32)
        packed[:, LABEL], packed[:, LABEL_WEIGHT] = real, 1
        return packed, _widened(drawn, LOGITS + outputs)

    def _parts(self, learned: Learned, rows: np.ndarray) -> dict[str, np.ndarray]:
        assert learned.probs is not None
        logits = np.log(np.maximum(learned.probs[rows], LEAST_PROBABILITY), dtype=np.float64)
        return super()._parts(learned, rows) | {"logits": logits.astype(np.float32)}


class DarkLoss(Categorical):
    """The loss above on packed targets, in which a logit that is NaN is not compared."""

    name = "categorical"
    _losses = "categorical", "dark experience"

    def nll(self, outputs: Tensor, y: Tensor) -> Tensor:
        if not y.is_floating_point():
            return super().nll(outputs, y)
        known = ~y[:, LOGITS:].isnan()
        count = known.sum(1).clamp_min(1)
        gaps = (outputs - y[:, LOGITS:].nan_to_num()) * known
        centred = (gaps - (gaps.sum(2) / count)[..., None]) * known
        of_label = super().nll(outputs, y[:, LABEL].long())
        return y[:, LABEL_WEIGHT] * of_label + y[:, LOGIT_WEIGHT] * centred.square().sum(2) / count

    def _score(self, outputs: Tensor, y: Tensor) -> Tensor:
        return super()._score(outputs, y[:, LABEL].to(torch.int64) if y.ndim == 2 else y)

    def _kernel(self, y: np.ndarray) -> str:
        return "dark experience" if y.ndim == 2 else super()._kernel(y)


def _widened(rows: np.ndarray, width: int) -> np.ndarray:
    if rows.shape[1] == width:
        return rows
    return np.pad(rows, ((0, 0), (0, width - rows.shape[1])), constant_values=np.nan)
