"""Turn a user's network into one with Gaussian layers, and back."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.models import drawn, passes, spread
from bayesfly.models.conv import GEOMETRY, BayesianConv2d
from bayesfly.models.copying import copy_of
from bayesfly.models.gaussian import GaussianParameter, Posterior, gaussians
from bayesfly.models.kinds import USUAL, Kinds, choose, further_kinds, report
from bayesfly.models.layer import GaussianLayer
from bayesfly.models.linear import SCALES, BayesianLinear
from bayesfly.models.stack import Stack, as_stack

_Layer = TypeVar("_Layer", bound=nn.Module)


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
    further = further_kinds(kinds)
    if any(nn.parameter.is_lazy(tensor) for tensor in module.parameters()):
        raise ValueError("the network has lazy layers: run one batch through it first")
    model = copy_of(module)
    chosen = choose(model, include, further)
    fresh = spread.is_fresh(model)
    made: dict[Tensor, GaussianParameter] = {}

    def convert(layer: Any) -> nn.Module | None:
        if layer not in chosen:
            return None
        width = sigma or spread.default_sigma(layer, len(chosen), fresh)
        own = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
        for tensor in own.values():
            if tensor not in made:
                made[tensor] = _gaussian(tensor, width)
        parts = {name: made[tensor] for name, tensor in own.items()}
        if type(layer) not in USUAL:
            drawn.attach(layer, parts)
            return None
        kind = BayesianConv2d if isinstance(layer, nn.Conv2d) else BayesianLinear
        new = _twin(layer, kind, seed=0, **({"sampling": sampling} if sampling else {}))
        new.posterior = Posterior(parts["weight"], parts.get("bias"))
        return new.train(layer.training)

    model = _replace(model, convert)
    report(model, further)
    if not isinstance(as_stack(model), Stack):
        passes.hook(model)
    return model


def to_deterministic(module: nn.Module) -> nn.Module:
    """A copy of ``module`` whose Gaussian layers are plain ones that hold the means.

    >>> to_deterministic(BayesianLinear(4, 2))
    Linear(in_features=4, out_features=2, bias=True)
    """

    def convert(layer: nn.Module) -> nn.Module | None:
        if isinstance(layer, drawn.DrawnWeights):
            drawn.detach(layer)
        if not isinstance(layer, GaussianLayer):
            return None
        kind = nn.Conv2d if isinstance(layer, BayesianConv2d) else nn.Linear
        new, posterior = _twin(layer, kind, device="meta"), layer.posterior
        new.weight, new.bias = posterior.weight.mu, getattr(posterior.bias, "mu", None)  # type: ignore[assignment]
        if isinstance(layer, BayesianLinear) and any(layer._scale(s) is not None for s in SCALES):
            _fold_scales(layer, new)
        return new.train(layer.training)

    model = _replace(copy_of(module), convert)
    for leftover in gaussians(model).values():
        leftover.stochastic = False
    for part in model.modules():
        for hooks in (part._forward_pre_hooks, part._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook in (passes.enter, passes.leave)]:
                del hooks[key]
    return model


def _fold_scales(layer: BayesianLinear, plain: Any) -> None:
    """Give the plain twin the weights and the bias that do the same on unscaled values."""
    weight = plain.weight.double()
    neutral = weight.new_tensor([[0.0], [1.0]])
    (centre, gain), (level, factor) = (
        neutral if (scale := layer._scale(name)) is None else scale.double() for name in SCALES
    )
    bias = (0 if plain.bias is None else plain.bias) - (weight * gain * centre).sum(1)
    plain.bias = nn.Parameter((bias / factor + level).to(plain.weight))
    plain.weight = nn.Parameter((weight * gain / factor[:, None]).to(plain.weight))


def _gaussian(tensor: nn.Parameter, width: float) -> GaussianParameter:
    start = width if tensor.requires_grad else 1e-12  # a frozen bias adds no noise
    new = GaussianParameter(tensor, start, mu_prior=tensor, sigma_prior=width)
    new.mu = tensor  # the very tensor, so that a tie to an unconverted layer holds too
    new.converted = True
    return new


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
