"""A tensor of independent Gaussian weights."""

import weakref
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.models.matrix import MatrixPosterior

_FLAGS_KEY = "_extra_state"  # in a state_dict
_MATRIX = "_matrix"
_alive: "weakref.WeakSet[GaussianParameter]" = weakref.WeakSet()


class GaussianParameter(nn.Module):
    """Independent weights ``w ~ N(mu, sigma^2)`` and the prior that forgetting returns them to.

    Args:
        mu: The means, of any shape. They are copied.
        sigma: The standard deviations: a number, or a tensor that broadcasts to ``mu``.
        mu_prior: The prior's mean: a number, or a tensor of ``mu``'s shape.
        sigma_prior: The prior's standard deviation.

    Attributes:
        stochastic: False once a deterministic rule has trained the means. Draws are then the means.
        converted: Whether `bayesianize` made it, with a sigma that suits the adaptive step.
        temperature: Scales the variance of the noise in training mode. An optimizer sets it.

    >>> weight = GaussianParameter(torch.zeros(2, 3), sigma=0.5)
    >>> weight.sample().shape
    torch.Size([2, 3])
    """

    mu_prior: Tensor
    sigma_prior: Tensor
    _optional_state = (f"{_MATRIX}.",)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        new = super().__new__(cls)  # copies and unpickled ones pass through here too
        _alive.add(new)
        return new

    def __init__(
        self,
        mu: Tensor,
        sigma: Tensor | float,
        *,
        mu_prior: Tensor | float = 0.0,
        sigma_prior: float = 1.0,
    ) -> None:
        super().__init__()
        mu = torch.as_tensor(mu).detach()
        if not mu.is_floating_point():
            mu = mu.float()

        def like_mu(value: Tensor | float) -> Tensor:
            return torch.as_tensor(value, dtype=mu.dtype, device=mu.device).detach()

        def own(value: Tensor) -> Tensor:
            return value.clone(memory_format=torch.contiguous_format)

        spread, centre = like_mu(sigma), like_mu(mu_prior)
        if not mu.is_meta and not bool(((spread > 0) & spread.isfinite()).all()):
            raise ValueError("sigma must be positive and finite everywhere")
        if not mu.is_meta and not bool(mu.isfinite().all() & centre.isfinite().all()):
            raise ValueError("mu and mu_prior must be finite everywhere")
        self.mu = nn.Parameter(own(mu))
        self.sigma = nn.Parameter(own(spread.expand_as(mu)))
        self.register_buffer("mu_prior", own(centre.expand_as(mu) if centre.ndim else centre))
        self.register_buffer("sigma_prior", like_mu(checks.positive("sigma_prior", sigma_prior)))
        self.stochastic, self.converted, self.temperature = True, False, 1.0
        # The covariances that `MatrixMESU` has learned. `sigma` then holds their marginals.
        self._matrix: MatrixPosterior | None = None

    def _set_matrix(self, matrix: MatrixPosterior | None) -> None:
        del self._matrix  # or else torch would keep None among the submodules
        self._matrix = matrix

    @torch.no_grad()
    def _to_mean_field(self) -> None:
        """Keep only the marginals of any matrix posterior, for a rule that trains sigma."""
        self._set_matrix(None)
        if self.converted:  # the adaptive step is a fraction of sigma
            self.sigma.clamp_max_(self.sigma_prior)

    def sample(self, seed: int | None = None) -> Tensor:
        """One draw of the weights, differentiable in ``mu`` and ``sigma``."""
        if not self.stochastic:
            return self.mu
        return self.draw(
            None if seed is None else torch.Generator(self.mu.device).manual_seed(seed)
        )

    def draw(self, generator: torch.Generator | None, scale: float = 1.0) -> Tensor:
        """``mu + scale sigma eps``, with the noise from this generator or from torch's own."""
        mu = self.mu
        noise = torch.randn(mu.shape, generator=generator, dtype=mu.dtype, device=mu.device)
        return torch.addcmul(mu, self.sigma, noise, value=scale)

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        flags = [float(self.stochastic), 1.0] if self.converted else float(self.stochastic)
        state[prefix + _FLAGS_KEY] = torch.tensor(flags)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if (flags := state.pop(prefix + _FLAGS_KEY, None)) is not None:
            stochastic, *converted = flags.reshape(-1).tolist()
            self.stochastic, self.converted = bool(stochastic), any(converted)
        else:
            args[2].append(prefix + _FLAGS_KEY)  # torch's list of missing keys
        prior = state.get(f"{prefix}mu_prior")  # one number, or one a weight
        if (
            prior is not None
            and prior.shape != self.mu_prior.shape
            and prior.shape in ((), self.mu.shape)
        ):
            self.mu_prior = self.mu_prior.new_zeros(prior.shape)
        if f"{prefix}mu" in state:  # a matrix posterior comes and goes with the means
            numbers = state.get(f"{prefix}{_MATRIX}._extra_state")
            with torch.inference_mode(False):
                self._set_matrix(
                    None if numbers is None else MatrixPosterior.blank(self.mu, numbers)
                )
        super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        return f"shape={tuple(self.mu.shape)}"


class Posterior(nn.Module):
    """Where a layer keeps its Gaussians, so that its own ``weight`` and ``bias`` can be tensors."""

    weight: GaussianParameter
    bias: GaussianParameter | None

    def __init__(self, *usual: GaussianParameter | None, **named: GaussianParameter) -> None:
        """From a weight and a bias, or from Gaussians under any names."""
        super().__init__()
        for name, gaussian in (*zip(("weight", "bias"), usual, strict=False), *named.items()):
            setattr(self, name, gaussian)

    def draw(self, generator: torch.Generator | None) -> dict[GaussianParameter, Tensor]:
        """One draw of the Gaussians that the weight's matrix posterior covers."""
        weight, matrix = self.weight, self.weight._matrix
        assert matrix is not None
        noise, columns = matrix.draw(generator), weight.mu[0].numel()
        draws = {weight: weight.mu + noise[:, :columns].reshape(weight.mu.shape)}
        if self.bias is not None and matrix.inputs > columns:
            draws[self.bias] = self.bias.mu + noise[:, columns]
        return draws


def owners(tensors: Iterable[Tensor]) -> dict[int, GaussianParameter]:
    """By id, the Gaussian parameter behind each tensor that is a ``mu`` or a ``sigma``."""
    wanted = set(map(id, tensors))
    return {
        id(t): g
        for g in list(_alive)
        for t in vars(g).get("_parameters", {}).values()
        if id(t) in wanted
    }
