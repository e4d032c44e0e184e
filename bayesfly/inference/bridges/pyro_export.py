"""Hand a trained model to Pyro, as a model and a guide."""

import copy
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.inference.prepared import calling
from bayesfly.models import passes
from bayesfly.models.gaussian import gaussians
from bayesfly.models.record import record_of


class PyroModel:
    """The prior and the likelihood over a frozen copy of a network.

    Each Gaussian parameter is a site under its name in `gaussians`. The network's result is the
    site ``"output"``, and the targets are the site ``"y"``.
    """

    def __init__(self, network: nn.Module, from_posterior: bool, task: int | str | None) -> None:
        self._network = copy.deepcopy(network).eval().requires_grad_(False)
        self._from_posterior, self._task = from_posterior, task

    def __call__(self, x: Any, y: Tensor | None = None, *, size: int | None = None) -> Tensor:
        """``size`` is that of the whole data set, when ``x`` is only a batch of it."""
        import pyro
        from pyro import distributions
        from pyro.distributions.torch_distribution import TorchDistributionMixin

        draws = {}
        for name, g in gaussians(self._network).items():
            loc, scale = (g.mu, g.sigma) if self._from_posterior else (g.mu_prior, g.sigma_prior)
            prior = distributions.Normal(loc, scale).expand(g.mu.shape).to_event()
            draws[g] = pyro.sample(name, prior).reshape(g.mu.shape)
            g.stochastic = True
        with passes.running(passes.Pass(sample=True, local=False, draws=draws)):
            output = calling.call(self._network, x, self._task)
        pyro.deterministic("output", output)
        found: Any = record_of(self._network).likelihood.distribution(output)
        # Pyro samples from its own subclasses of torch's distributions.
        found.__class__ = type(type(found).__name__, (type(found), TorchDistributionMixin), {})
        likelihood = found.to_event(len(found.batch_shape) - 1)
        y = None if y is None else y.reshape(likelihood.shape())
        with (
            pyro.plate("rows", len(output)),
            pyro.poutine.scale(scale=(size or len(output)) / len(output)),
        ):
            return pyro.sample("y", likelihood, obs=y)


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

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        import pyro
        from pyro.poutine.runtime import effectful

        @effectful(type="param")
        def announce(label: str, value: Any) -> Tensor:
            value.unconstrained = weakref.ref(value)  # what SVI hands to its optimizer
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
