"""The built-in heads by name, and the head that a `FlyModel`'s arguments ask for."""

import inspect
from typing import Any

from bayesfly.common import checks
from bayesfly.models.heads.base import Defaults, Head
from bayesfly.models.heads.compartments import CompartmentHead
from bayesfly.models.heads.dirichlet import DirichletHead
from bayesfly.models.heads.full import FullHead
from bayesfly.models.heads.mean_field import MBONHead

HEADS: dict[str, type[Head]] = {
    "mean-field": MBONHead,
    "full": FullHead,
    "dirichlet": DirichletHead,
}
KINDS = (*HEADS.values(), CompartmentHead)  # all that a checkpoint can build

Choice = str | Head | type[Head]


def resolve(
    choice: Choice, wide: bool, cells: int | None, n_classes: int, **options: Any
) -> tuple[Head, Defaults]:
    """The head, and the defaults that suit it. An option that is None was not given."""
    given = {name: value for name, value in options.items() if value is not None}
    kind = _kind(choice)
    defaults = kind.defaults[1 if wide else 0]
    if isinstance(choice, Head):
        _check_instance(choice, cells, n_classes, given)
        return choice, defaults
    if defaults.prior is not None:
        given.setdefault("prior", defaults.prior)
    if kind is MBONHead:
        given["sigma"] = given.pop("prior")
        kind = CompartmentHead if "compartments" in given else kind
    for name in given:
        if not _takes(kind, name):
            raise ValueError(_needs(name, kind))
    return kind(cells or defaults.cells, n_classes, **given), defaults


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
    if option == "compartments":
        return "compartments need head='mean-field'"
    others = " or ".join(f"head={name!r}" for name, other in HEADS.items() if _takes(other, option))
    given = "balanced=True" if option == "balanced" else f"{option}="
    return f"{given} needs {others}" if kind in KINDS else f"{kind.__name__} takes no {given}"
