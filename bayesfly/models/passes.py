"""Forward passes in which Gaussian layers draw their weights, or use their means."""

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch import Tensor, nn

from bayesfly.models import recompute
from bayesfly.models.gaussian import GaussianParameter, Posterior

_BREAK_TAKES_REASON = torch.__version__ >= "2.8"


@dataclass
class Pass:
    """One forward pass. A parameter is drawn once in it, however often it is read."""

    sample: bool
    local: bool = True
    draws: dict[GaussianParameter, Tensor] = field(default_factory=dict)
    owner: nn.Module | None = None  # the network whose hook began the pass
    call: FrameType | None = None  # the frame of that call, which Ctrl-C can end without the hook
    generator: torch.Generator | None = None  # the source of the draws, if not torch's own
    temperature: float | None = 1.0  # scales the noise's variance; None takes each parameter's
    has_drawn: bool = False
    # The state of torch's generator before each draw, from which its noise can be drawn again.
    rng_states: dict[GaussianParameter, Tensor] = field(default_factory=dict)
    tracks_gradients: bool = field(default_factory=torch.is_grad_enabled)

    def read(self, parameter: GaussianParameter) -> Tensor:
        if not self.sample or not parameter.stochastic:
            return parameter.mu
        self.has_drawn = True
        given = parameter in self.draws and parameter not in self.rng_states
        if not given and self.generator is None and recompute.saved_tensors_are_hooked():
            return self._draw(parameter)  # a checkpoint must save the same tensors both times
        if parameter not in self.draws:
            with torch.set_grad_enabled(self.tracks_gradients or torch.is_grad_enabled()):
                self.draws[parameter] = self._draw(parameter)
        return self.draws[parameter]

    def draw_together(self, posterior: Posterior) -> None:
        """Draw a weight and its bias from their matrix posterior, for `read` to find."""
        weight = posterior.weight
        if self.sample and weight.stochastic and weight not in self.draws:
            with torch.set_grad_enabled(self.tracks_gradients or torch.is_grad_enabled()):
                self.draws |= posterior.draw(self.generator)

    def perturb(self, mean: Tensor, deviation: Tensor, parameter: GaussianParameter) -> Tensor:
        """Draw the outputs of the layer that holds ``parameter``."""
        self.has_drawn = True
        return torch.addcmul(mean, deviation, torch.randn_like(mean), value=self._scale(parameter))

    def _draw(self, parameter: GaussianParameter) -> Tensor:
        mu, source = parameter.mu, self.generator
        if parameter in self.rng_states:
            source = torch.Generator(mu.device).set_state(self.rng_states[parameter])
        elif source is None and not torch.compiler.is_compiling():
            self.rng_states[parameter] = recompute.random_state(mu.device)
        return parameter.draw(source, self._scale(parameter))

    def _scale(self, parameter: GaussianParameter) -> float:
        return math.sqrt(parameter.temperature if self.temperature is None else self.temperature)


current: ContextVar[Pass | None] = ContextVar("bayesfly_pass", default=None)


@contextmanager
def running(this: Pass) -> Iterator[None]:
    token = current.set(this)
    try:
        yield
    finally:
        current.reset(token)


def sampling(enabled: bool = True, *, local: bool = True) -> AbstractContextManager[None]:
    """Run one forward pass on a draw from the posterior, whatever the model's mode.

    Outside this context a layer samples in training mode and uses its means in evaluation mode.

    Args:
        enabled: False uses the means instead.
        local: False makes every layer draw its weights, so that all rows see one network.

    >>> import torch
    >>> from bayesfly.models import BayesianLinear
    >>> layer = BayesianLinear(3, 2).eval()
    >>> with sampling():
    ...     torch.equal(layer.weight, layer.posterior.weight.mu)
    False
    """
    return running(Pass(enabled, local))


def leave_graph() -> None:
    """Break torch.compile's graph here, with the reason for a user who asked for a whole one."""
    if _BREAK_TAKES_REASON and torch.compiler.is_compiling():
        torch._dynamo.graph_break(
            msg="bayesfly's layers read the pass that they are in, which a graph cannot hold: "
            "leave out fullgraph=True, or compile only the plain layers"
        )


def _active_pass() -> Pass | None:
    if torch.compiler.is_compiling():
        leave_graph()
        return current.get()
    this = current.get()
    if this is None or this.call is None:
        return this
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not this.call:
        frame = frame.f_back
    if frame is None:
        current.set(None)
    return this if frame else None


def pass_for(parameter: GaussianParameter, training: bool, may_be_local: bool = True) -> Pass:
    """The pass in which a layer uses ``parameter`` now. Outside any, one of the layer's own.

    While activation checkpointing runs the layer again, this stands in for the pass that it had.
    """
    this = _active_pass() or Pass(training, temperature=None)
    if this.generator is not None or torch.compiler.is_compiling():
        return this
    if recompute.in_backward():
        if (first := recompute.recall(parameter)) is not None:
            states = {} if first.rng_state is None else {parameter: first.rng_state}
            return Pass(first.sample, first.local, temperature=first.temperature, rng_states=states)
        if training and parameter.stochastic and torch.is_grad_enabled():
            raise RuntimeError(
                "a Gaussian layer ran again in the backward pass, and cannot repeat its noise: "
                "activation checkpointing needs preserve_rng_state=True"
            )
    elif (this.sample or training) and recompute.may_repeat():
        # A fused layer may read weights the first time, and call their layer the second.
        local, state = this.local and may_be_local, this.rng_states.get(parameter)
        settings = recompute.Settings(this.sample, local, this.temperature, state)
        recompute.remember(parameter, settings)
    return this


def read(parameter: GaussianParameter) -> Tensor:
    """A draw during a sampling pass, else the means."""
    return pass_for(parameter, training=False, may_be_local=False).read(parameter)


def enter(module: nn.Module, inputs: object) -> None:
    """A forward pre-hook that makes each call of a network one pass.

    Layers such as attention read their children's ``weight`` without calling them, and tied layers
    must share a draw. Neither works layer by layer.
    """
    if _active_pass() is None:
        call = None if torch.compiler.is_compiling() else _this_call()
        current.set(Pass(module.training, owner=module, call=call, temperature=None))


def _this_call() -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    return frame


def leave(module: nn.Module, inputs: object, output: object) -> None:
    this = current.get()
    if this is not None and this.owner is module:
        current.set(None)


def hook(module: nn.Module) -> None:
    if enter not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(enter)
        module.register_forward_hook(leave, always_call=True)
