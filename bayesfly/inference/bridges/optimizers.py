"""``torch.optim`` optimizers over the Bayesian rules, for users' own training loops."""

import dataclasses
import difflib
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.inference.backends.binding import Weights, forgetting_period
from bayesfly.inference.backends.matrix import network
from bayesfly.inference.backends.matrix.layer import Call
from bayesfly.inference.checkpoint import migrations
from bayesfly.inference.rules.adaptive import PlainStep
from bayesfly.inference.rules.base import Rule
from bayesfly.inference.rules.bayesian import BayesianRule
from bayesfly.inference.rules.foo_vb import FOOVB
from bayesfly.inference.rules.matrix_mesu import MatrixMESU
from bayesfly.inference.rules.mesu import MESU
from bayesfly.inference.rules.registry import option_names
from bayesfly.inference.rules.sgd import SGD
from bayesfly.models.gaussian import GaussianParameter, owners
from bayesfly.models.structure import placement
from bayesfly.models.taps import set_tap

# Options of torch's optimizers that a group may not carry, since they would do nothing here.
_FOREIGN = ("weight_decay", "momentum", "maximize")


class _RuleOptimizer(torch.optim.Optimizer):
    """Every parameter has its ``step`` in ``state``. A Gaussian's moments are kept with its mu."""

    _rule: ClassVar[type[BayesianRule]]

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        *,
        reduction: str,
        batch_size: int,
        lr: float | Tensor = 1.0,
        **options: Any,
    ) -> None:
        for name in options.keys() - {"betas"}:
            checks.one_of("option", name, option_names(self._rule))
        defaults = _with_betas(dataclasses.asdict(self._rule()) | options, (0, 0))
        defaults |= {"reduction": reduction, "batch_size": batch_size, "lr": lr}
        self._owners: dict[int, GaussianParameter] = {}
        self._plain_rules: dict[BayesianRule, Rule] = {}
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
        self._check_keys(param_group)
        param_group = _with_betas(param_group, self.defaults["betas"])
        rule = self._rule_of(self.defaults | param_group)
        super().add_param_group(param_group)
        found = owners(param_group["params"])
        try:
            for gaussian in found.values():
                placement(gaussian)
                if any(t.requires_grad and id(t) not in found for t in gaussian.parameters()):
                    raise ValueError(
                        "a Gaussian parameter's mu and sigma must be in the same group"
                    )
        except ValueError:
            self.param_groups.pop()
            raise
        for gaussian in found.values():
            gaussian.stochastic, gaussian.temperature = True, rule.temperature
            if gaussian._matrix and not rule._has_matrices:
                gaussian._to_mean_field()
        self._owners |= found
        self._plain_rules.clear()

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
        if sums and not torch.stack([s.to(sums[0].device) for s in sums]).sum().isfinite():
            raise ValueError("a gradient holds NaN or an infinity, so nothing was updated")
        rules = [self._rule_of(group) for group in groups]  # all are checked before any steps
        for group, rule in zip(groups, rules, strict=True):
            batch = group["batch_size"] if batch_size is None else batch_size
            self._step_group(group, rule, checks.count("batch_size", batch))
        return loss

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_kept": list(self._owners.values())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._owners = owners(tensor for group in self.param_groups for tensor in group["params"])
        self._plain_rules = {}
        for group in (self.defaults, *self.param_groups):
            migrations.upgrade_optimizer_group(group)
        for group in self.param_groups:
            for gaussian in owners(group["params"]).values():
                gaussian.temperature = group["temperature"]

    def _step_group(self, group: dict[str, Any], rule: BayesianRule, batch: int) -> None:
        lr, plain_rule = float(group["lr"]), self._plain_rule(rule)
        to_sum = batch if group["reduction"] == "mean" else 1
        if rule.adaptive:  # this step does not grow with the gradient, so lr has to scale it
            rule = dataclasses.replace(rule, lr_mu=lr * rule.lr_mu, lr_sigma=lr * rule.lr_sigma)
        if lr != 1:
            rate = "lr" if isinstance(plain_rule, SGD) else "lr_mu"
            plain_rule = dataclasses.replace(plain_rule, **{rate: lr * getattr(plain_rule, rate)})
        tensors = self._elementwise(group)
        for tensor in tensors:
            self.state[tensor]["step"] = torch.as_tensor(self.state[tensor].get("step", 0)) + 1
        period = forgetting_period(rule.window)
        for source in dict.fromkeys(self._owners.get(id(tensor), tensor) for tensor in tensors):
            if isinstance(source, Tensor):
                self._update(Weights.of("", source, plain_rule), to_sum / batch, batch)
                continue
            source.temperature = rule.temperature
            weights = Weights.of("", source, rule)
            self._update(weights, to_sum * (1 if rule.adaptive else lr), batch)
            if period and lr and self.state[weights.leaves[0]].get("step", 0) % period == 0:
                weights.forget(period)

    def _elementwise(self, group: dict[str, Any]) -> list[Tensor]:
        """The tensors that the rule's own `update` is to train in this step."""
        return [tensor for tensor in group["params"] if tensor.grad is not None]

    def _update(self, weights: Weights, factor: float, batch: int) -> None:
        """One step on the gradients times ``factor``, with the rule's slots in ``state``."""
        state, slots = self.state[weights.leaves[0]], weights.rule.slots
        if any(slot not in state for slot in slots):
            state |= weights.start({})
        weights.slots |= {slot: state[slot] for slot in slots}
        grads = {t: t.grad.to_dense() for t in weights.differentiated if t.grad is not None}
        weights.update(grads, {}, batch, factor=factor)

    def _rule_of(self, group: dict[str, Any]) -> BayesianRule:
        checks.one_of("reduction", group["reduction"], ("sum", "mean"))
        checks.count("batch_size", group["batch_size"])
        checks.real("lr", float(group["lr"]), low=0)
        beta1, beta2 = group["betas"]
        given: dict[str, Any] = group | {"beta1": beta1, "beta2": beta2}
        rule = self._rule(**{name: given[name] for name in option_names(self._rule)})
        return rule._suited_to(self._owners.values())

    def _plain_rule(self, rule: BayesianRule) -> Rule:
        """Its scales are read off all the weights, so they are kept from step to step."""
        key = dataclasses.replace(rule, beta1=0, beta2=0, temperature=1)  # schedulers move these
        if key not in self._plain_rules:
            tensors = [tensor for group in self.param_groups for tensor in group["params"]]
            plain = [t for t in tensors if t.requires_grad and id(t) not in self._owners]
            self._plain_rules[key] = rule._for_plain(dict.fromkeys(self._owners.values()), plain)
        found = self._plain_rules[key]
        if isinstance(found, PlainStep):
            return dataclasses.replace(found, beta1=rule.beta1, beta2=rule.beta2)
        return found

    def _check_keys(self, group: dict[str, Any]) -> None:
        """A group may carry labels of the user's own, as in torch, but no misspelt option."""
        names = option_names(self._rule)
        for key in group.keys() - {"params", *names, *self.defaults}:
            misspelt = difflib.get_close_matches(str(key), names, cutoff=0.8)
            if misspelt or (key in _FOREIGN and group[key]):
                checks.one_of("option", key, names)


def _with_betas(options: dict[str, Any], usual: tuple[float, float]) -> dict[str, Any]:
    """Put ``beta1`` and ``beta2`` under ``betas``, where torch's schedulers look for them."""
    pair = options.pop("beta1", usual[0]), options.pop("beta2", usual[1])
    options.setdefault("betas", pair)
    return options


class MESUOptimizer(_RuleOptimizer):
    """`MESU` for your own loop. Backpropagate the negative log-likelihood, with no KL term.

    The model has to be in training mode, so that it samples. Plain parameters are trained too.

    Args:
        params: A module, its parameters, named or not, or groups of them with their own options.
        reduction: Whether your loss is a ``"sum"`` or a ``"mean"`` over the batch. Each sample is
            one unit of evidence, so this decides how fast sigma shrinks.
        batch_size: Samples a step, over all processes and accumulated batches.
        lr: A factor on all steps, for schedulers. At 0 nothing changes.
        **options: Those of `MESU`.

    >>> from bayesfly.models import BayesianMLP
    >>> model = BayesianMLP([4, 16, 2])
    >>> optimizer = MESUOptimizer(model, reduction="mean", batch_size=8, N=1000)
    >>> nn.functional.cross_entropy(model(torch.ones(8, 4)), torch.zeros(8).long()).backward()
    >>> optimizer.step()
    """

    _rule = MESU


class MatrixMESUOptimizer(_RuleOptimizer):
    """`MatrixMESU` for your own loop, with the arguments of `MESUOptimizer` and the rule's options.

    It takes a whole module, since it has to see what goes into each layer. While it lives, a pass
    that tracks gradients uses those layers' means. The gradients at their outputs stand in for the
    Fisher, so do not scale the loss. It runs in one process.

    >>> from bayesfly.models import BayesianMLP
    >>> model = BayesianMLP([4, 16, 2])
    >>> optimizer = MatrixMESUOptimizer(model, reduction="mean", batch_size=8)
    >>> nn.functional.cross_entropy(model(torch.ones(8, 4)), torch.zeros(8).long()).backward()
    >>> optimizer.step()
    """

    _rule = MatrixMESU

    def __init__(
        self,
        params: nn.Module,
        *,
        reduction: str,
        batch_size: int,
        lr: float | Tensor = 1.0,
        **options: Any,
    ) -> None:
        if not isinstance(params, nn.Module):
            raise TypeError("MatrixMESUOptimizer takes the module itself, not its parameters")
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            raise ValueError(
                "MatrixMESUOptimizer runs in one process: use MESUOptimizer in several"
            )
        super().__init__(params, reduction=reduction, batch_size=batch_size, lr=lr, **options)
        self._tap(params)
        for layer in self._layers:
            layer.narrow_initial_means()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_module": self._module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._tap(self._module)

    def _tap(self, module: nn.Module) -> None:
        self._module, self._layers = module, network.matrix_layers(module, MatrixMESU())
        for layer in self._layers:
            set_tap(layer.module, layer.tap)

    def _step_group(self, group: dict[str, Any], rule: BayesianRule, batch: int) -> None:
        if group is self.param_groups[0]:
            assert isinstance(rule, MatrixMESU)
            to_sum, calls = batch if group["reduction"] == "mean" else 1, {}
            for layer in self._layers:
                if layer.tap.calls and layer.weight.mu.grad is not None:
                    calls[layer] = [Call(x, g * to_sum, g * to_sum) for x, g in layer.tap.calls]
                layer.rule, layer.tap.calls[:] = rule, []
                layer.tap.was_read = True  # so that the step follows `grad`, clipped or not
            grads: dict[Tensor, Tensor] = {
                g.mu: g.mu.grad * to_sum
                for layer in calls
                for g in layer.gaussians
                if g.mu.grad is not None
            }
            if calls and float(group["lr"]):
                network.step(calls, grads, batch, float(group["lr"]) * rule.lr_mu, False)
                for layer in calls:
                    layer.write_sigmas()
        super()._step_group(group, rule, batch)

    def _elementwise(self, group: dict[str, Any]) -> list[Tensor]:
        layers = (layer for layer in self._layers if layer.weight._matrix)
        covered = {id(t) for layer in layers for g in layer.gaussians for t in (g.mu, g.sigma)}
        return [tensor for tensor in super()._elementwise(group) if id(tensor) not in covered]


class FOOVBOptimizer(_RuleOptimizer):
    """`FOOVB` for your own loop, with the arguments of `MESUOptimizer` and the rule's options."""

    _rule = FOOVB
