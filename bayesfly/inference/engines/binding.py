"""Tie a rule to a model's tensors, and notice when those tensors are replaced."""

import copy
import dataclasses
import itertools
import operator
from typing import Self

from torch import Tensor, nn

from bayesfly.inference.engines.recycling import Recycler
from bayesfly.inference.engines.weights import State, Weights
from bayesfly.inference.prepared import calling
from bayesfly.inference.rules.base import Rule, forgetting_period
from bayesfly.inference.rules.cbp import ContinualBackprop
from bayesfly.inference.rules.exact import Exact
from bayesfly.inference.rules.sgd import SGD
from bayesfly.models.gaussian import GaussianParameter, gaussians
from bayesfly.models.multihead import MultiHead
from bayesfly.models.record import Record, record_of
from bayesfly.models.stack import as_stack

_TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_requires_grad = operator.attrgetter("requires_grad")


class Binding:
    """A model as it is now, with every trainable tensor under a rule.

    Kernels hold raw addresses. So before each block the learner asks `is_current`, and binds anew
    if the user has moved, grown, frozen or replaced anything.
    """

    def __init__(self, model: nn.Module, rule: Rule, earlier: State) -> None:
        self.period = forgetting_period(rule.window)
        self.model, self.rule = model, rule
        self.device, self.dtype = calling.placement(model)
        self.record = record_of(model)
        self.stack = as_stack(model)
        self._gaussians = gaussians(model)
        self._by_source = self._collect()
        self.weights = list(self._by_source.values())
        if not self.weights and not isinstance(rule, Exact):
            raise ValueError("the model has no trainable weights: are they all frozen?")
        self.state: State = {w.name: w.start(earlier.get(w.name, {})) for w in self.weights}
        self.recycler = None
        if isinstance(rule, ContinualBackprop):
            self.recycler = Recycler(model, rule, earlier)
            self.state |= self.recycler.state
        self._trained = [g for g in self._gaussians.values() if id(g) in self._by_source]
        if not rule.bayesian:
            self._trained = list(self._gaussians.values())

        self._tables = [getattr(m, table).values() for m in model.modules() for table in _TABLES]
        self._members = list(itertools.chain(*self._tables))
        self._tensors = [member for member in self._members if isinstance(member, Tensor)]
        self._memory = [tensor.detach() for tensor in self._tensors]  # so no address is reused
        self._layout = self._read_layout()

    def part(self, model: nn.Module, source: GaussianParameter, rule: Rule, period: int) -> Self:
        """A piece of the model that trains only ``source``, under its own options and clock.

        The rule's state stays the whole model's, which is what is saved and carried over.
        """
        if (weights := self.find(source)) is None:
            raise ValueError("a compartment is frozen: train all of them, or none")
        part = copy.copy(self)
        part.model, part.rule, part.period = model, rule, period
        part.record, part.stack = record_of(model), as_stack(model)
        part.weights = [dataclasses.replace(weights, rule=rule, clock=part.record)]
        part._by_source = {id(source): part.weights[0]}
        return part

    def is_current(self) -> bool:
        return self._read_layout() == self._layout

    def mark_sampling(self) -> None:
        """Tell the Gaussians whether their sigma takes part, as the rule decides."""
        for gaussian in self._trained:
            if gaussian.stochastic != self.rule.bayesian:
                gaussian.stochastic = self.rule.bayesian

    def find(self, source: GaussianParameter | Tensor) -> Weights | None:
        return self._by_source.get(id(source))

    def weights_of(self, source: GaussianParameter | Tensor) -> Weights:
        return self._by_source[id(source)]

    def clocks(self, task: int | str | None) -> list[Record]:
        """The records that a step on this task advances: the model's, and its head's."""
        if isinstance(self.model, MultiHead):
            return [self.record, record_of(self.model.head(task))]
        return [self.record]

    def part_name(self, clock: Record | None) -> str:
        """A lasting name for the head that a clock belongs to, or "" for the whole model."""
        if clock is self.record:
            return ""
        assert isinstance(self.model, MultiHead)
        return next(name for name, h in self.model.heads.named_children() if record_of(h) is clock)

    def _read_layout(self) -> list[int]:
        """This runs at every live step, hence loops that stay inside the interpreter's C code."""
        return [
            *map(id, itertools.chain(*self._tables)),
            *map(Tensor.data_ptr, self._tensors),
            *map(Tensor.numel, self._tensors),
            *map(_requires_grad, self._tensors),
        ]

    def _collect(self) -> dict[int, Weights]:
        rule = self.rule
        clocks: dict[int, Record] = {}
        if isinstance(self.model, MultiHead):
            for head in self.model.heads.children():
                clocks |= {id(tensor): record_of(head) for tensor in head.parameters()}
        found: dict[int, Weights] = {}
        for name, gaussian in self._gaussians.items():
            clock = clocks.get(id(gaussian.mu), self.record)
            found[id(gaussian)] = Weights.of(name, gaussian, rule, clock)
        taken = {id(t) for g in self._gaussians.values() for t in (g.mu, g.sigma)}
        plain_rule = SGD(lr=getattr(rule, "lr_plain", 0.01)) if rule.bayesian else rule
        for name, tensor in self.model.named_parameters():
            if id(tensor) not in taken:
                plain = Weights.of(name, tensor, plain_rule, clocks.get(id(tensor), self.record))
                plain.summed = rule.bayesian
                found[id(tensor)] = plain
        return {key: weights for key, weights in found.items() if weights.leaves}
