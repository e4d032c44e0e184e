"""The built-in heads by name, and the head that a `FlyModel`'s arguments ask for."""

import inspect
from typing import Any, NamedTuple

from bayesfly.common import checks
from bayesfly.models.expansion import FlyExpansion
from bayesfly.models.heads.adaptive import AdaptiveHead
from bayesfly.models.heads.base import Head
from bayesfly.models.heads.dirichlet import DirichletHead
from bayesfly.models.heads.full import FullHead
from bayesfly.models.heads.mean_field import MBONHead

HEADS: dict[str, type[Head]] = {
    "mean-field": MBONHead,
    "full": FullHead,
    "dirichlet": DirichletHead,
    "adaptive": AdaptiveHead,
}

Choice = str | Head | type[Head]


class Wiring(NamedTuple):
    """How a head likes its expansion, unless it is told otherwise."""

    cells: int
    coding_level: float
    degree: int
    weights: str


def wiring_for(choice: Choice, wide: bool, cells: int | None) -> Wiring:
    kind = _kind(choice)
    defaults = kind.defaults[1 if wide else 0]
    cells = choice.in_features if isinstance(choice, Head) else cells or defaults.cells
    synapses = (40, "signed") if wide else getattr(kind, "_narrow_synapses", (6, "normal"))
    return Wiring(cells, min(max(defaults.coding_level, 10 / cells), 1), *synapses)


def resolve(
    choice: Choice,
    wide: bool,
    cells: int | None,
    n_classes: int,
    expansion: FlyExpansion,
    **options: Any,
) -> Head:
    """The head that reads this expansion. An option that is None was not given."""
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(choice, Head):
        _check_instance(choice, cells, n_classes, given)
        return choice
    kind = _kind(choice)
    if (prior := kind.defaults[1 if wide else 0].prior) is not None:
        given.setdefault("prior", prior)
    if kind is MBONHead:
        given["sigma"] = given.pop("prior")
    for name in given:
        if not _takes(kind, name):
            raise ValueError(_needs(name, kind))
    sizes = {"inputs": expansion.in_features, "active_cells": expansion.active_cells}
    given |= {name: size for name, size in sizes.items() if _takes(kind, name)}
    return kind(expansion.kenyon_cells, n_classes, **given)


def _kind(choice: Choice) -> type[Head]:
    if isinstance(choice, Head):
        return type(choice)
    if isinstance(choice, type) and issubclass(choice, Head):
        return choice
    return HEADS[checks.one_of("head", choice, HEADS)]


def _check_instance(head: Head, cells: int | None, n_classes: int, given: dict[str, Any]) -> None:
    if given:
        raise ValueError(f"the head is built already: give it {', '.join(given)} yourself")
    if cells not in (None, head.in_features) or n_classes != head.out_features:
        raise ValueError(
            f"the head has {head.in_features} cells and {head.out_features} classes, "
            f"but the model is asked for {cells or head.in_features} and {n_classes}"
        )


def _takes(kind: type[Head], option: str) -> bool:
    return option in inspect.signature(kind).parameters


def _needs(option: str, kind: type[Head]) -> str:
    others = " or ".join(
        f"head={name!r}"
        for name, other in HEADS.items()
        if _takes(other, "sigma" if other is MBONHead and option == "prior" else option)
    )
    given = "balanced=True" if option == "balanced" else f"{option}="
    return (
        f"{given} needs {others}" if kind in HEADS.values() else f"{kind.__name__} takes no {given}"
    )
