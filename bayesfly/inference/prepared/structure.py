"""Recognise a model by what it computes. This is the only place that does."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from bayesfly.common.inputs import Shape
from bayesfly.models.chain import Chain
from bayesfly.models.expansion import FlyExpansion
from bayesfly.models.heads.base import Head
from bayesfly.models.linear import BayesianLinear
from bayesfly.models.multihead import MultiHead
from bayesfly.models.stack import Stack, as_stack, computes_like, in_order, is_altered


@dataclass(frozen=True)
class Structure:
    """The parts of a model that have fast paths. With none of them, it is a general module.

    Attributes:
        stack: The model, or what follows its front, as linear layers. Else the reason why not.
        expansion: The fly expansion that reads the input, or the front's features.
        head: The head that reads that expansion's code.
        has_front: Whether other code runs before the expansion, and is not trained.
        is_chain: Whether the head is known to read the code as it is, and to have the last word.
    """

    stack: Stack | str
    expansion: FlyExpansion | None = None
    head: Head | None = None
    has_front: bool = False
    is_chain: bool = True

    @property
    def learns_itself(self) -> bool:
        """Whether the head learns in closed form, so that no rule has weights to train."""
        return self.head is not None and not self.head.layers()

    @property
    def widths(self) -> tuple[int, int] | None:
        """Input and output widths of what follows the front, unless it is a general module."""
        if self.expansion is not None and self.head is not None:
            return self.expansion.in_features, self.head.out_features
        if isinstance(self.stack, Stack):
            return self.stack.in_features, self.stack.out_features
        return None


def recognise(model: nn.Module) -> Structure:
    heads, stack = list(_heads(model)), as_stack(model)
    expansions = [module for module in model.modules() if isinstance(module, FlyExpansion)]
    if len(heads) == len(expansions) == 1 and (fly := _fly_circuit(model, expansions[0], heads[0])):
        return fly
    if any(not head.layers() for head in heads):
        raise ValueError(
            "a head that learns in closed form has to be the model's only head, and to read the "
            f"code of its only expansion. This model has {len(heads)} and {len(expansions)}"
        )
    return Structure(stack, stack.expansion if isinstance(stack, Stack) else None)


def own_ends(model: nn.Module, structure: Structure) -> tuple[Chain | None, Chain | None]:
    """The package's own networks that read the rows, and that give the outputs, if any do."""
    if structure.head is not None:
        flies = (m for m in model.modules() if isinstance(m, Chain))
        first = next((fly for fly in flies if fly[0] is structure.expansion), None)
        return first, first if structure.is_chain and structure.head.layers() == [
            structure.head
        ] else None
    return _end(model.body if isinstance(model, MultiHead) else model, 0), _end(model, -1)


def _end(module: nn.Module, side: int) -> Chain | None:
    if isinstance(module, Chain):
        ours = computes_like(module, Chain) and len(module) and type(module[side]) is BayesianLinear
        return module if ours else None
    if not computes_like(module, nn.Sequential):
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
    chain = [m for m in in_order(model) if type(m) is not nn.Identity or is_altered(m)]
    adjacent = chain[-2:] == [expansion, head]
    if adjacent or not head.layers():
        cells, read = expansion.kenyon_cells, head.in_features
        if cells != read:  # the heads' kernels do not check their indices
            raise ValueError(f"the expansion has {cells} cells, but the head reads {read}")
    if not computes_like(expansion, FlyExpansion):
        return None
    is_chain = adjacent and not any(map(is_altered, [expansion, *head.modules()]))
    has_front = not is_chain or any(type(m) is not nn.Flatten or is_altered(m) for m in chain[:-2])
    stack = as_stack(nn.Sequential(expansion, head))
    if head.layers():  # gradients could train the rest of the model too
        one_layer = head.layers() == [head]
        if one_layer and not (is_chain and isinstance(stack, Stack)):
            return None
        if has_front and not _is_frozen(model, head, chain):
            return None
    return Structure(stack, expansion, head, has_front, is_chain)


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
