"""Turn a user's network into one with Gaussian layers, and back."""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from bayesfly.common import checks
from bayesfly.models import passes
from bayesfly.models.conv import GEOMETRY, BayesianConv2d
from bayesfly.models.gaussian import GaussianParameter, Posterior, gaussians
from bayesfly.models.layer import GaussianLayer
from bayesfly.models.linear import BayesianLinear
from bayesfly.models.stack import Stack, as_stack

_log = logging.getLogger("bayesfly")
_CONVERTIBLE = (nn.Linear, NonDynamicallyQuantizableLinear, nn.Conv2d)
_Layer = TypeVar("_Layer", bound=nn.Module)


def bayesianize(
    module: nn.Module,
    include: str | Iterable[str] | None = None,
    sigma: float | None = None,
    *,
    sampling: str | None = None,
) -> nn.Module:
    """A copy of ``module`` whose ``nn.Linear`` and ``nn.Conv2d`` layers are Gaussian.

    The weights become the means and the prior's means, so forgetting returns to this network. Tied
    weights stay tied. Frozen layers, subclasses and all other layers are left as they are, and
    those with weights are listed on the ``"bayesfly"`` logger.

    Args:
        module: Any network. It is not changed.
        include: Convert only these layers, or those inside these blocks, by their names in
            ``named_modules()``.
        sigma: The initial and the prior standard deviation. By default it is min(0.02, 0.25 /
            sqrt(fan_in)), which costs a trained layer little. A layer that still has torch's
            initial weights, or a network whose BatchNorm has never run, gets 0.7 / sqrt(fan_in).
        sampling: ``"local"`` or ``"weights"`` for all layers, in place of each kind's default.

    >>> network = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> list(gaussians(bayesianize(network)))
    ['0.weight', '0.bias', '2.weight', '2.bias']
    """
    if sigma is not None:
        checks.positive("sigma", sigma)
    if any(nn.parameter.is_lazy(tensor) for tensor in module.parameters()):
        raise ValueError("the network has lazy layers: run one batch through it first")
    model = copy.deepcopy(module)
    chosen = _chosen(model, include)
    counters = [
        m.num_batches_tracked
        for m in model.modules()
        if getattr(m, "num_batches_tracked", None) is not None
    ]
    never_run = bool(counters) and not any(counters)
    made: dict[Tensor, GaussianParameter] = {}

    def gaussian(tensor: nn.Parameter, spread: float) -> GaussianParameter:
        if tensor not in made:
            start = spread if tensor.requires_grad else 1e-12  # a frozen bias adds no noise
            new = GaussianParameter(tensor, start, mu_prior=tensor, sigma_prior=spread)
            new.mu = tensor  # the very tensor, so that a tie to an unconverted layer holds too
            new.sigma.requires_grad_(tensor.requires_grad)
            made[tensor] = new
        return made[tensor]

    def convert(layer: Any) -> nn.Module | None:
        if layer not in chosen:
            return None
        spread = sigma or _default_sigma(layer.weight, never_run)
        kind = BayesianConv2d if isinstance(layer, nn.Conv2d) else BayesianLinear
        new = _twin(layer, kind, seed=0, **({"sampling": sampling} if sampling else {}))
        bias = None if layer.bias is None else gaussian(layer.bias, spread)
        new.posterior = Posterior(gaussian(layer.weight, spread), bias)
        return new.train(layer.training)

    model = _replace(model, convert)
    _report(model)
    if not isinstance(as_stack(model), Stack):
        passes.hook(model)
    return model


def to_deterministic(module: nn.Module) -> nn.Module:
    """A copy of ``module`` whose Gaussian layers are plain ones that hold the means.

    >>> to_deterministic(BayesianLinear(4, 2))
    Linear(in_features=4, out_features=2, bias=True)
    """

    def convert(layer: nn.Module) -> nn.Module | None:
        if not isinstance(layer, GaussianLayer):
            return None
        kind = nn.Conv2d if isinstance(layer, BayesianConv2d) else nn.Linear
        new, posterior = _twin(layer, kind, device="meta"), layer.posterior
        new.weight, new.bias = posterior.weight.mu, getattr(posterior.bias, "mu", None)  # type: ignore[assignment]
        return new.train(layer.training)

    model = _replace(copy.deepcopy(module), convert)
    for leftover in gaussians(model).values():
        leftover.stochastic = False
    for part in model.modules():
        for hooks in (part._forward_pre_hooks, part._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook in (passes.enter, passes.leave)]:
                del hooks[key]
    return model


def _default_sigma(weight: Tensor, never_run: bool) -> float:
    """Wide enough for an untrained layer to learn, or narrow enough to spare a trained one."""
    unit = 1 / math.sqrt(weight[0].numel())  # also the bound of torch's own initialisation
    largest, rms = float(weight.abs().max()), float(weight.square().mean().sqrt())
    # Uniform weights within that bound have an RMS of 0.58 of it. Training soon breaks the bound.
    untrained = never_run or largest == 0 or (largest <= unit and rms > 0.45 * unit)
    return 0.7 * unit if untrained else min(0.02, 0.25 * unit)


def _obstacle(layer: Any) -> str | None:
    if type(layer) not in _CONVERTIBLE or not isinstance(layer.weight, nn.Parameter):
        return type(layer).__name__
    return None if layer.weight.requires_grad else "frozen"


def _chosen(model: nn.Module, include: str | Iterable[str] | None) -> set[nn.Module]:
    layers = {n: m for n, m in model.named_modules(remove_duplicate=False) if not _obstacle(m)}
    if include is None:
        if not layers and not gaussians(model):
            raise ValueError("the network has no trainable nn.Linear or nn.Conv2d layer to convert")
        return set(layers.values())
    chosen: set[nn.Module] = set()
    for wanted in [include] if isinstance(include, str | int) else include:
        found = {m for name, m in layers.items() if f"{name}.".startswith(f"{wanted}.")}
        if not found:
            raise ValueError(
                f"include names {wanted!r}, which holds no trainable linear or convolutional "
                f"layer. Those are: {', '.join(layers)}"
            )
        chosen |= found
    return chosen


def _twin(layer: Any, kind: Callable[..., _Layer], **options: Any) -> _Layer:
    """A layer of another class with the same shape and the same hooks."""
    names = GEOMETRY if hasattr(layer, "kernel_size") else ("in_features", "out_features")
    sizes = {name: getattr(layer, name) for name in names}
    new = kind(**sizes, bias=layer.bias is not None, **options)
    vars(new).update({name: value for name, value in vars(layer).items() if "hook" in name})
    return new


def _replace(model: nn.Module, convert: Callable[[Any], nn.Module | None]) -> nn.Module:
    """Swap layers in place. One that is used in several places stays one."""
    modules = list(model.modules())
    with torch.no_grad():
        swaps = {module: new for module in modules if (new := convert(module)) is not None}
    for parent in modules:
        for name, child in parent._modules.items():
            if child in swaps:
                parent._modules[name] = swaps[child]
    return swaps.get(model, model)


def _report(model: nn.Module) -> None:
    left: dict[str, list[str]] = defaultdict(list)
    for name, layer in model.named_modules():
        if list(layer.parameters(recurse=False)) and not isinstance(layer, GaussianParameter):
            left[_obstacle(layer) or "not included"].append(name or "the network itself")
    if left:
        groups = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in left.items())
        _log.warning("bayesianize left these layers deterministic: %s", groups)
