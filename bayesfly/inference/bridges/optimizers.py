"""``torch.optim`` optimizers over the Bayesian rules, for users' own training loops."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.inference.engines.weights import Weights
from bayesfly.inference.prepared import calling
from bayesfly.inference.rules.base import forgetting_period
from bayesfly.inference.rules.bayesian import BayesianRule
from bayesfly.inference.rules.catalogue import option_names
from bayesfly.inference.rules.foo_vb import FOOVB
from bayesfly.inference.rules.mesu import MESU
from bayesfly.inference.rules.sgd import SGD
from bayesfly.models.gaussian import GaussianParameter, owners


class _RuleOptimizer(torch.optim.Optimizer):
    _rule: ClassVar[type[BayesianRule]]

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        *,
        reduction: str,
        batch_size: int,
        lr: float = 1.0,
        **options: Any,
    ) -> None:
        self._check_names(options)
        defaults = dataclasses.asdict(self._rule(**options))
        defaults |= {"reduction": reduction, "batch_size": batch_size, "lr": lr}
        self._owners: dict[int, GaussianParameter] = {}
        super().__init__(params.parameters() if isinstance(params, nn.Module) else params, defaults)
        if not self._owners:
            raise ValueError(
                f"{type(self).__name__} needs Gaussian parameters, and got none: "
                "convert the model with models.bayesianize"
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group with options of its own. Its ``params`` may be a module."""
        if isinstance(param_group["params"], nn.Module):
            param_group["params"] = param_group["params"].parameters()
        self._check_names(param_group.keys() - {"params", "name", *self.defaults})
        self._rule_of(self.defaults | param_group)
        super().add_param_group(param_group)
        tensors = param_group["params"]
        found = owners(tensors)
        for gaussian in found.values():
            calling.placement(gaussian)
            if any(t.requires_grad and id(t) not in found for t in (gaussian.mu, gaussian.sigma)):
                self.param_groups.pop()
                raise ValueError("a Gaussian parameter's mu and sigma must be in the same group")
            gaussian.stochastic = True
        self._owners |= found

    @torch.no_grad()
    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, *, batch_size: int | None = None
    ) -> Any:
        """Update every parameter that has a gradient. Those without one do not forget either.

        Args:
            closure: Computes the loss and its gradients, and returns the loss.
            batch_size: This batch's size, if it is not the usual one.
        """
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        groups = self.param_groups
        sums = [t.grad.sum() for group in groups for t in group["params"] if t.grad is not None]
        if not sums:
            return loss
        healthy = torch.stack(sums).sum().isfinite()
        if healthy.is_cpu and not healthy:
            raise ValueError("a gradient holds NaN or an infinity, so nothing was updated")
        for group in groups:
            batch = group["batch_size"] if batch_size is None else batch_size
            self._step_group(group, checks.count("batch_size", batch), healthy)
        return loss

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_kept": list(self._owners.values())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._owners = owners(tensor for group in self.param_groups for tensor in group["params"])

    def _step_group(self, group: dict[str, Any], batch: int, healthy: Tensor) -> None:
        rule, mask = self._rule_of(group), None if healthy.is_cpu else healthy
        factor = group["lr"] * (batch if group["reduction"] == "mean" else 1)
        grads = {t: t.grad.to_dense() * factor for t in group["params"] if t.grad is not None}
        for source in dict.fromkeys(self._owners.get(id(tensor), tensor) for tensor in grads):
            if isinstance(source, Tensor):
                plain = Weights.of("", source, SGD(lr=rule.lr_plain))
                plain.update({source: grads[source] / batch}, {}, batch, mask)
                continue
            weights = Weights.of("", source, rule)
            weights.update(grads, {}, batch, mask)
            state = self.state[weights.leaves[0]]
            state["step"] = state.get("step", 0) + 1
            period = forgetting_period(rule.window)
            if period and state["step"] % period == 0:
                weights.forget(period, mask)

    def _rule_of(self, group: dict[str, Any]) -> BayesianRule:
        checks.one_of("reduction", group["reduction"], ("sum", "mean"))
        checks.count("batch_size", group["batch_size"])
        checks.real("lr", float(group["lr"]), low=0)
        return self._rule(**{name: group[name] for name in option_names(self._rule)})

    def _check_names(self, names: Iterable[str]) -> None:
        for name in names:
            checks.one_of("option", name, option_names(self._rule))


class MESUOptimizer(_RuleOptimizer):
    """`MESU` for your own loop. Backpropagate the negative log-likelihood, with no KL term.

    The model has to be in training mode, so that it samples. Plain parameters take SGD steps.

    Args:
        params: A module, its parameters, or groups of them with their own options.
        reduction: Whether your loss is a ``"sum"`` or a ``"mean"`` over the batch. Each sample is
            one unit of evidence, so this decides how fast sigma shrinks.
        batch_size: Samples a step, over all processes and accumulated batches.
        lr: A factor on all gradients, for schedulers.
        **options: Those of `MESU`.

    >>> from bayesfly.models import BayesianMLP
    >>> model = BayesianMLP([4, 16, 2])
    >>> optimizer = MESUOptimizer(model, reduction="mean", batch_size=8, N=1000)
    >>> nn.functional.cross_entropy(model(torch.ones(8, 4)), torch.zeros(8).long()).backward()
    >>> optimizer.step()
    """

    _rule = MESU


class FOOVBOptimizer(_RuleOptimizer):
    """`FOOVB` for your own loop, with the arguments of `MESUOptimizer` and the rule's options."""

    _rule = FOOVB
