"""Describe a network as plain data, and build it again, for the modules that are known here."""

import math
from collections import OrderedDict
from typing import Any

from torch import nn

from bayesfly.models import passes
from bayesfly.models.conv import GEOMETRY, BayesianConv2d
from bayesfly.models.expansion import FlyExpansion
from bayesfly.models.fly import FlyModel
from bayesfly.models.heads.mean_field import MBONHead
from bayesfly.models.linear import BayesianLinear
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
    MBONHead: ("kenyon_cells", "n_classes"),
    FlyModel: (*_WIRING, "n_classes", "head", "prior", "balanced", "compartments"),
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
_CONTAINERS = (nn.Sequential, BayesianMLP, MultiHead, nn.ModuleList, nn.ModuleDict)
_BY_NAME = {kind.__name__: kind for kind in (*_LAYERS, *_CONTAINERS)}


def describe(model: nn.Module) -> Spec | None:
    """None if the model has a class, a hook or a tie that a description cannot bring back."""
    everywhere = list(model.named_parameters(remove_duplicate=False))
    return _describe(model) if len(everywhere) == len(list(model.parameters())) else None


def _describe(module: nn.Module) -> Spec | None:
    kind = type(module)
    hooks = {*module._forward_pre_hooks.values(), *module._forward_hooks.values()}
    if _BY_NAME.get(kind.__name__) is not kind or hooks - {passes.enter, passes.leave}:
        return None
    spec: Spec = {"type": kind.__name__, "one_pass": bool(hooks)}
    if kind in _LAYERS:
        return spec | {"arguments": {name: _argument(module, name) for name in _LAYERS[kind]}}
    children = {
        name: _describe(child) for name, child in module._modules.items() if child is not None
    }
    return None if None in children.values() else spec | {"children": children}


def _argument(module: Any, name: str) -> Any:
    if isinstance(module, FlyModel):
        if name in _WIRING:
            return _argument(module.expansion, name)
        return module.n_classes if name == "n_classes" else module._head_options[name]
    if isinstance(module, MBONHead):
        return module.in_features if name == "kenyon_cells" else module.out_features
    if name in ("bias", "offset"):
        return getattr(module, "bias" if name == "bias" else "offsets") is not None
    return getattr(module, name)


def claimed_elements(spec: Spec) -> int:
    """A lower bound on what the network stores, of the same order as what building it allocates."""
    if "children" in spec:
        return sum(map(claimed_elements, spec["children"].values()))
    given = spec["arguments"]

    def size(*names: str) -> int:
        values = [given.get(name, 0) for name in names]
        flat = [v for value in values for v in (value if isinstance(value, list) else [value])]
        if not all(isinstance(value, int) and value >= 0 for value in flat):
            raise ValueError(f"the sizes {names} must be whole numbers")
        return math.prod(flat)

    readouts = size("compartments") or 1
    return (
        size("in_features", "out_features")
        + size("in_channels", "out_channels", "kernel_size") // (size("groups") or 1)
        + size("num_features") * bool(given.get("affine") or given.get("track_running_stats"))
        + size("kenyon_cells", "synaptic_degree")
        + size("in_features") * ("kenyon_cells" in given)
        + size("kenyon_cells", "n_classes") * readouts
        + size("kenyon_cells", "kenyon_cells") // 2 * (given.get("head") == "full")
    )


def build(spec: Spec) -> nn.Module:
    """The network with fresh weights."""
    kind: Any = _BY_NAME[spec["type"]]
    if kind in _LAYERS:
        given = {name: spec["arguments"][name] for name in _LAYERS[kind]}
        module = kind(**{k: tuple(v) if isinstance(v, list) else v for k, v in given.items()})
    else:
        children = OrderedDict((name, build(child)) for name, child in spec["children"].items())
        module = kind.__new__(kind)
        nn.Module.__init__(module)
        for name, child in children.items():
            module.add_module(name, child)
    if spec["one_pass"]:
        passes.hook(module)
    return module
