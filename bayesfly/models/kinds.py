"""Which of a network's layers `bayesianize` converts, and why it leaves the others."""

import logging
from collections import defaultdict
from collections.abc import Iterable

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize

from bayesfly.models.conv import BayesianConv2d
from bayesfly.models.drawn import DrawnWeights
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.linear import BayesianLinear
from bayesfly.models.structure import gaussians

Kind = type[nn.Module]
Kinds = str | Kind | Iterable[str | Kind] | None

# Exactly these classes are always converted: to this counterpart, which by default samples so.
USUAL: dict[Kind, tuple[Kind, str]] = {
    nn.Linear: (BayesianLinear, "local"),
    NonDynamicallyQuantizableLinear: (BayesianLinear, "local"),
    nn.Conv2d: (BayesianConv2d, "weights"),
}
_GROUPS: dict[str, tuple[Kind, ...]] = {
    "convolution": (
        *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
        *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    ),
    "embedding": (nn.Embedding, nn.EmbeddingBag),
    "recurrent": (nn.RNNBase, nn.RNNCellBase),
    "attention": (nn.MultiheadAttention,),
}
_GROUPS["all"] = (nn.Linear, *(kind for group in _GROUPS.values() for kind in group))
_log = logging.getLogger("bayesfly")


def further_kinds(kinds: Kinds) -> tuple[Kind, ...]:
    """The classes that ``kinds=`` stands for."""
    if kinds is None:
        return ()
    single = isinstance(kinds, str | type | nn.Module) or not isinstance(kinds, Iterable)
    found: list[Kind] = []
    for kind in [kinds] if single else kinds:  # type: ignore[union-attr]
        if isinstance(kind, str) and kind in _GROUPS:
            found += _GROUPS[kind]
        elif isinstance(kind, type) and issubclass(kind, nn.Module):
            found.append(kind)
        else:
            raise ValueError(
                f"kinds takes classes of layer, such as nn.LSTM, and the names "
                f"{', '.join(map(repr, _GROUPS))}; got {kind!r}"
            )
    return tuple(found)


def choose(
    model: nn.Module, include: str | Iterable[str] | None, kinds: tuple[Kind, ...]
) -> set[nn.Module]:
    """The layers to convert."""
    everywhere = model.named_modules(remove_duplicate=False)
    layers = {name: layer for name, layer in everywhere if not _why_left(layer, kinds)}
    if include is None:
        if not layers and not gaussians(model):
            raise ValueError(
                "the network has no trainable nn.Linear or nn.Conv2d layer to convert, and none "
                f"that kinds= names. Its layers are: {_left(model, kinds) or 'without weights'}"
            )
        return set(layers.values())
    chosen: set[nn.Module] = set()
    for wanted in [include] if isinstance(include, str | int) else include:
        found = {m for name, m in layers.items() if f"{name}.".startswith(f"{wanted}.")}
        if not found:
            raise ValueError(
                f"include names {wanted!r}, which holds no trainable linear or convolutional "
                f"layer, and none that kinds= names. Those are: {', '.join(layers)}"
            )
        chosen |= found
    return chosen


def report(model: nn.Module, kinds: tuple[Kind, ...]) -> None:
    """Log the layers of a converted network that still have plain weights."""
    if left := _left(model, kinds):
        _log.warning("bayesianize left these layers deterministic: %s", left)


def _why_left(layer: nn.Module, kinds: tuple[Kind, ...]) -> str | None:
    own = dict(layer.named_parameters(recurse=False))
    if parametrize.is_parametrized(layer) or any(_is_source(layer, name) for name in own):
        return "weights computed by weight_norm, spectral_norm, prune or the like"
    wanted = type(layer) in USUAL or isinstance(layer, kinds)
    if not wanted or not own or isinstance(layer, DrawnWeights | GaussianParameter):
        return type(layer).__name__
    if type(layer) in USUAL:
        if "weight" not in own or (layer.bias is not None and "bias" not in own):
            return "weights that are not parameters"
        return None if own["weight"].requires_grad else "frozen"
    return None if any(tensor.requires_grad for tensor in own.values()) else "frozen"


def _is_source(layer: nn.Module, name: str) -> bool:
    """Whether one of torch's hooks computes the layer's real weight from this parameter."""
    computed, _, suffix = name.rpartition("_")
    return suffix in ("orig", "v") and computed in vars(layer) and bool(layer._forward_pre_hooks)


def _left(model: nn.Module, kinds: tuple[Kind, ...]) -> str:
    left: dict[str, list[str]] = defaultdict(list)
    for name, layer in model.named_modules():
        plain = list(layer.parameters(recurse=False)) or parametrize.is_parametrized(layer)
        if plain and not isinstance(layer, GaussianParameter | parametrize.ParametrizationList):
            left[_why_left(layer, kinds) or "not included"].append(name or "the network itself")
    return "; ".join(f"{', '.join(names)} ({reason})" for reason, names in left.items())
