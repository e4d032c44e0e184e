"""Hand a trained model to Pyro, as a model and a guide."""

import sys
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from bayesfly.common import checks
from bayesfly.inference.prepared import calling
from bayesfly.inference.prepared.model import prepare
from bayesfly.models import passes
from bayesfly.models.copying import copy_of
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.structure import gaussians
from bayesfly.models.training_state import training_state

_Draws = dict[GaussianParameter, Tensor]


class PyroModel:
    """The prior and the likelihood over a frozen copy of a network.

    Each Gaussian parameter is a site under its name in `gaussians`. The network's result is the
    site ``"output"``, and the targets are the site ``"y"``.
    """

    def __init__(self, network: nn.Module, from_posterior: bool, task: int | str | None) -> None:
        self._network = copy_of(network).eval().requires_grad_(False)
        self._from_posterior, self._task = from_posterior, task

    def __call__(self, x: Any, y: Any = None, *, size: int | None = None) -> Tensor:
        """``size`` is that of the whole data set, when ``x`` is only a batch of it."""
        import pyro
        from pyro import distributions
        from pyro.distributions.torch_distribution import TorchDistributionMixin

        draws = {}
        for name, g in gaussians(self._network).items():
            loc, scale = (g.mu, g.sigma) if self._from_posterior else (g.mu_prior, g.sigma_prior)
            prior = distributions.Normal(loc, scale).expand(g.mu.shape).to_event()
            draws[g] = pyro.sample(name, prior)
            g.stochastic = True
        particles = _particle_shape(draws)
        output = self._outputs(self._tensors(x), draws, particles)
        axis = len(particles)  # that of the rows
        site = output.unsqueeze(axis) if particles else output
        pyro.deterministic("output", site, event_dim=output.ndim - axis)
        found: Any = training_state(self._network).likelihood.distribution(output)
        # Pyro samples from its own subclasses of torch's distributions.
        found.__class__ = type(type(found).__name__, (type(found), TorchDistributionMixin), {})
        likelihood = found.to_event(len(found.batch_shape) - axis - 1)
        if y is not None:
            y = _like(y, output).reshape(likelihood.shape()[axis:])
        rows = output.shape[axis]
        with pyro.plate("rows", rows, dim=-1), pyro.poutine.scale(scale=(size or rows) / rows):
            return pyro.sample("y", likelihood, obs=y)

    def _tensors(self, x: Any) -> calling.Tensors:
        """Tensors pass as they are, with their gradients. The rest is read as `predict` does."""
        if all(isinstance(leaf, Tensor) for leaf in tree_leaves(x)):
            return x
        prepared = prepare(self._network)
        rows = prepared.validator.inputs(x, self._task)
        clean = prepared.validator.clean_inputs(rows.x, rows.columns)
        return calling.to_device(clean, prepared.caller.device, prepared.caller.dtype)

    def _outputs(self, x: calling.Tensors, draws: _Draws, particles: torch.Size) -> Tensor:
        """(*particles, rows, ...). Layers take one set of weights, so each particle is a pass."""
        count, outputs = particles.numel(), []
        flat = {
            g: draw.reshape(-1, *g.mu.shape).expand(count, *g.mu.shape) for g, draw in draws.items()
        }
        for index in range(count):
            own = {g: draw[index] for g, draw in flat.items()}
            with passes.running(passes.Pass(sample=True, local=False, draws=own)):
                outputs.append(calling.call(self._network, tree_map(Tensor.clone, x), self._task))
        return torch.stack(outputs).reshape(*particles, *outputs[0].shape)


def _particle_shape(draws: _Draws) -> torch.Size:
    """The axes that Pyro has put before the weights, less the one that it keeps for the rows."""
    shape = max(
        (draw.shape[: draw.ndim - g.mu.ndim] for g, draw in draws.items()), key=torch.Size.numel
    )
    if shape.numel() == 1 and len(shape) < 2:
        return torch.Size()
    return shape[:-1] if shape[-1] == 1 else shape


def _like(y: Any, output: Tensor) -> Tensor:
    """Targets on the output's device, and if they are floats, in its type."""
    targets = y if isinstance(y, Tensor) else torch.tensor(np.asarray(y))
    return targets.to(output.device, output.dtype if targets.is_floating_point() else None)


class PyroGuide:
    """A mean-field guide that starts at a network's posterior.

    It holds its own parameters. ``SVI`` finds and trains them, but they never enter Pyro's global
    parameter store, so exports cannot collide with each other or with your own parameters.
    """

    def __init__(self, network: nn.Module) -> None:
        self._sites = {
            name: tuple(
                nn.Parameter(value.detach().clone(), g.mu.requires_grad)
                for value in (g.mu, g.sigma.log())
            )
            for name, g in gaussians(network).items()
        }
        weakref.finalize(self, _forget_names, self._sites).atexit = False

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        import pyro
        from pyro.poutine.runtime import effectful

        @effectful(type="param")
        def announce(label: str, value: Any) -> Tensor:
            value.unconstrained = weakref.ref(value)  # what SVI hands to its optimizer
            pyro.get_param_store()._param_to_name[value] = label  # where that looks up its name
            return value

        draws = {}
        for name, pair in self._sites.items():
            loc, log_scale = (
                announce(f"{name}.{part}", value, name=f"{name}.{part}")
                if value.requires_grad
                else value
                for part, value in zip(("mu", "log_sigma"), pair, strict=True)
            )
            draws[name] = pyro.sample(
                name, pyro.distributions.Normal(loc, log_scale.exp()).to_event()
            )
        return draws

    @torch.no_grad()
    def write_to(self, model: nn.Module) -> None:
        """Make this guide the posterior of ``model``, such as after ``SVI`` has trained it."""
        found = gaussians(model)
        if {n: g.mu.shape for n, g in found.items()} != {
            n: p[0].shape for n, p in self._sites.items()
        }:
            raise ValueError("the model's Gaussian parameters differ from the guide's")
        for name, (loc, log_scale) in self._sites.items():
            found[name].mu.copy_(loc)
            found[name].sigma.copy_(log_scale.exp())
            found[name].stochastic = True


def _forget_names(sites: dict[str, tuple[nn.Parameter, ...]]) -> None:
    """Pyro's table of names would keep a guide's parameters alive for good."""
    if pyro := sys.modules.get("pyro"):
        for pair in sites.values():
            for value in pair:
                pyro.get_param_store()._param_to_name.pop(value, None)


class PyroExport(NamedTuple):
    model: PyroModel
    guide: PyroGuide


def to_pyro(
    model: nn.Module, prior: str = "original", *, task: int | str | None = None
) -> PyroExport:
    """A Pyro model ``(x, y=None, size=None)`` and its guide, for Predictive, SVI or NUTS.

    Both are snapshots. Training them leaves ``model`` alone until ``guide.write_to(model)``.

    Args:
        model: A network with Gaussian layers.
        prior: ``"original"`` is each parameter's own prior. ``"posterior"`` is what the network has
            learned so far, as in variational continual learning.
        task: The head of a `MultiHead`.

    >>> from pyro.infer import Predictive
    >>> from bayesfly.models import BayesianMLP
    >>> pyro_model, guide = to_pyro(BayesianMLP([4, 8, 3]))
    >>> Predictive(pyro_model, guide=guide, num_samples=20)(torch.ones(5, 4))["y"].shape
    torch.Size([20, 5])
    """
    if not gaussians(model):
        raise ValueError("to_pyro needs Gaussian layers: convert the model with models.bayesianize")
    from_posterior = checks.one_of("prior", prior, ("original", "posterior")) == "posterior"
    return PyroExport(PyroModel(model, from_posterior, task), PyroGuide(model))
