"""One trainable tensor under its rule: the single place where rules are applied to tensors."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.inference.rules.adaptive import PlainStep
from bayesfly.inference.rules.base import Changes, Rule, Synapses
from bayesfly.inference.rules.foo_vb import FOOVB
from bayesfly.inference.rules.mesu import MESU
from bayesfly.inference.rules.primitives import Elements
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.training_state import TrainingState

Slots = dict[str, dict[str, Tensor]]  # for each weight's name, the rule's slots

_GRADIENTS = {"weight": "grad", "mu": "grad_mu", "sigma": "grad_sigma"}


@dataclass(eq=False)
class Weights:
    """A plain tensor or a Gaussian parameter, with the rule's state for it.

    Attributes:
        slots: The model's own tensors, then the rule's state, in the order of ``slot_names``.
        prior: ``mu_prior`` and ``sigma_prior`` under a Bayesian rule, else nothing.
        clock: The record whose steps time its forgetting.
        summed: Whether its gradients come from a summed loss although its rule expects a mean.
    """

    name: str
    rule: Rule
    slots: dict[str, Tensor]
    prior: dict[str, Tensor]
    clock: TrainingState | None = None
    summed: bool = False
    leaves: list[Tensor] = field(init=False)
    frozen: set[str] = field(init=False)

    def __post_init__(self) -> None:
        self.leaves = [tensor for tensor in self.slots.values() if tensor.requires_grad]
        self.frozen = {name for name, tensor in self.slots.items() if not tensor.requires_grad}

    @classmethod
    def of(
        cls,
        name: str,
        source: GaussianParameter | Tensor,
        rule: Rule,
        clock: TrainingState | None = None,
    ) -> "Weights":
        if not isinstance(source, GaussianParameter):
            return cls(name, rule, {"weight": source}, {}, clock)
        if not rule.bayesian:
            return cls(name, rule, {"weight": source.mu}, {}, clock)
        prior = {"mu_prior": source.mu_prior, "sigma_prior": source.sigma_prior}
        return cls(name, rule, {"mu": source.mu, "sigma": source.sigma}, prior, clock)

    @property
    def differentiated(self) -> list[Tensor]:
        """The leaves whose gradients the rule reads."""
        if self.rule.needs_grad_sigma or not self.rule.bayesian:
            return self.leaves
        return [leaf for leaf in self.leaves if leaf is not self.slots["sigma"]]

    def tensors(self) -> list[Tensor]:
        return [*self.slots.values(), *self.prior.values()]

    @torch.no_grad()
    def start(self, earlier: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Create the rule's state and return it. A tensor that has grown keeps its earlier part."""
        main = next(iter(self.slots.values()))
        state = {
            slot: torch.zeros_like(main, memory_format=torch.contiguous_format)
            for slot in self.rule.slots
        }
        self.slots |= state
        self._write(self.rule.start(self._view()), None)
        for slot, new in state.items():
            old = earlier.get(slot)
            if old is not None and old.ndim == new.ndim:
                shared = tuple(map(slice, map(min, old.shape, new.shape)))
                new[shared] = old[shared].to(new)
        return state

    def update(
        self,
        grads: Mapping[Tensor, Tensor],
        squares: Mapping[Tensor, Tensor],
        batch: int,
        mask: Tensor | None = None,
        factor: float = 1.0,
    ) -> None:
        """One step on the gradients times ``factor``. Where ``mask`` is false, nothing changes."""
        slots = list(self.slots.values())
        grad, sweep = grads.get(slots[0]), None
        if grad is not None and mask is None and not self.frozen and _are_flat([grad, *slots]):
            sweep = _sweep(self.rule) if type(self.rule) in (MESU, FOOVB, PlainStep) else None
        if grad is not None and sweep is not None:
            prior = float(self.prior.get("sigma_prior", 1))
            sweep(slots, grad, batch, factor / batch if self.summed else factor, prior)
            return
        given: Changes = {"batch_size": batch}
        for slot, label in _GRADIENTS.items():
            if (tensor := self.slots.get(slot)) is not None and slot not in self.rule.slots:
                grad = grads[tensor] if tensor in grads else torch.zeros_like(tensor)
                grad = grad if factor == 1 else grad * factor
                given[label] = grad / batch if self.summed else grad
                if tensor in squares and slot != "sigma":
                    given["grad_squared"] = squares[tensor]
        self._write(self.rule.update(self._view(**given)), mask)

    def forget(self, steps: int, mask: Tensor | None = None) -> None:
        """In float64, and so on the host for a device that has none, such as Apple's."""
        main = next(iter(self.slots.values()))
        place = main.device if checks.widest_float(main.device) == torch.float64 else "cpu"
        wide = {name: tensor.to(place).double() for name, tensor in vars(self._view()).items()}
        changes = self.rule.forget(Synapses(**wide), steps)
        if place != main.device:
            changes = {
                n: torch.as_tensor(v).to(main.dtype).to(main.device) for n, v in changes.items()
            }
        self._write(changes, mask)

    @torch.no_grad()
    def end_task(self, **given: Elements) -> None:
        self._write(self.rule.end_task(self._view(**given)), None)

    def _view(self, **given: Elements) -> Synapses:
        return Synapses(**self.slots, **self.prior, **given)

    def _write(self, changes: Changes, mask: Tensor | None) -> None:
        if not isinstance(changes, Mapping) or not changes.keys() <= self.slots.keys():
            raise TypeError(
                f"the rule {self.rule.name!r} must return a dict whose keys are among "
                f"{list(self.slots)}. Is a name missing from its slots?"
            )
        # A rule may return one slot as another's new value, which the first copy would overwrite.
        held = set(map(id, self.slots.values()))
        values = {name: v.clone() if id(v) in held else v for name, v in changes.items()}
        for name, value in values.items():
            target = self.slots[name]
            if name in self.frozen:
                continue
            if mask is not None:
                value = torch.where(mask, value, target)
            if isinstance(value, Tensor):
                target.copy_(value)
            else:
                target.fill_(value)


def _are_flat(tensors: list[Tensor]) -> bool:
    """Whether a kernel can read them side by side, by their addresses."""
    shape = tensors[0].shape
    return all(
        type(t) in (Tensor, nn.Parameter)
        and t.is_cpu
        and t.dtype is torch.float32
        and t.is_contiguous()
        and t.shape == shape
        for t in tensors
    )


@functools.lru_cache(maxsize=32)
def _sweep(rule: Rule) -> Callable[..., None] | None:
    """The compiled form of an adaptive step. The papers' steps are left to torch."""
    if rule.needs_grad_sigma:
        return None
    from bayesfly.kernels.network.elementwise import Sweep

    return Sweep(rule)
