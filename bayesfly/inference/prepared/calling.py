"""Call a user's module without disturbing it: its modes, its buffers and torch's random state."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map

from bayesfly.common.batch import Bundle, Inputs, TaskKey
from bayesfly.common.lock import ModelLock
from bayesfly.models.modes import evaluating, in_eval_mode
from bayesfly.models.multihead import MultiHead
from bayesfly.models.structure import unwrapped

# A tensor, or a dict or tuple of them.
Tensors = Any

# Users' modules may share layers, and all share torch's generator. So they run one at a time.
_users_modules = ModelLock()


class Caller(NamedTuple):
    """Runs a model on clean arrays. It does not keep the model alive, which keeps it."""

    model: Callable[[], Any]  # a weak reference
    device: torch.device
    dtype: torch.dtype

    def __call__(self, x: Inputs, task: TaskKey) -> Tensor:
        return call(self.model(), to_device(x, self.device, self.dtype), task)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode without gradients, after which each module has its own mode back."""
        with (
            _users_modules,
            _users_modules.interruptible(),
            evaluating(self.model()),
            torch.no_grad(),
        ):
            yield


def to_device(x: Inputs, device: torch.device, dtype: torch.dtype) -> Tensors:
    """Copy clean arrays to the device, so that in-place layers cannot reach the caller's."""

    def move(array: np.ndarray) -> Tensor:
        kind = dtype if array.dtype.kind == "f" else None
        return torch.from_numpy(array).to(device, kind, copy=True)

    return tree_map(move, x.tree if isinstance(x, Bundle) else x)


def call(model: nn.Module, x: Tensors, task: TaskKey) -> Tensor:
    """The model's output as (rows, width), however it takes its input and wraps its result."""
    extra = {"task": task} if isinstance(model, MultiHead) else {}
    receiver = unwrapped(model.body) if isinstance(model, MultiHead) else model
    torch.clear_autocast_cache()  # under a user's autocast, it holds the weights of earlier steps
    if isinstance(x, Tensor) or not _unpacks(_forward(receiver), _keys(x)):
        result = model(x, **extra)
    else:
        result = model(**x, **extra) if isinstance(x, Mapping) else model(*x, **extra)
    if isinstance(result, Mapping):
        result = result.get("logits", result)
    result = getattr(result, "logits", result)
    if not isinstance(result, Tensor):
        kind = type(result).__name__
        raise TypeError(f"the model must return a tensor or an object with .logits, got {kind}")
    result = result.float() if result.dtype.itemsize < 4 else result
    return result[:, None] if result.ndim == 1 else result


def _forward(model: nn.Module) -> Callable[..., Any]:
    scripted = isinstance(model, torch.jit.ScriptModule)  # whose class does not show its own
    return nn.Module.forward if scripted else type(model).forward


def _keys(x: Tensors) -> tuple[str, ...] | int:
    return tuple(x) if isinstance(x, Mapping) else len(x)


@functools.lru_cache(maxsize=64)
def _unpacks(forward: Callable[..., Any], keys: tuple[str, ...] | int) -> bool:
    """Whether ``forward`` takes the parts of a dict or tuple as separate arguments."""
    signature = inspect.signature(forward)
    try:
        if isinstance(keys, int):
            signature.bind(None, *range(keys))
        else:
            signature.bind(None, **dict.fromkeys(keys))
    except TypeError:
        return False
    return True


@contextmanager
def training_mode(model: nn.Module, batch: int) -> Iterator[None]:
    """Keep the user's modes, but let BatchNorm use its running statistics where it has to.

    That is when it is frozen, and when the batch is one sample, which has no statistics.
    """
    norms: list[nn.Module] = [
        module
        for module in model.modules()
        if isinstance(module, _BatchNorm)
        and (batch == 1 or (module.affine and not module.weight.requires_grad))
    ]
    with (
        _users_modules,
        in_eval_mode(norms),
        recurrent_backward(model),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


@contextmanager
def recurrent_backward(model: nn.Module) -> Iterator[None]:
    """cuDNN refuses a backward pass through a recurrent layer in evaluation mode.

    So such layers run in training mode without their dropout, which computes the same.
    """
    dropouts = {
        layer: layer.dropout
        for layer in model.modules()
        if isinstance(layer, nn.RNNBase)
        and not layer.training
        and type(layer).forward in (nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward)
    }
    try:
        for layer in dropouts:
            layer.training, layer.dropout = True, 0.0
        yield
    finally:
        for layer, dropout in dropouts.items():
            layer.training, layer.dropout = False, dropout


def running_statistics(model: nn.Module) -> list[Tensor]:
    """The buffers that a forward pass in training mode changes."""
    tracking = (m for m in model.modules() if getattr(m, "track_running_stats", False))
    return [buffer for module in tracking for buffer in module.buffers(recurse=False)]


@contextmanager
def own_randomness(device: torch.device) -> Iterator[Callable[[int, int], None]]:
    """Borrow torch's generators. Yields a function that keys them on (seed, step)."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    elif device.type == "mps":
        generators.append(torch.mps._get_default_mps_generator())

    def reseed(seed: int, step: int) -> None:
        for generator in generators:
            generator.manual_seed(step_seed(seed, step))

    with _users_modules:
        states = [generator.get_state() for generator in generators]
        try:
            yield reseed
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


def step_seed(seed: int, step: int) -> int:
    """What the autograd backend gives to ``torch.manual_seed`` before a step, counted from 0.

    With it, your own loop meets the same noise as a `Learner` that takes one sample a step.
    """
    # torch's CPU generator reads 32 bits of a seed. These repeat only after 2^32 steps.
    return ((seed + 1) * 0x9E3779B97F4A7C15 % 2**64 >> 1) + step
