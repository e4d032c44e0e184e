"""The built-in rules by name, and which of them suit a model."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from bayesfly.common import checks
from bayesfly.inference.rules.adam import Adam
from bayesfly.inference.rules.base import Rule
from bayesfly.inference.rules.bayesian import BayesianRule
from bayesfly.inference.rules.cbp import ContinualBackprop
from bayesfly.inference.rules.ewc import EWC
from bayesfly.inference.rules.ewc_stream import StreamingEWC
from bayesfly.inference.rules.exact import Exact
from bayesfly.inference.rules.foo_vb import FOOVB
from bayesfly.inference.rules.l2_init import L2Init
from bayesfly.inference.rules.matrix_mesu import MatrixMESU
from bayesfly.inference.rules.mesu import MESU
from bayesfly.inference.rules.sgd import SGD
from bayesfly.inference.rules.shrink_perturb import ShrinkPerturb
from bayesfly.inference.rules.si import SI
from bayesfly.models.fly import FlyModel
from bayesfly.models.structure import gaussians, recognise

RULES: dict[str, type[Rule]] = {
    rule.name: rule
    for rule in (
        MESU,
        MatrixMESU,
        FOOVB,
        Exact,
        SGD,
        Adam,
        EWC,
        StreamingEWC,
        SI,
        L2Init,
        ShrinkPerturb,
        ContinualBackprop,
    )
}

# SGD's rate and EWC's strength were tuned on held-out Permuted MNIST.
_FLY_DEFAULTS: dict[type[Rule], dict[str, Any]] = {
    **{
        rule: {"lr": 2.0}
        for rule in (SGD, StreamingEWC, SI, L2Init, ShrinkPerturb, ContinualBackprop)
    },
    EWC: {"lr": 2.0, "lam": 30.0},
    Adam: {"lr": 0.01},
}


def option_names(rule: Rule | type[Rule]) -> list[str]:
    return [field.name for field in dataclasses.fields(rule) if field.init]


def suitable(model: nn.Module) -> list[str]:
    """The names of the rules that can train this model, its own first."""
    if recognise(model).closed_form:
        return [Exact.name]
    gaussian = any(g.mu.requires_grad or g.sigma.requires_grad for g in gaussians(model).values())
    return [n for n, rule in RULES.items() if rule is not Exact and (gaussian or not rule.bayesian)]


def resolve(rule: str | Rule | None, options: Mapping[str, Any], model: nn.Module) -> Rule:
    """Build the rule that a call asks for, and check that it can train the model."""
    names = suitable(model)
    if isinstance(rule, type) and issubclass(rule, Rule):
        raise TypeError(f"pass an instance of the rule, such as {rule.__name__}(), not its class")
    if isinstance(rule, Rule):
        chosen = dataclasses.replace(rule, **own) if (own := _own(rule, options)) else rule
    else:
        kind = RULES[checks.one_of("rule", names[0] if rule is None else rule, RULES)]
        chosen = kind(**_defaults(kind, model) | _own(kind, options))
    if isinstance(chosen, Exact) != (names == [Exact.name]):
        raise ValueError(
            f"the rule {chosen.name!r} cannot train this model: 'exact' is the rule of the heads "
            f"that learn in closed form, such as 'full' and 'dirichlet', and of nothing else. "
            f"Use one of {_listed(names)}"
        )
    if chosen.bayesian and not RULES[names[0]].bayesian:
        raise ValueError(
            f"the rule {chosen.name!r} needs trainable Gaussian layers, and this model has none. "
            f"Convert it with models.bayesianize, or use one of {_listed(names)}"
        )
    if isinstance(chosen, BayesianRule):
        return chosen._suited_to(gaussians(model).values())
    return chosen


def _defaults(rule: type[Rule], model: nn.Module) -> dict[str, Any]:
    """Settings in which a fly model differs: its codes have length 1, an MNIST image 28."""
    inside = any(isinstance(module, FlyModel) for module in model.modules())
    is_fly = isinstance(model, FlyModel) or (inside and recognise(model).head is not None)
    return _FLY_DEFAULTS.get(rule, {}) if is_fly else {}


def _own(rule: Rule | type[Rule], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that belong to the rule. Another built-in rule's are dropped with a warning."""
    valid = option_names(rule)
    foreign = [name for name in options if name not in valid]
    known = {name for other in RULES.values() for name in option_names(other)}
    if unknown := [name for name in foreign if name not in known]:
        raise ValueError(
            f"unknown option {_listed(unknown)} for the rule {rule.name!r}; "
            f"its options are {_listed(valid) or 'none'}"
        )
    if foreign:
        checks.warn(f"The rule {rule.name!r} has no option {_listed(foreign)}, which is ignored.")
    return {name: value for name, value in options.items() if name in valid}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
