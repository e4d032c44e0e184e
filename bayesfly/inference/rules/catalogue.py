"""The built-in rules by name, and which of them suit a model."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from bayesfly import _checks
from bayesfly.inference.rules.base import Rule
from bayesfly.inference.rules.foo_vb import FOOVB
from bayesfly.inference.rules.mesu import MESU
from bayesfly.inference.rules.sgd import SGD
from bayesfly.models.gaussian import gaussians

RULES: dict[str, type[Rule]] = {rule.name: rule for rule in (MESU, FOOVB, SGD)}


def option_names(rule: Rule | type[Rule]) -> list[str]:
    return [field.name for field in dataclasses.fields(rule) if field.init]


def suitable(model: nn.Module) -> list[str]:
    """The names of the rules that can train this model, its own first."""
    if any(g.mu.requires_grad or g.sigma.requires_grad for g in gaussians(model).values()):
        return list(RULES)
    return [name for name, rule in RULES.items() if not rule.bayesian]


def resolve(rule: str | Rule | None, options: Mapping[str, Any], model: nn.Module) -> Rule:
    """Build the rule that a call asks for, and check that it can train the model."""
    names = suitable(model)
    if isinstance(rule, type) and issubclass(rule, Rule):
        raise TypeError(f"pass an instance of the rule, such as {rule.__name__}(), not its class")
    if isinstance(rule, Rule):
        chosen = dataclasses.replace(rule, **own) if (own := _own(rule, options)) else rule
    else:
        kind = RULES[_checks.one_of("rule", names[0] if rule is None else rule, RULES)]
        chosen = kind(**_own(kind, options))
    if chosen.bayesian and MESU.name not in names:
        raise ValueError(
            f"the rule {chosen.name!r} needs trainable Gaussian layers, and this model has none. "
            f"Convert it with models.bayesianize, or use one of {_listed(names)}"
        )
    return chosen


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
        _checks.warn(f"The rule {rule.name!r} has no option {_listed(foreign)}, which is ignored.")
    return {name: value for name, value in options.items() if name in valid}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
