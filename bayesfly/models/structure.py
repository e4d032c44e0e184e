"""Recognise what a model consists of, and what it computes. This is the only place that does."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from bayesfly.common.batch import Shape
from bayesfly.models.chain import Chain
from bayesfly.models.expansion import FlyExpansion
from bayesfly.models.gaussian import GaussianParameter, Posterior
from bayesfly.models.heads.base import Head
from bayesfly.models.linear import BayesianLinear
from bayesfly.models.multihead import MultiHead
from bayesfly.models.stack import Dense, Stack

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


@dataclass(frozen=True)
class Structure:
    """The parts of a model that have fast paths. With none of them, it is a general module.

    Attributes:
        stack: The model, or what follows its frozen encoder, as linear layers. Else why it is not.
        widths: The input and output widths of that part, unless it is a general module.
        expansion: The fly expansion that reads the input, or the frozen encoder's features.
        head: The head that reads that expansion's code.
        closed_form: Whether that head learns by itself, so that no rule has weights to train.
        has_encoder: Whether other code runs before the expansion, and is not trained.
        is_chain: Whether the head is known to read the code as it is, and to have the last word.
    """

    stack: Stack | str
    widths: tuple[int, int] | None = None
    expansion: FlyExpansion | None = None
    head: Head | None = None
    closed_form: bool = False
    has_encoder: bool = False
    is_chain: bool = True


def gaussians(model: nn.Module) -> dict[str, GaussianParameter]:
    """Every Gaussian parameter of ``model`` by name. Tied ones appear once.

    >>> from bayesfly.models import BayesianMLP
    >>> list(gaussians(BayesianMLP([4, 8, 2])))
    ['0.weight', '2.weight']
    """
    modules = dict(model.named_modules())
    found = {}
    for path, module in modules.items():
        if isinstance(module, GaussianParameter):
            parts = path.split(".")
            if len(parts) > 1 and isinstance(modules[".".join(parts[:-1])], Posterior):
                del parts[-2]
            found[".".join(parts)] = module
    return found


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside ``DistributedDataParallel``, ``DataParallel`` or ``torch.compile``."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, got {type(model).__name__}")
    inner = model.module if isinstance(model, _WRAPPERS) else model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and float type of a model. Half precision is refused."""
    modules = list(model.modules())
    tables = [module._parameters for module in modules] + [module._buffers for module in modules]
    floats = [
        t for table in tables for t in table.values() if t is not None and t.is_floating_point()
    ]
    for tensor in floats:
        if tensor.dtype.itemsize < 4:
            raise ValueError(
                f"the model has {tensor.dtype} weights. Half precision rounds away the small steps "
                "of online learning, and sigma^2 underflows in it: call model.float() first"
            )
    return (floats[0].device, floats[0].dtype) if floats else (torch.device("cpu"), torch.float32)


def recognise(model: nn.Module) -> Structure:
    heads, stack = list(_heads(model)), as_stack(model)
    expansions = [module for module in model.modules() if isinstance(module, FlyExpansion)]
    if len(heads) == len(expansions) == 1 and (fly := _fly_circuit(model, expansions[0], heads[0])):
        return fly
    if any(head._closed_form for head in heads):
        raise ValueError(
            "a head that learns in closed form has to be the model's only head, and to read the "
            f"code of its only expansion. This model has {len(heads)} and {len(expansions)}"
        )
    if isinstance(stack, str):
        return Structure(stack)
    first, last = stack.expansion or stack.layers[0].module, stack.layers[-1].module
    return Structure(stack, (first.in_features, last.out_features), stack.expansion)


def scaled_layers(model: nn.Module, structure: Structure) -> dict[str, tuple[Chain, nn.Module]]:
    """The package's own networks that read the "inputs" and give the "targets", with that layer."""
    if structure.head is None:
        first, last = (
            _end(model.body if isinstance(model, MultiHead) else model, 0),
            _end(model, -1),
        )
    else:
        flies = (m for m in model.modules() if isinstance(m, Chain))
        first = next((fly for fly in flies if next(iter(fly)) is structure.expansion), None)
        last = first if structure.is_chain and not structure.closed_form else None
    ends = ("inputs", first, 0), ("targets", last, -1)
    return {name: (chain, [*chain][side]) for name, chain, side in ends if chain is not None}


def _end(module: nn.Module, side: int) -> Chain | None:
    if isinstance(module, Chain):
        ours = (
            _computes_like(module, Chain)
            and len(module)
            and type([*module][side]) is BayesianLinear
        )
        return module if ours else None
    if not _computes_like(module, nn.Sequential):
        return None
    parts = [part for part in module.children() if type(part) not in (nn.Flatten, nn.Identity)]
    return _end(parts[side], side) if parts else None


def last_layers_axis(model: nn.Module, outputs: Shape) -> int | None:
    """Whether an output with positions has the last layer's units first (1) or last (-1)."""
    layers = [
        m for m in model.modules() if hasattr(m, "out_features") or hasattr(m, "out_channels")
    ]
    if not layers:
        return None
    convolves = hasattr(layers[-1], "out_channels")
    units = getattr(layers[-1], "out_channels" if convolves else "out_features")
    sizes = {1: outputs[0], -1: outputs[-1]}
    return next(
        (axis for axis in ((1, -1) if convolves else (-1, 1)) if sizes[axis] == units), None
    )


def _heads(module: nn.Module) -> Iterator[Head]:
    """The outermost ones: a head may be made of others."""
    if isinstance(module, Head):
        yield module
    else:
        for child in module.children():
            yield from _heads(child)


def _fly_circuit(model: nn.Module, expansion: FlyExpansion, head: Head) -> Structure | None:
    chain = [m for m in _in_order(model) if type(m) is not nn.Identity or _is_altered(m)]
    adjacent = chain[-2:] == [expansion, head]
    if adjacent or head._closed_form:
        cells, read = expansion.kenyon_cells, head.in_features
        if cells != read:  # the heads' kernels do not check their indices
            raise ValueError(f"the expansion has {cells} cells, but the head reads {read}")
    if not _computes_like(expansion, FlyExpansion):
        return None
    is_chain = adjacent and not any(map(_is_altered, [expansion, *head.modules()]))
    has_encoder = not is_chain or any(
        type(m) is not nn.Flatten or _is_altered(m) for m in chain[:-2]
    )
    stack = as_stack(nn.Sequential(expansion, head))
    if not head._closed_form:  # gradients could train the rest of the model too
        if not (is_chain and isinstance(stack, Stack)):
            return None
        if has_encoder and not _is_frozen(model, head, chain):
            return None
    widths = expansion.in_features, head.out_features
    return Structure(stack, widths, expansion, head, head._closed_form, has_encoder, is_chain)


def _is_frozen(model: nn.Module, head: Head, chain: list[nn.Module]) -> bool:
    """Whether nothing outside the head learns, or has been put there to add noise in training."""
    own = set(head.parameters())
    if any(p.requires_grad and p not in own for p in model.parameters()):
        return False
    for module in chain:
        gathers = getattr(module, "track_running_stats", False) and not module.affine
        if gathers or isinstance(module, _DropoutNd):
            return False
    return True


def as_stack(model: nn.Module) -> Stack | str:
    """The model as a `Stack`, or the reason why it is not one."""
    if any(map(_is_altered, model.modules())):
        return "the model has forward hooks"
    expansion = None
    layers: list[Dense] = []
    for module in _in_order(model):
        if _computes_like(module, BayesianLinear) or type(module) is nn.Linear:
            assert isinstance(module, BayesianLinear | nn.Linear)
            owner = module.posterior if isinstance(module, BayesianLinear) else module
            layers.append(Dense(module, [w for w in (owner.weight, owner.bias) if w is not None]))
        elif type(module) is nn.ReLU and layers:
            layers[-1] = replace(layers[-1], relu=True)
        elif _computes_like(module, FlyExpansion) and not layers and expansion is None:
            assert isinstance(module, FlyExpansion)
            expansion = module
        elif type(module) is nn.Flatten and not layers and expansion is None:
            continue
        elif type(module) is not nn.Identity:
            return f"{type(module).__name__} is not a linear layer, a ReLU or a leading expansion"
    if not layers:
        return "the model has no linear layer"
    inner = [layer.module._buffers.get("input_scale") for layer in layers[expansion is None :]]
    inner += [
        d.module._buffers.get("output_scale") for d in layers if d is not layers[-1] or d.relu
    ]
    if any(scale is not None for scale in inner):
        return "an inner layer has a scale of its own"
    weights = [id(weight) for layer in layers for weight in layer.weights]
    if len(set(weights)) < len(weights):
        return "some layers share their weights"
    width = expansion.kenyon_cells if expansion else layers[0].module.in_features
    for layer in layers:
        if layer.module.in_features != width:
            return f"a layer of {layer.module.in_features} inputs follows one of {width} outputs"
        shape = layer.module.out_features, width
        for weight, wanted in zip(layer.weights, (shape, shape[:1]), strict=False):
            parts = (weight.mu, weight.sigma) if isinstance(weight, GaussianParameter) else [weight]
            if any(part.shape != wanted for part in parts):
                return "a layer's weights do not have the shape that it declares"
        width = layer.module.out_features
    local = all(getattr(layer.module, "sampling", "local") == "local" for layer in layers)
    return Stack(expansion, tuple(layers), local)


def _is_altered(module: nn.Module) -> bool:
    """Whether a hook, or a ``forward`` of the instance's own, may change what it computes."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


def _computes_like(module: nn.Module, kind: type[nn.Module]) -> bool:
    return isinstance(module, kind) and type(module).forward is kind.forward


def _in_order(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that a plain chain calls one after another, however it is nested."""
    plain = _computes_like(module, nn.Sequential) or _computes_like(module, Chain)
    if plain and not _is_altered(module):
        assert isinstance(module, nn.Sequential)
        for child in module:
            yield from _in_order(child)
    else:
        yield module
