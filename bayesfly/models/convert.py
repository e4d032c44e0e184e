"""Turn a user's network into one with Gaussian layers, and back.

A layer changes its class and stays the same object, so it keeps its hooks and its attributes, and
whatever refers to it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.models import drawn, passes, spread
from bayesfly.models.conv import BayesianConv2d
from bayesfly.models.copying import copy_of
from bayesfly.models.gaussian import GaussianParameter, Posterior
from bayesfly.models.kinds import USUAL, Kinds, choose, further_kinds, report
from bayesfly.models.layer import SAMPLINGS, GaussianLayer
from bayesfly.models.linear import SCALES, BayesianLinear
from bayesfly.models.stack import Stack
from bayesfly.models.structure import as_stack, gaussians


def bayesianize(
    module: nn.Module,
    include: str | Iterable[str] | None = None,
    sigma: float | None = None,
    *,
    sampling: str | None = None,
    kinds: Kinds = None,
) -> nn.Module:
    """A copy of ``module`` whose ``nn.Linear`` and ``nn.Conv2d`` layers are Gaussian.

    The weights become the means and the prior's means, so forgetting returns to this network. Tied
    weights stay tied. Frozen layers, subclasses and all other layers are left as they are, and
    those with weights are listed on the ``"bayesfly"`` logger. The Bayesian rules train the result
    with their ``adaptive`` step, unless they are told otherwise.

    Args:
        module: Any network. It is not changed.
        include: Convert only these layers, or those inside these blocks, by their names in
            ``named_modules()``.
        sigma: The initial and the prior standard deviation. By default a trained layer gets a
            tenth of its weights' root mean square, up to 0.02, and an untrained one up to 0.25 /
            sqrt(fan_in). Both get less when many layers are converted.
        sampling: ``"local"`` or ``"weights"`` for all linear and 2-D convolutional layers, in
            place of each kind's default. Further kinds always draw their weights.
        kinds: Further kinds of layer to convert, with their subclasses: ``"convolution"``,
            ``"embedding"``, ``"recurrent"``, ``"attention"``, ``"all"`` of these, or any classes
            of layer, your own included.

    >>> network = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> list(gaussians(bayesianize(network)))
    ['0.weight', '0.bias', '2.weight', '2.bias']
    >>> list(gaussians(bayesianize(nn.GRU(4, 8, bias=False), kinds=[nn.GRU])))
    ['weight_ih_l0', 'weight_hh_l0']
    """
    if sigma is not None:
        checks.positive("sigma", sigma)
    if sampling is not None:
        checks.one_of("sampling", sampling, SAMPLINGS)
    further = further_kinds(kinds)
    if any(nn.parameter.is_lazy(tensor) for tensor in module.parameters()):
        raise ValueError("the network has lazy layers: run one batch through it first")
    model = copy_of(module)
    chosen = choose(model, include, further)
    fresh = spread.is_fresh(model)
    made: dict[Tensor, GaussianParameter] = {}
    for layer in [layer for layer in model.modules() if layer in chosen]:
        width = sigma or spread.default_sigma(layer, len(chosen), fresh)
        own = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
        if type(layer) in USUAL:
            own = {name: own[name] for name in ("weight", "bias") if name in own}
        made |= {tensor: _gaussian(tensor, width) for tensor in own.values() if tensor not in made}
        _make_gaussian(layer, {name: made[tensor] for name, tensor in own.items()}, sampling)
    report(model, further)
    if not isinstance(as_stack(model), Stack):
        passes.hook(model)
    return model


def to_deterministic(module: nn.Module) -> nn.Module:
    """A copy of ``module`` whose Gaussian layers are plain ones that hold the means.

    >>> to_deterministic(BayesianLinear(4, 2))
    Linear(in_features=4, out_features=2, bias=True)
    """
    model = copy_of(module)
    for layer in list(model.modules()):
        if isinstance(layer, GaussianLayer | drawn.DrawnWeights):
            _make_plain(layer)
    for leftover in gaussians(model).values():
        leftover.stochastic = False
    for part in model.modules():
        for hooks in (part._forward_pre_hooks, part._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook in (passes.enter, passes.leave)]:
                del hooks[key]
    return model


def _make_gaussian(layer: Any, parts: dict[str, Any], sampling: str | None) -> None:
    """Put Gaussians in the place of the layer's parameters of the same names."""
    for name in ("posterior", "sampling", *SCALES) if type(layer) in USUAL else ("posterior",):
        if hasattr(layer, name):
            raise ValueError(
                f"cannot convert {type(layer).__name__}: it has an attribute named {name!r}, "
                "which its Gaussian counterpart needs"
            )
    if type(layer) in USUAL:
        kind, default = USUAL[type(layer)]
        layer.sampling, parts = sampling or default, parts | {"bias": parts.get("bias")}
    else:
        kind = drawn.class_for(layer.__class__)
        passes.hook(layer)  # so that it samples when it is called by itself
    for name in parts:
        layer._parameters.pop(name, None)
    layer.posterior, layer.__class__ = Posterior(**parts).train(layer.training), kind


def _make_plain(layer: Any) -> None:
    """Give the layer torch's class back, and the means as its parameters."""
    scales = []
    if isinstance(layer, GaussianLayer):
        scales = [layer._buffers.pop(name, None) for name in SCALES]
        if type(layer) not in (BayesianLinear, BayesianConv2d):
            layer._buffers.clear()  # a head's calibration
        del layer.sampling
        plain: Any = nn.Conv2d if isinstance(layer, BayesianConv2d) else nn.Linear
    else:
        plain = layer.plain_class
    layer.__class__ = plain
    posterior = layer._modules.pop("posterior")
    for name, gaussian in posterior._modules.items():
        setattr(layer, name, gaussian.mu)
    if "bias" in vars(posterior):  # where a module keeps an attribute that is None
        layer.register_parameter("bias", None)
    if any(scale is not None for scale in scales):
        _fold_scales(layer, scales)


@torch.no_grad()
def _fold_scales(plain: Any, scales: list[Tensor | None]) -> None:
    """Give a linear layer the weights and the bias that do the same on unscaled values."""
    weight = plain.weight.double()
    neutral = weight.new_tensor([[0.0], [1.0]])
    (centre, gain), (level, factor) = (neutral if s is None else s.double() for s in scales)
    bias = (0 if plain.bias is None else plain.bias) - (weight * gain * centre).sum(1)
    plain.bias = nn.Parameter((bias / factor + level).to(plain.weight))
    plain.weight = nn.Parameter((weight * gain / factor[:, None]).to(plain.weight))


def _gaussian(tensor: nn.Parameter, width: float) -> GaussianParameter:
    start = width if tensor.requires_grad else 1e-12  # a frozen bias adds no noise
    new = GaussianParameter(tensor, start, mu_prior=tensor, sigma_prior=width)
    new.mu = tensor  # the very tensor, so that a tie to an unconverted layer holds too
    new.converted = True
    return new
