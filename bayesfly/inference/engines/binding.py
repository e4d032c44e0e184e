"""Tie a rule and a likelihood to a model's tensors."""

import copy
import dataclasses
from typing import Self

from torch import Tensor, nn

from bayesfly.common.inputs import TaskKey
from bayesfly.inference.engines.recycling import Recycler
from bayesfly.inference.engines.weights import Slots, Weights
from bayesfly.inference.prepared.model import prepare
from bayesfly.inference.rules.base import Rule, forgetting_period
from bayesfly.inference.rules.bayesian import BayesianRule
from bayesfly.inference.rules.cbp import ContinualBackprop
from bayesfly.inference.rules.sgd import SGD
from bayesfly.likelihoods.base import Likelihood
from bayesfly.models.gaussian import GaussianParameter, gaussians
from bayesfly.models.multihead import MultiHead
from bayesfly.models.training_state import TrainingState, training_state


class Binding:
    """A model as it is now, with every trainable tensor under a rule.

    Kernels hold raw addresses. So before each block the learner checks that ``prepared`` is
    still current, and binds anew if not.
    """

    def __init__(
        self, model: nn.Module, rule: Rule, likelihood: Likelihood, earlier: Slots
    ) -> None:
        self.period = forgetting_period(rule.window)
        self.model, self.rule, self.likelihood = model, rule, likelihood
        self.prepared = prepared = prepare(model)
        self.device, self.dtype = prepared.caller.device, prepared.caller.dtype
        self.record, self.stack = prepared.record, prepared.structure.stack
        self._memory = [tensor.detach() for tensor in prepared.tensors]  # so no address is reused
        self.gaussians = gaussians(model)
        self._by_source = {} if prepared.structure.learns_itself else self._collect()
        self.weights = list(self._by_source.values())
        if not self.weights and not prepared.structure.learns_itself:
            raise ValueError("the model has no trainable weights: are they all frozen?")
        self.slots: Slots = {w.name: w.start(earlier.get(w.name, {})) for w in self.weights}
        self.recycler = None
        if isinstance(rule, ContinualBackprop):
            self.recycler = Recycler(model, rule, earlier)
            self.slots |= self.recycler.state
        self._trained = [g for g in self.gaussians.values() if id(g) in self._by_source]
        if not rule.bayesian:
            self._trained = list(self.gaussians.values())

    def part(self, model: nn.Module, rule: Rule, period: int) -> Self:
        """A piece of the model that trains only its own layer, under its own options and clock.

        The rule's state stays the whole model's, which is what is saved and carried over.
        """
        part = copy.copy(self)
        part.model, part.rule, part.period, part.prepared = model, rule, period, prepare(model)
        part.record, part.stack = part.prepared.record, part.prepared.structure.stack
        assert not isinstance(part.stack, str), part.stack
        source = part.stack.layers[0].weights[0]
        if (weights := self.find(source)) is None:
            raise ValueError("a compartment is frozen: train all of them, or none")
        part.weights = [dataclasses.replace(weights, rule=rule, clock=part.record)]
        part._by_source = {id(source): part.weights[0]}
        return part

    @property
    def trained(self) -> nn.Module:
        """What reads a block's rows: the model, or the part of it that follows its front."""
        structure = self.prepared.structure
        if structure.has_front and structure.expansion and structure.head:
            return nn.Sequential(structure.expansion, structure.head)
        return self.model

    def mark_sampling(self) -> None:
        """Tell the Gaussians whether their sigma takes part, as the rule decides."""
        for gaussian in self._trained:
            if gaussian.stochastic != self.rule.bayesian:
                gaussian.stochastic = self.rule.bayesian

    def find(self, source: GaussianParameter | Tensor) -> Weights | None:
        return self._by_source.get(id(source))

    def weights_of(self, source: GaussianParameter | Tensor) -> Weights:
        return self._by_source[id(source)]

    def clocks(self, task: TaskKey) -> list[TrainingState]:
        """The records that a step on this task advances: the model's, and its head's."""
        if isinstance(self.model, MultiHead):
            return [self.record, training_state(self.model.head(task))]
        return [self.record]

    def part_name(self, clock: TrainingState | None) -> str:
        """A lasting name for the head that a clock belongs to, or "" for the whole model."""
        if clock is self.record:
            return ""
        assert isinstance(self.model, MultiHead)
        return next(
            name for name, h in self.model.heads.named_children() if training_state(h) is clock
        )

    def _collect(self) -> dict[int, Weights]:
        rule = self.rule
        clocks: dict[int, TrainingState] = {}
        if isinstance(self.model, MultiHead):
            for head in self.model.heads.children():
                clocks |= {id(tensor): training_state(head) for tensor in head.parameters()}
        found: dict[int, Weights] = {}
        for name, gaussian in self.gaussians.items():
            clock = clocks.get(id(gaussian.mu), self.record)
            found[id(gaussian)] = Weights.of(name, gaussian, rule, clock)
        taken = {id(t) for g in self.gaussians.values() for t in (g.mu, g.sigma)}
        plain_rule = self._plain_rule(taken)
        for name, tensor in self.model.named_parameters():
            if id(tensor) not in taken:
                plain = Weights.of(name, tensor, plain_rule, clocks.get(id(tensor), self.record))
                plain.summed = rule.bayesian
                found[id(tensor)] = plain
        return {key: weights for key, weights in found.items() if weights.leaves}

    def _plain_rule(self, taken: set[int]) -> Rule:
        """The rule of the tensors that are not Gaussian."""
        rule = self.rule
        plain = [t for t in self.model.parameters() if t.requires_grad and id(t) not in taken]
        if not rule.bayesian or not plain:
            return rule
        if isinstance(rule, BayesianRule):
            return rule._for_plain(self.gaussians.values(), plain)
        return SGD(lr=getattr(rule, "lr_plain", 0.01))
