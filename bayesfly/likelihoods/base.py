"""The base class of all likelihoods."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from bayesfly.common import checks
from bayesfly.common.batch import (
    BadInputError,
    BadRowError,
    Shape,
    clean_numbers,
)
from bayesfly.likelihoods.outputs import Outputs
from bayesfly.likelihoods.prediction import Fields, Prediction


class Likelihood:
    """What a target is: how it is checked, what a miss costs, and what draws say about it.

    Subclass it and write `distribution`. The rest follows from that: targets have to lie in its
    support, the loss is its negative log-probability, and a prediction has its ``mean``, with its
    variance as the aleatoric part and the variance of its mean as the epistemic one.

    Attributes:
        name: What checkpoints and messages call it. By default, the class's name.
        state: Its own running estimates, a float64 vector that is saved with the model.

    >>> class Counts(Likelihood):
    ...     def distribution(self, outputs):
    ...         return torch.distributions.Poisson(outputs.exp())
    >>> Counts().nll(torch.zeros(1, 1, 1), torch.ones(1, 1))
    tensor([[1.]])
    """

    name: ClassVar[str] = "likelihood"
    _is_quadratic: ClassVar[bool] = False  # whether the loss has one curvature at all outputs
    _losses: ClassVar[tuple[str, ...]] = ()  # the names that `_kernel` may give, if it is compiled
    _needs_standard_targets: ClassVar[bool] = False
    _classifies: ClassVar[bool] = False  # whether a target is one of the outputs, by its number
    _reads_logits: ClassVar[bool] = False  # whether it squashes the outputs into probabilities
    _shift_invariant: ClassVar[bool] = False  # whether only the logits' differences count
    state: np.ndarray = np.zeros(0)
    # Whether the state follows the model's errors, and so must not see a learned row again.
    _estimates_errors: Any = False

    def __init_subclass__(cls) -> None:
        own = vars(cls)
        cls.name = own.get("name", cls.__name__)
        cls._losses = own.get("_losses", ())  # a promise about one formula
        cls._is_quadratic = own.get("_is_quadratic", False)

    def distribution(self, outputs: Tensor) -> Distribution:
        """The distribution of the targets, given the model's outputs, (..., outputs)."""
        raise NotImplementedError(f"{type(self).__name__} must define distribution(self, outputs)")

    def options(self) -> dict[str, Any]:
        """The constructor's arguments, by default read from the attributes of the same names."""
        return checks.constructor_arguments(self)

    def nll(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The negative log-likelihood (samples, rows) of outputs (samples, rows, ...)."""
        log_probs = self.distribution(outputs).log_prob(y)
        return -log_probs.reshape(*outputs.shape[:2], -1).sum(2)

    def _score(self, outputs: Tensor, y: Tensor) -> Tensor:
        # The predictive distribution's summed loss, and its hits or NaN.
        loss = (math.log(len(outputs)) - (-self.nll(outputs, y)).logsumexp(0)).sum()
        return torch.stack([loss, torch.full_like(loss, math.nan)])

    def _check_outputs(self, outputs: Shape) -> None:
        # Refuse a model whose output for one row, of this shape, cannot describe a target.
        return

    def _shape_targets(self, y: np.ndarray, outputs: Shape) -> np.ndarray:
        # `y` with one target a row, not copied. `outputs` is the shape of one row's output.
        found = self.distribution(torch.ones(1, *outputs))
        return reshaped(y, (*found.batch_shape, *found.event_shape)[1:])

    def _clean_targets(self, y: np.ndarray, outputs: Shape, dtype: type) -> np.ndarray:
        # A block that backends can trust, or a BadRowError at its first fault.
        y = clean_numbers(y, dtype, "target")
        support = self.distribution(torch.ones(1, *outputs)).support
        assert support is not None
        valid = support.check(torch.from_numpy(y)).reshape(len(y), -1).all(1)
        if not valid.all():
            row = int(valid.int().argmin())
            target = y[row].squeeze().tolist()
            raise BadRowError(row, f"has the target {target}, which {self.name} cannot produce")
        return y

    def _class_numbers(self, y: np.ndarray) -> Any:
        # Clean targets as class numbers, negative where they are soft. None if they are no classes.
        return None

    def _positions(self, y: Tensor) -> int:
        # The pixels or tokens of a row, over which a rule that descends a mean loss averages too.
        return math.prod(y.shape[1:]) if y.ndim > 2 else 1

    def _summarise(self, outputs: Outputs) -> Fields:
        # The fields of a prediction, by the law of total variance.
        found = self.distribution(torch.from_numpy(outputs.draws).double())
        means, variances = found.mean.numpy(), found.variance.numpy()
        return moment_fields(means.mean(0), variances.mean(0), variance_of_draws(means))

    def _label_value(self, prediction: Prediction) -> np.ndarray:
        # How much each row's target would be worth having, (n,).
        return prediction.novelty

    def _test_score(self, tested: Sequence[tuple[Prediction, np.ndarray]]) -> float:
        # R^2, over blocks of predictions and their targets.
        y = np.concatenate([t.reshape(-1, t.shape[1] if t.ndim == 2 else 1) for _, t in tested])
        mean = np.concatenate([found.mean.ravel() for found, _ in tested]).reshape(y.shape)
        return float(1 - np.mean((mean - y) ** 2) / y.var(axis=0).mean())

    def _kernel(self, y: np.ndarray) -> str:
        # The name of its loss among the kernels, for these clean targets.
        return self.name

    def _begin(self, y: np.ndarray, outputs: Shape) -> None:
        # Make the state ready for a clean block that is about to be learned.
        return

    @contextmanager
    def _on_device(self, device: torch.device) -> Iterator[None]:
        # Keep the state on the device for a block of steps, so that no step has to synchronise.
        yield

    def _observe(self, outputs: Tensor, y: Tensor, healthy: Tensor) -> None:
        # Update the state after a step, unless that step overflowed.
        return

    def _standard_errors(self, outputs: Tensor, y: Tensor) -> Tensor:
        # If it `_estimates_errors`: their sizes in predictive deviations, (rows, outputs).
        raise NotImplementedError

    @contextmanager
    def _holding_state(self) -> Iterator[None]:
        # Leave the state as it is, for a block of rows that the model has learned before.
        yield

    def _refit(self, tested: Sequence[tuple[Prediction, np.ndarray]]) -> np.ndarray:
        # If it `_estimates_errors`: take the state from blocks of predictions and their targets,
        # which were not learned. Returns their standard errors under the new state, flat.
        raise NotImplementedError

    def _in_units(self, gain: np.ndarray) -> AbstractContextManager[None]:
        # If it `_needs_standard_targets`: hold the state for targets times these powers of two.
        raise ValueError(
            f"this model has learned real targets, and scales its outputs for them. It cannot go "
            f"on under the likelihood {self.name!r}"
        )

    def _restart(self, gain: np.ndarray) -> None:
        # Drop what the state has estimated, since the outputs' scale has changed to this.
        return

    def _curvature_draw(self, outputs: Tensor, y: Tensor) -> Tensor:
        # A random direction in the outputs, of mean 0, whose covariance is the loss's curvature.
        with torch.enable_grad():
            leaf = outputs.clone().requires_grad_()
            found = self.distribution(leaf)
            return torch.autograd.grad(found.log_prob(found.sample()).sum(), leaf)[0]

    def _snapshot(self) -> Self:
        # The likelihood as it is now, which later steps leave alone.
        if not len(self.state):
            return self
        twin = copy.copy(self)
        twin.state = self.state.copy()
        return twin

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in self.options().items())
        return f"{type(self).__name__}({listed})"


def reshaped(y: np.ndarray, shape: Shape) -> np.ndarray:
    """Targets (rows, *shape). Axes of length 1 may come and go, but none is rearranged."""
    wanted, found = math.prod(shape), math.prod(y.shape[1:])
    if found != wanted:
        raise BadInputError(f"the model has {wanted} outputs, but each target has {found}")
    given, expected = ([n for n in sizes if n != 1] for sizes in (y.shape[1:], shape))
    if len(given) > 1 and len(expected) > 1 and given != expected:
        raise BadInputError(f"each target has the shape {y.shape[1:]}, but its output has {shape}")
    return y.reshape(len(y), *shape)


def variance_of_draws(draws: np.ndarray) -> np.ndarray:
    """Over the first axis. Subtracting one draw makes it exactly 0 where all are the same."""
    return (draws - draws[0]).var(0, ddof=min(1, len(draws) - 1))


def moment_fields(mean: np.ndarray, aleatoric: np.ndarray, epistemic: np.ndarray) -> Fields:
    """A prediction of real targets from its moments, which are (rows, ...)."""
    fields = {
        "mean": mean,
        "total": aleatoric + epistemic,
        "aleatoric": aleatoric,
        "epistemic": epistemic,
    }
    if mean.shape[1:] == (1,):
        fields = {name: values[:, 0] for name, values in fields.items()}
    return fields | {"novelty": epistemic.sum(tuple(range(1, epistemic.ndim)))}


def refuse_labels(block: np.ndarray, valid: np.ndarray, fault: str) -> None:
    if not valid.all():
        row, *position = np.argwhere(~valid)[0].tolist()
        where = f" at {position}" if block[row].size > 1 else ""
        raise BadRowError(row, f"has the label {block[row, *position]}{where}, which {fault}")
