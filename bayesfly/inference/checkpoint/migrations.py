"""Bring the contents of an older checkpoint up to the present format."""

from typing import Any

from torch import Tensor

from bayesfly.inference.checkpoint import table_migrations

Contents = dict[str, Any]


def upgrade(contents: Contents, tensors: dict[str, Tensor], version: int) -> Contents:
    """The tensors are changed in place."""
    for step in (_from_1,)[version - 1 :]:
        step(contents)
    if contents["kind"] == "estimator" and version < 3:
        table_migrations.upgrade(contents["estimator"], tensors, version)
    return contents


def _from_1(contents: Contents) -> None:
    """Likelihoods became objects, and a fly model is now described by its two parts."""
    for record in contents["records"].values():
        name, noise = record["likelihood"], record.pop("noise")
        record["likelihood"] = {"name": name, "own": False, "state": noise}
    contents |= {"likelihood": None, "budget": None, "configuration": {}}
    if contents["architecture"] is not None:
        _split_fly_models(contents["architecture"], "", contents["configuration"])


def _split_fly_models(spec: Contents, path: str, configuration: Contents) -> None:
    if spec["type"] == "FlyModel":
        given = spec.pop("arguments")
        kind, cells = given.pop("head"), given["kenyon_cells"]
        head = {"kenyon_cells": cells, "n_classes": given.pop("n_classes")}
        prior, balanced, compartments = (
            given.pop(k) for k in ("prior", "balanced", "compartments")
        )
        if kind != "mean-field":
            name = {"full": "FullHead", "dirichlet": "DirichletHead"}[kind]
            head |= {"prior": prior, "balanced": balanced}
        elif compartments > 1:
            name, head = "CompartmentHead", head | {"compartments": compartments, "sigma": prior}
        else:
            name, head = "MBONHead", head | {"sigma": prior}
        wiring = given | {"subtract_kth": True, "unit_length": True}
        spec["children"] = {
            "expansion": {"type": "FlyExpansion", "one_pass": False, "arguments": wiring},
            "head": {"type": name, "one_pass": False, "arguments": head},
        }
    elif spec["type"] == "FlyExpansion" or spec["type"].endswith("Head"):
        configuration[path] = spec.get("arguments", {})
    for name, child in spec.get("children", {}).items():
        _split_fly_models(child, f"{path}.{name}".lstrip("."), configuration)
