"""A model's trainable tensors under a rule: the single place where rules are applied to them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real

import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.common.batch import TaskKey
from bayesfly.inference.backends.recycling import Recycler
from bayesfly.inference.prepared.model import PreparedModel
from bayesfly.inference.rules.adaptive import PlainStep
from bayesfly.inference.rules.base import Changes, Rule, Slots, Synapses
from bayesfly.inference.rules.bayesian import BayesianRule
from bayesfly.inference.rules.cbp import ContinualBackprop
from bayesfly.inference.rules.foo_vb import FOOVB
from bayesfly.inference.rules.matrix_mesu import MatrixMESU
from bayesfly.inference.rules.mesu import MESU
from bayesfly.inference.rules.primitives import Elements
from bayesfly.inference.rules.sgd import SGD
from bayesfly.likelihoods.base import Likelihood
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.multihead import MultiHead
from bayesfly.models.structure import gaussians
from bayesfly.models.training_state import TrainingState, training_state

_COMPILED = (MESU, MatrixMESU, FOOVB, PlainStep)
_GRADIENTS = {"weight": "grad", "mu": "grad_mu", "sigma": "grad_sigma"}
# For `Binding.anchor_prior`. Found on MNIST, for one to three hidden layers of 50 to 256 units.
_WEIGHTS_A_ROW, _LONG_ENOUGH = 20, 2000


@dataclass(eq=False)
class Weights:
    """A plain tensor or a Gaussian parameter, with the rule's state for it.

    Attributes:
        slots: The model's own tensors, then the rule's state, in the order of `RuleForm.slots`.
        prior: ``mu_prior`` and ``sigma_prior`` under a Bayesian rule, else nothing.
        clock: The name of the head whose steps time its forgetting, or "" for the model's.
        summed: Whether its gradients come from a summed loss although its rule expects a mean.
    """

    name: str
    rule: Rule
    slots: dict[str, Tensor]
    prior: dict[str, Tensor]
    clock: str = ""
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
        clock: str = "",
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
        """One step. Call it under ``torch.no_grad``.

        Args:
            grads: By parameter tensor: of the summed loss under a Bayesian rule, else of the mean.
            squares: Likewise the mean of single rows' squared gradients, if the rule wants them.
            batch: The rows of the step.
            mask: Where it is false, nothing changes.
            factor: Scales the gradients.
        """
        slots = list(self.slots.values())
        grad, sweep = grads.get(slots[0]), None
        if grad is not None and mask is None and not self.frozen and _are_flat([grad, *slots]):
            sweep = _sweep(self.rule) if type(self.rule) in _COMPILED else None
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


class Binding:
    """A model as it is now, with every trainable tensor under a rule.

    Kernels hold raw addresses. So before each call the learner checks that ``model`` is still
    current, and binds anew if not.

    Args:
        likelihood: The loss to descend.
        earlier: The rule's state so far.
        engine: The learner's argument of that name, as are ``samples`` and ``seed``.

    Attributes:
        weights: Every trainable tensor, with the rule's state for it.
        recycler: Continual backprop's work on whole units, which a backend has to do or refuse.
        window: The rule's, in steps.
        period: The steps between two applications of forgetting, or 0 for never.
    """

    def __init__(
        self,
        model: PreparedModel,
        rule: Rule,
        likelihood: Likelihood,
        earlier: Slots,
        engine: str,
        samples: int,
        seed: int,
    ) -> None:
        self.model, self.module = model, model.caller.model()
        self.rule, self.likelihood, self.engine, self.seed = rule, likelihood, engine, seed
        self.samples, self.window = samples if rule.bayesian else 1, rule.window
        self.period = forgetting_period(self.window)
        self._memory = [tensor.detach() for tensor in model.tensors]  # so no address is reused
        self._gaussians, self._clock = gaussians(self.module), [("", model.training)]
        self._has_heads = isinstance(self.module, MultiHead)
        self._by_source = {} if model.structure.closed_form else self._collect()
        self.weights = list(self._by_source.values())
        if not self.weights and not model.structure.closed_form:
            raise ValueError("the model has no trainable weights: are they all frozen?")
        self.slots: Slots = {w.name: w.start(earlier.get(w.name, {})) for w in self.weights}
        self.recycler = None
        if isinstance(rule, ContinualBackprop):
            self.recycler = Recycler(self.module, rule, earlier)
            self.slots |= self.recycler.state
        self._trained = [
            g for g in self._gaussians.values() if id(g) in self._by_source or not rule.bayesian
        ]
        self._leaves_matrices = not rule._has_matrices and any(g._matrix for g in self._trained)

    @property
    def trained(self) -> nn.Module:
        """What reads a batch's rows: the model, or the part of it behind its frozen encoder."""
        structure = self.model.structure
        if structure.has_encoder and structure.expansion and structure.head:
            return nn.Sequential(structure.expansion, structure.head)
        return self.module

    def mark_sampling(self) -> None:
        """Tell the Gaussians whether their sigma takes part, as the rule decides."""
        for gaussian in self._trained:
            if gaussian.stochastic != self.rule.bayesian:
                gaussian.stochastic = self.rule.bayesian
        if self._leaves_matrices:
            self._leaves_matrices = False
            for gaussian in self._trained:
                gaussian._to_mean_field()

    def find(self, source: GaussianParameter | Tensor) -> Weights | None:
        return self._by_source.get(id(source))

    def clocks(self, task: TaskKey) -> list[tuple[str, TrainingState]]:
        """What counts a step on this task: the model under the name "", and its head."""
        if not self._has_heads:
            return self._clock
        head = self.module.head(task)
        name = next(name for name, child in self.module.heads.named_children() if child is head)
        return [*self._clock, (name, training_state(head))]

    def anchor_prior(self, size: int) -> bool:
        """Make the initial weights the prior, if that is needed and was left open. Says if it did.

        Under the usual prior of mean 0 and deviation 1, forgetting would silence the hidden units
        and drown them in noise, faster than the window's few rows can teach them.
        """
        rule = self.rule
        weights = [w for w in self.weights if w.prior and w.slots["mu"].ndim > 1]
        enough = min(sum(w.slots["mu"].numel() for w in weights) / _WEIGHTS_A_ROW, _LONG_ENOUGH)
        chosen = any(getattr(rule, name, None) is not None for name in ("mu_prior", "sigma_prior"))
        if len(weights) < 2 or window_rows(rule, size) >= enough or chosen:
            return False
        usual = [g for g in self._gaussians.values() if g.sigma_prior == 1 and not g.mu_prior.any()]
        for gaussian in usual:
            gaussian.mu_prior = gaussian.mu.detach().clone()
            gaussian.sigma_prior = gaussian.sigma.detach().mean()
        return bool(usual)

    def _collect(self) -> dict[int, Weights]:
        rule = self.rule
        clocks: dict[int, str] = {}
        if self._has_heads:
            for name, head in self.module.heads.named_children():
                clocks |= {id(tensor): name for tensor in head.parameters()}
        found: dict[int, Weights] = {}
        for name, gaussian in self._gaussians.items():
            clock = clocks.get(id(gaussian.mu), "")
            found[id(gaussian)] = Weights.of(name, gaussian, rule, clock)
        taken = {id(t) for g in self._gaussians.values() for t in (g.mu, g.sigma)}
        plain_rule = self._plain_rule(taken)
        for name, tensor in self.module.named_parameters():
            if id(tensor) not in taken:
                plain = Weights.of(name, tensor, plain_rule, clocks.get(id(tensor), ""))
                plain.summed = rule.bayesian
                found[id(tensor)] = plain
        return {key: weights for key, weights in found.items() if weights.leaves}

    def _plain_rule(self, taken: set[int]) -> Rule:
        """The rule of the tensors that are not Gaussian."""
        rule = self.rule
        plain = [t for t in self.module.parameters() if t.requires_grad and id(t) not in taken]
        if not rule.bayesian or not plain:
            return rule
        if isinstance(rule, BayesianRule):
            return rule._for_plain(self._gaussians.values(), plain)
        return SGD(lr=getattr(rule, "lr_plain", 0.01))


def window_rows(rule: Rule, size: float) -> float:
    """The rule's memory window in samples, for steps of this size."""
    return rule.window * (1 if rule._window_is_rows else size)


def forgetting_period(window: float) -> int:
    """Steps between two applications of forgetting, or 0 for never.

    One step's pull towards the prior is below float32's resolution in a long window. A thousandth
    of the window is large enough to register and small enough to look continuous.
    """
    return 0 if window >= 2.0**62 else max(1, int(window) // 1024)


class RuleForm:
    """A rule as kernels are compiled for it. Rules that differ only in numbers have equal forms.

    Attributes:
        numbers: The options that kernels take at run time, so that a search compiles once.
        slots: All that the rule may change: the weights, then its own state.
    """

    def __init__(self, rule: Rule) -> None:
        options = {option.name: getattr(rule, option.name) for option in dataclasses.fields(rule)}
        self.rule = rule
        self.numbers = {
            n: float(v)
            for n, v in options.items()
            if isinstance(v, Real) and not isinstance(v, bool)
        }
        self.slots = (*(("mu", "sigma") if rule.bayesian else ("weight",)), *rule.slots)
        self.key = type(rule), repr(options | dict.fromkeys(self.numbers, "number"))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RuleForm) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


@functools.lru_cache(maxsize=32)
def _sweep(rule: Rule) -> Callable[..., None] | None:
    """The compiled form of an adaptive step. The papers' steps are left to torch."""
    if rule.needs_grad_sigma:
        return None
    from bayesfly.kernels.network.elementwise import Sweep

    return Sweep(RuleForm(rule))
