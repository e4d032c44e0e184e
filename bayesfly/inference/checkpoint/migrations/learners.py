"""Bring a learner's part of a checkpoint from format 1 to format 2."""

from typing import Any

from torch import Tensor, nn

Contents = dict[str, Any]


def from_1(contents: Contents, tensors: dict[str, Tensor], model: nn.Module | None) -> None:
    """Likelihoods became objects, and a fly model is now described by its two parts."""
    for training in contents["records"].values():
        name, noise = training["likelihood"], training.pop("noise")
        training["likelihood"] = {"name": name, "own": False, "state": noise}
    contents |= {"likelihood": None, "budget": None, "replay": None, "configuration": {}}
    if contents["architecture"] is not None:
        _split_fly_models(contents["architecture"], "", contents["configuration"])
    for wrapper in ("module", "_orig_mod"):
        inside = all(k.startswith(f"model/{wrapper}.") for k in tensors if k.startswith("model/"))
        if inside and model is not None and wrapper not in model._modules:
            _unwrap(contents, tensors, wrapper)


def _unwrap(contents: Contents, tensors: dict[str, Tensor], wrapper: str) -> None:
    """A model that was inside one of torch's wrappers was stored under the wrapper's names."""
    for key in list(tensors):
        tensors[key.replace(f"/{wrapper}.", "/", 1)] = tensors.pop(key)
    for flag in ("frozen", "evaluating"):
        contents[flag] = [name.partition(".")[2] for name in contents[flag] if name]


def _split_fly_models(spec: Contents, path: str, configuration: Contents) -> None:
    if spec["type"] == "FlyModel":
        given = spec.pop("arguments")
        kind, cells = given.pop("head"), given["kenyon_cells"]
        head = {"kenyon_cells": cells, "n_classes": given.pop("n_classes")}
        prior, balanced = given.pop("prior"), given.pop("balanced")
        del given["compartments"]  # whose readouts are merged later
        if kind != "mean-field":
            name = {"full": "FullHead", "dirichlet": "DirichletHead"}[kind]
            head |= {"prior": prior, "balanced": balanced}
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
