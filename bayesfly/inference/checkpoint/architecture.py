"""Describe a network as plain data, and build it again, for the modules that are known here."""

import inspect
import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from bayesfly.common import checks
from bayesfly.inference.checkpoint import subclasses
from bayesfly.models import passes
from bayesfly.models.conv import GEOMETRY, BayesianConv2d
from bayesfly.models.expansion import FlyExpansion
from bayesfly.models.fly import FlyModel
from bayesfly.models.heads import registry
from bayesfly.models.heads.base import Head
from bayesfly.models.layer import GaussianLayer
from bayesfly.models.linear import SCALES, BayesianLinear
from bayesfly.models.mlp import BayesianMLP
from bayesfly.models.multihead import MultiHead

Spec = dict[str, Any]

_LINEAR = ("in_features", "out_features", "bias")
_NORM = ("num_features", "eps", "momentum", "affine", "track_running_stats")
_WIRING = ("in_features", "kenyon_cells", "synaptic_degree", "coding_level", "weights", "offset")
# For each layer, the arguments of its constructor.
_LAYERS: dict[type[nn.Module], tuple[str, ...]] = {
    BayesianLinear: (*_LINEAR, "sampling"),
    BayesianConv2d: (*GEOMETRY, "bias", "sampling"),
    FlyExpansion: (*_WIRING, "subtract_kth", "unit_length"),
    nn.Linear: _LINEAR,
    nn.Conv2d: (*GEOMETRY, "bias"),
    nn.BatchNorm1d: _NORM,
    nn.BatchNorm2d: _NORM,
    nn.MaxPool2d: ("kernel_size", "stride", "padding", "dilation", "ceil_mode"),
    nn.AdaptiveAvgPool2d: ("output_size",),
    nn.Flatten: ("start_dim", "end_dim"),
    nn.Dropout: ("p",),
    nn.LeakyReLU: ("negative_slope",),
    nn.GELU: ("approximate",),
    **dict.fromkeys((nn.ReLU, nn.Tanh, nn.Sigmoid, nn.SiLU, nn.Identity), ()),
}
_COME_AND_GO = ("mu_prior", *SCALES)  # tensors that take their shape from a `state_dict`
_CONTAINERS = (nn.Sequential, BayesianMLP, FlyModel, MultiHead, nn.ModuleList, nn.ModuleDict)
_BY_NAME = {kind.__name__: kind for kind in (*_LAYERS, *_CONTAINERS, *registry.HEADS.values())}


def describe(model: nn.Module) -> Spec | None:
    """None if the model has a class, a hook, a tie or a tensor that `build` cannot bring back."""
    everywhere = list(model.named_parameters(remove_duplicate=False))
    spec = _describe(model) if len(everywhere) == len(list(model.parameters())) else None
    return spec if spec and _shapes(build(spec, shapes_only=True)) == _shapes(model) else None


def head_argument(head: registry.Choice, model: nn.Module) -> str | subclasses.Name:
    """An estimator's ``head`` as plain data. `bayesfly.load` has to be able to build its model."""
    if isinstance(head, str):
        return head
    kind = head if isinstance(head, type) else type(head)
    if describe(model) is None:
        raise TypeError(
            f"load could not build {kind.__name__} again. Its constructor's arguments have to be "
            "numbers or text, kept in attributes of the same names. pickle has no such limit"
        )
    return {"module": kind.__module__, "name": kind.__qualname__}


def configuration(model: nn.Module) -> dict[str, dict[str, Any]]:
    """The arguments of each expansion and head, which their tensors alone do not show."""
    parts = ((n, m) for n, m in model.named_modules() if isinstance(m, FlyExpansion | Head))
    return {
        name: {key: value for key, value in _arguments(part).items() if _is_plain(value)}
        for name, part in parts
    }


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float)


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {
        name: tuple(t.shape)
        for name, t in tensors
        if not name.endswith(_COME_AND_GO) and "._matrix." not in name
    }


def _describe(module: nn.Module) -> Spec | None:
    kind = type(module)
    hooks = {*module._forward_pre_hooks.values(), *module._forward_hooks.values()}
    altered = hooks - {passes.enter, passes.leave} or "forward" in vars(module)
    known = _BY_NAME.get(kind.__name__) is kind
    if altered or not (known or _is_rebuilt_by_its_options(module)):
        return None
    spec: Spec = {"type": kind.__name__, "one_pass": bool(hooks)}
    if not known:
        spec["subclass"] = subclasses.describe(kind)
    if kind not in _CONTAINERS:
        spec["arguments"] = _arguments(module)
    if isinstance(module, GaussianLayer):
        return spec | {"sampling": module.sampling}
    children = {name: _describe(c) for name, c in module._modules.items() if c is not None}
    return None if None in children.values() else spec | {"children": children}


def _is_rebuilt_by_its_options(module: nn.Module) -> bool:
    """Whether it is a user's head whose constructor takes just the options that it reports."""
    if not isinstance(module, Head) or module._modules:
        return False
    kind, options = type(module), module.options()
    if [*inspect.signature(kind).parameters][2:] != [*options]:
        return False
    if not all(map(_is_plain, options.values())):
        return False
    found = subclasses.find(Head, subclasses.describe(kind))
    return found is kind and _own_head(kind, **_arguments(module)).options() == options


def _own_head(kind: Any, /, kenyon_cells: int, n_classes: int, **options: Any) -> Head:
    with torch.random.fork_rng(devices=[]):
        return kind(kenyon_cells, n_classes, **options)


def _kind(spec: Spec) -> Any:
    return subclasses.find(Head, spec["subclass"]) if "subclass" in spec else _BY_NAME[spec["type"]]


def _arguments(module: Any) -> dict[str, Any]:
    """From the module as it is now, whatever it was built with."""
    if isinstance(module, Head):
        sizes = {"kenyon_cells": module.in_features, "n_classes": module.out_features}
        return sizes | module.options()
    kind = next(base for base in type(module).__mro__ if base in _LAYERS)
    return {name: _argument(module, name) for name in _LAYERS[kind]}


def _argument(module: Any, name: str) -> Any:
    if name in ("bias", "offset"):
        return getattr(module, "bias" if name == "bias" else "offsets") is not None
    if name == "coding_level":
        cells, active = module.kenyon_cells, module.active_cells
        stated = module.coding_level
        return stated if max(1, round(stated * cells)) == active else active / cells
    return getattr(module, name)


def claimed_elements(spec: Spec) -> int:
    """A lower bound on what the network stores, of the same order as what building it allocates."""
    given, kind = spec.get("arguments", {}), _kind(spec)
    inside = sum(map(claimed_elements, spec.get("children", {}).values()))

    def size(*names: str) -> int:
        values = [given.get(name, 0) for name in names]
        flat = [v for value in values for v in (value if isinstance(value, list) else [value])]
        if not all(isinstance(value, int) and value >= 0 for value in flat):
            raise ValueError(f"the sizes {names} must be whole numbers")
        return math.prod(flat)

    if issubclass(kind, Head):
        size("kenyon_cells", "n_classes")  # refuses what is not a whole number
        return max(inside, kind._stored_numbers(**given))
    return (
        inside
        + size("in_features", "out_features")
        + size("in_channels", "out_channels", "kernel_size") // (size("groups") or 1)
        + size("num_features") * bool(given.get("affine") or given.get("track_running_stats"))
        + size("kenyon_cells", "synaptic_degree")
        + size("in_features") * ("kenyon_cells" in given)
    )


def build(spec: Spec, *, shapes_only: bool = False) -> nn.Module:
    """The network with arbitrary weights. It draws none of torch's random numbers.

    With ``shapes_only``, Gaussian weights take no memory.
    """
    kind = _kind(spec)
    if "subclass" in spec:
        module: Any = _own_head(kind, **spec["arguments"])
    elif kind in _CONTAINERS:
        module = kind.__new__(kind)
        nn.Module.__init__(module)
    else:
        given = {k: tuple(v) if isinstance(v, list) else v for k, v in spec["arguments"].items()}
        takes = inspect.signature(kind).parameters
        with (
            torch.device("meta")
            if shapes_only and issubclass(kind, GaussianLayer)
            else nullcontext()
        ):
            if "seed" in takes:
                module = kind(**given, seed=0)
            else:
                module = nn.utils.skip_init(kind, **given) if "device" in takes else kind(**given)
    if "sampling" in spec:
        module.sampling = checks.one_of("sampling", spec["sampling"], ("local", "weights"))
    for name, child in spec.get("children", {}).items():
        module._modules[name] = build(child, shapes_only=shapes_only)
    if spec["one_pass"]:
        passes.hook(module)
    return module
