"""The built-in likelihoods by name, and a likelihood as plain data."""

import copy
from typing import Any, NoReturn

import numpy as np

from bayesfly.common import checks
from bayesfly.likelihoods.base import Likelihood
from bayesfly.likelihoods.bernoulli import Bernoulli
from bayesfly.likelihoods.categorical import Categorical
from bayesfly.likelihoods.gaussian import Gaussian

# A state_dict stores a likelihood's position here, so new ones go at the end.
LIKELIHOODS: dict[str, type[Likelihood]] = {
    kind.name: kind for kind in (Categorical, Gaussian, Bernoulli)
}
_OWN = -1

Choice = str | Likelihood | type[Likelihood] | None


class MismatchError(ValueError):
    """The likelihood that was given is not the one that was stored."""


class _Unknown(Likelihood):
    """Stands for a user's likelihood, whose code a ``state_dict`` cannot bring along."""

    def distribution(self, outputs: Any) -> NoReturn:
        raise ValueError("these weights were trained with your own likelihood: pass likelihood=")


def resolve(choice: Choice, noise: float | None, present: Likelihood) -> Likelihood:
    """The likelihood that a call asks for. If that is ``present``, its estimates go on."""
    if choice is None:
        chosen = present
    elif isinstance(choice, Likelihood):
        same = type(choice) is type(present) and repr(choice) == repr(present)
        chosen = present if same else copy.deepcopy(choice)
    else:
        is_class = isinstance(choice, type) and issubclass(choice, Likelihood)
        kind: Any = (
            choice if is_class else LIKELIHOODS[checks.one_of("likelihood", choice, LIKELIHOODS)]
        )
        chosen = present if type(present) is kind else kind()
    if isinstance(present, _Unknown) and not _is_built_in(chosen):
        chosen.state = present.state.copy()
    if noise is None:
        return chosen
    if type(chosen) is not Gaussian:
        raise ValueError(
            "noise= is the targets' standard deviation: it needs likelihood='gaussian'"
        )
    return Gaussian(noise)


def describe(likelihood: Likelihood) -> dict[str, Any]:
    """For a checkpoint. A user's likelihood is marked, since its class is not stored."""
    own = not _is_built_in(likelihood)
    return {"name": likelihood.name, "own": own, "state": likelihood.state}


def build(stored: dict[str, Any], given: Choice) -> Likelihood:
    """Undo `describe`, given the user's likelihood if it was one."""
    if given is None and stored["own"]:
        raise MismatchError(
            f"the checkpoint has your own likelihood {stored['name']!r}: pass it as likelihood="
        )
    likelihood = resolve(given or stored["name"], None, _Unknown())
    if likelihood.name != stored["name"] and stored["name"] != _Unknown.name:
        raise MismatchError(
            f"the checkpoint's likelihood is {stored['name']!r}, and likelihood= is {likelihood!r}"
        )
    likelihood.state = np.array(stored["state"], dtype=np.float64).ravel()
    return likelihood


def to_numbers(likelihood: Likelihood) -> list[float]:
    """For a ``state_dict``: the position in the table, then the state."""
    position = list(LIKELIHOODS).index(likelihood.name) if _is_built_in(likelihood) else _OWN
    return [position, *likelihood.state]


def from_numbers(numbers: list[float], present: Likelihood) -> Likelihood:
    """Undo `to_numbers`. A user's likelihood comes back only on a model that has it already."""
    position, *state = numbers
    if position != _OWN:
        likelihood = list(LIKELIHOODS.values())[int(position)]()
    else:
        likelihood = _Unknown() if _is_built_in(present) else copy.copy(present)
    likelihood.state = np.array(state, dtype=np.float64)
    return likelihood


def _is_built_in(likelihood: Likelihood) -> bool:
    return type(likelihood) in LIKELIHOODS.values()
