"""The built-in likelihoods by name, and a likelihood as plain data."""

import copy
from typing import Any, NoReturn

import numpy as np

from bayesfly.common import checks
from bayesfly.common.state import CheckpointError, State
from bayesfly.likelihoods.base import Likelihood
from bayesfly.likelihoods.bernoulli import Bernoulli
from bayesfly.likelihoods.categorical import Categorical
from bayesfly.likelihoods.gaussian import Gaussian

# A state_dict stores a likelihood's position here, so new ones go at the end.
LIKELIHOODS: dict[str, type[Likelihood]] = {
    kind.name: kind for kind in (Categorical, Gaussian, Bernoulli)
}

Choice = str | Likelihood | type[Likelihood] | None


class Unknown(Likelihood):
    """Stands for a user's likelihood, whose code a ``state_dict`` cannot bring along."""

    name = "_Unknown"  # as checkpoints spell it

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
    if isinstance(present, Unknown) and not _is_built_in(chosen):
        chosen.state = present.state.copy()
    if noise is None:
        return chosen
    if type(chosen) is not Gaussian:
        raise ValueError(
            "noise= is the targets' standard deviation: it needs likelihood='gaussian'"
        )
    return Gaussian(noise)


def state_dict(likelihood: Likelihood) -> State:
    """A user's likelihood is marked, since its class is not stored."""
    own = not _is_built_in(likelihood)
    return {"name": likelihood.name, "own": own, "state": likelihood.state}


def from_state_dict(stored: State, given: Choice) -> Likelihood:
    """``given`` is the user's likelihood, which counts only if one was stored."""
    if given is None and stored["own"]:
        raise CheckpointError(
            f"the checkpoint has your own likelihood {stored['name']!r}: pass it as likelihood="
        )
    likelihood = resolve(given if stored["own"] else stored["name"], None, Unknown())
    if likelihood.name != stored["name"] and stored["name"] != Unknown.name:
        raise CheckpointError(
            f"the checkpoint's likelihood is {stored['name']!r}, and likelihood= is {likelihood!r}"
        )
    likelihood.state = np.array(stored["state"], dtype=np.float64).ravel()
    return likelihood


def _is_built_in(likelihood: Likelihood) -> bool:
    return type(likelihood) in LIKELIHOODS.values()
