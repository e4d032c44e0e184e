"""One layer under a matrix posterior: its rows of evidence, its step and its forgetting."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesfly.inference.backends.binding import window_rows
from bayesfly.inference.backends.matrix import algebra
from bayesfly.inference.rules.matrix_mesu import MatrixMESU
from bayesfly.models.heads.base import Head
from bayesfly.models.layer import GaussianLayer, is_initial_draw
from bayesfly.models.matrix import MatrixPosterior, in_blocks, joined, with_ones
from bayesfly.models.taps import Tap

_FORGETS_A_WINDOW = 16
_REFRESH_ROWS = 8192
_RECENT_ROWS = 2000
_LIGHT_ROW = 0.25  # of the batch's mean weight
_POSITIONS = 128  # about as many of a batch's patches or tokens are learned from


class Call(NamedTuple):
    """A layer's input, and at its output the loss's gradient and a draw of the Fisher."""

    x: Tensor
    grad: Tensor
    fisher: Tensor


class Evidence(NamedTuple):
    """Inputs A and gradients G, a row each, scaled so that A' A is the precision that they add.

    G' A estimates the weights' gradient, unless ``grads`` is None.
    """

    inputs: Tensor
    grads: Tensor | None


class MatrixLayer:
    """It holds nothing that has been learned: that is all on the model."""

    def __init__(self, module: GaussianLayer, rule: MatrixMESU) -> None:
        self.module, self.rule, self.tap = module, rule, Tap()
        self.weight, bias = module.posterior.weight, module.posterior.bias
        self.gaussians = [g for g in (self.weight, bias) if g is not None and g.mu.requires_grad]
        self._columns = self.weight.mu[0].numel()

    @property
    def matrix(self) -> MatrixPosterior:
        """The model's, made when first needed. It starts from what the sigmas have learned."""
        matrix, inputs = self.weight._matrix, self._columns + len(self.gaussians) - 1
        if matrix is None or matrix.inputs != inputs:
            prior, variances = self._prior_variance(), self._joined("sigma").square()
            if self.weight.converted:
                variances = variances * (prior / self.weight.sigma_prior**2)
            elif variances.min() == variances.max():
                variances = torch.full_like(variances, prior)
            start = variances.mean(0).clamp_max(prior)
            matrix = MatrixPosterior(start, len(self.weight.mu), prior)
            self.weight._set_matrix(matrix)
        return matrix

    @torch.no_grad()
    def narrow_initial_means(self) -> None:
        """Give an untrained layer of ours means of variance 1 / fan_in.

        They start wider for MESU's noise. Here the excess would stay, wherever no row corrects it.
        """
        weight = self.weight
        if weight._matrix or weight.converted or weight.sigma.min() != weight.sigma.max():
            return
        if is_initial_draw(weight.mu) and not any(bias.mu.any() for bias in self.gaussians[1:]):
            weight.mu.mul_((weight.mu.square().mean() * self._columns).rsqrt())

    def is_dense(self, outputs: int, samples: int) -> bool:
        """Whether so many numbers at the outputs make at most one row a sample."""
        return self.weight.mu.ndim == 2 and 0 < outputs <= samples * len(self.weight.mu)

    def rows_give_gradient(self, samples: int) -> bool:
        """Whether a tapped pass has met each sample as one vector, and has not read the weights."""
        outputs = sum(output.numel() for output in self.tap.outputs or ())
        return self.is_dense(outputs, samples) and not self.tap.was_read

    def evidence(self, calls: list[Call], samples: int) -> Evidence:
        """Weigh each row by ``h = mean(f * U f)``, and add ``F' F`` to the outputs' Fisher.

        A row that weighs little is kept by chance, and then counts for more. So are the patches
        and tokens, of which there are too many. The precision is the same in expectation.
        """
        matrix, module = self.matrix, self.module
        fishers, root = [module._output_rows(call.fisher) for call in calls], matrix.output_root
        draws = _stacked(fishers)
        one_each = self.is_dense(draws.numel(), samples)
        if one_each:
            weights = (in_blocks(draws.to(root), root) @ root).square_().sum((0, 2))
            share = _LIGHT_ROW / len(draws)
        else:
            weights = torch.linalg.vector_norm(draws, dim=1).to(root).square_()
            share = 1 / max(_POSITIONS, samples)
        kept, counts = _systematic_sample(weights, share)
        blocks = in_blocks(draws.index_select(0, kept) * counts.sqrt(), root)
        matrix.output_fisher.baddbmm_(blocks.mT, blocks)
        scale = torch.linalg.vector_norm(blocks @ root, dim=(0, 2))[:, None]
        scale = (scale / math.sqrt(matrix.outputs)).clamp_min_(1e-18)
        inputs, first = [], 0
        for call, rows in zip(calls, fishers, strict=True):
            own = kept
            if len(calls) > 1:
                own = kept[(kept >= first) & (kept < first + len(rows))] - first
            inputs.append(module._input_rows(call.x, own))
            first += len(rows)
        scaled = with_ones(_stacked(inputs).to(scale), matrix.inputs) * scale
        if not one_each or self.tap.was_read:
            return Evidence(scaled, None)
        grads = _stacked([module._output_rows(call.grad) for call in calls])
        return Evidence(scaled, grads.index_select(0, kept) * (counts / scale))

    def learn(self, evidence: Evidence, grads: dict[Tensor, Tensor], samples: int) -> Tensor:
        """Narrow C, and return the step ``U G' A C`` that is to be taken off the means."""
        matrix, gradient = self.matrix, None
        root = matrix.input_root
        if evidence.grads is None:
            parts = [grads.get(g.mu, torch.zeros_like(g.mu)) for g in self.gaussians]
            gradient = in_blocks(_side_by_side(parts), root)
        rows = in_blocks(evidence.inputs, root)
        own = None if evidence.grads is None else self._times_u(evidence.grads)
        step, trace = algebra.condition(root, rows, own, gradient)
        share = samples / (samples + min(matrix.rows / 4, _RECENT_ROWS))
        matrix.disturbance += share * (matrix.outputs * float(trace) / samples - matrix.disturbance)
        step = joined(step, matrix.inputs)
        return step if own is not None else self._times_u(step.T).T

    def slope(self, step: Tensor, calls: list[Call], grads: dict[Tensor, Tensor]) -> Tensor:
        """The loss's derivative along a step."""
        if self.weight.mu in grads:
            pairs = zip(self.gaussians, self._split(step), strict=True)
            products = [grads[g.mu] * part for g, part in pairs if g.mu in grads]
        else:
            products = [call.grad * self.change_of_outputs(call, step) for call in calls]
        return torch.stack([product.sum(dtype=step.dtype) for product in products]).sum()

    def change_of_outputs(self, call: Call, step: Tensor) -> Tensor:
        weight, *bias = self._split(step.to(call.grad))
        return self.module._map(call.x.to(weight), weight, bias[0] if bias else None)

    def move(self, step: Tensor, factor: Tensor | float = 1.0) -> None:
        """Take ``factor * step`` off the means."""
        for gaussian, part in zip(self.gaussians, self._split(step * factor), strict=True):
            gaussian.mu.sub_(part)

    def pass_time(self, samples: int) -> None:
        """Count a step, and forget if that is due."""
        matrix = self.matrix
        matrix.unforgotten += samples / window_rows(self.rule, samples)
        if matrix.unforgotten * _FORGETS_A_WINDOW >= 1:
            kept, root = math.exp(-min(matrix.unforgotten, 5)), matrix.input_root
            prior = self._joined("mu_prior") if self.rule.mu_prior is None else self.rule.mu_prior
            offsets = in_blocks(self._joined("mu") - prior, root)
            matrix.unforgotten = 0.0
            self.move(
                joined(algebra.forget(root, offsets, kept, self._prior_variance()), matrix.inputs)
            )
            matrix.output_fisher.mul_(kept)
        self.count(samples)

    def count(self, samples: int) -> None:
        """Count rows, and compute U anew if that is due."""
        matrix = self.matrix
        matrix.rows += samples
        if matrix.rows - matrix.refreshed >= min(_REFRESH_ROWS, matrix.refreshed / 2):
            self.refresh_outputs()

    def refresh_outputs(self) -> None:
        matrix = self.matrix
        matrix.output_root.copy_(algebra.output_root(matrix.output_fisher, matrix.outputs))
        matrix.refreshed = matrix.rows

    @torch.no_grad()
    def write_sigmas(self) -> None:
        """Leave each weight's marginal in its sigma, for all that reads one weight at a time."""
        if (matrix := self.weight._matrix) is not None:
            parts = self._split(matrix.marginals().clamp_min_(self.rule.sigma_min))
            for gaussian, part in zip(self.gaussians, parts, strict=False):
                gaussian.sigma.copy_(part)

    def _prior_variance(self) -> float:
        own = float(self.weight.sigma_prior)
        if self.rule.sigma_prior is not None:
            return self.rule.sigma_prior**2
        if self.weight.converted:  # whose own is kept narrow, because MESU trains with its noise
            return (8 * own) ** 2
        return own**2 if own != 1 or isinstance(self.module, Head) else 4 / self._columns

    def _times_u(self, rows: Tensor) -> Tensor:
        root = self.matrix.output_root
        return joined(in_blocks(rows, root) @ root @ root.mT, rows.shape[1])

    def _joined(self, name: str) -> Tensor:
        """An attribute of the weight and the bias, as one matrix."""
        return _side_by_side([getattr(g, name).detach().expand_as(g.mu) for g in self.gaussians])

    def _split(self, matrix: Tensor) -> list[Tensor]:
        """The inverse of `_joined`."""
        weight = matrix[:, : self._columns].reshape(self.weight.mu.shape)
        return [weight, *matrix[:, self._columns :].unbind(1)]


def _systematic_sample(weights: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """The rows to keep, and a column of the numbers of rows that they stand for.

    A row with ``share`` of the total weight is certain to be kept, and a lighter one in proportion.
    The few numbers are handled in NumPy, whose calls cost a fraction of torch's.
    """
    values, start = weights.cpu().double().numpy(), 1 - float(torch.rand((), device=weights.device))
    certain = share * values.sum()
    chances = np.minimum(values / certain, 1) if 0 < certain < math.inf else np.zeros(1)
    ends = chances.cumsum()
    kept = ends.searchsorted(np.arange(start, ends[-1]))
    counts = torch.from_numpy(1 / chances[kept, None]).to(weights)
    return torch.from_numpy(kept).to(weights.device), counts


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.reshape(len(part), -1) for part in parts], 1)


def _stacked(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
