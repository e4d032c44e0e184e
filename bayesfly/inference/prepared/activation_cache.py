"""Run the parts of a module that no draw changes once, however many passes are taken.

The first pass records each call of such a part. A later pass that makes the same call, with equal
arguments, gets a copy of the recorded result, and the part and its hooks do not run. Nothing is
assumed about how the network joins its layers.
"""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from bayesfly.models import passes, recompute
from bayesfly.models.gaussian import GaussianParameter, Posterior

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
# A call after the first draw may not depend on it. This much is recorded in that hope.
_SPECULATIVE_BYTES = 2**27
# Networks of these packages gather their layers' hidden states through hooks.
_GATHER_BY_HOOKS = ("transformers", "timm")

_active: ContextVar[Callable[..., Any] | None] = ContextVar(
    "bayesfly_activation_cache", default=None
)
_wanted: ContextVar[list[Callable[[], object]] | None] = ContextVar("bayesfly_extra", default=None)


class _Call(NamedTuple):
    """Arguments and results are flattened, and their tensors are copies."""

    arguments: list[Any]
    argument_spec: TreeSpec
    overwritten: dict[int, Tensor]  # what the call left in the arguments that it changed in place
    results: list[Any]  # each a value, or a `_Same`
    result_spec: TreeSpec


class _Same(NamedTuple):
    """A result that is one of the arguments."""

    position: int


@contextmanager
def extra_pass(run: Callable[[], object]) -> Iterator[None]:
    """Have ``run`` call the model once more, with the cache of the first batch that passes inside.

    It is called after that batch's own passes, and in training before the weights change. If no
    batch takes the general path, it is called at the end.
    """
    waiting = [run]
    token = _wanted.set(waiting)
    try:
        yield
    finally:
        _wanted.reset(token)
    if waiting:
        run()


class ActivationCache:
    """What the passes over one batch share. Use it as ``with cache.one_pass(): model(x)``.

    Args:
        training: Whether parts with trainable weights have to run again, for their gradients.
        count: The number of passes to come. With one, nothing is recorded.
    """

    def __init__(self, model: nn.Module, training: bool, count: int, device: torch.device) -> None:
        self._training, self._device = training, device
        waiting = _wanted.get()
        self._extra = waiting.pop() if waiting else None
        self._parts = dict(self._fixed_parts(model, ())) if count > 1 or self._extra else {}
        self._calls: dict[tuple[nn.Module, int], _Call] = {}
        self._made: Counter[nn.Module] = Counter()  # calls of each part in this pass
        self._passes = 0
        self._spare_bytes = _SPECULATIVE_BYTES

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        if self._passes == 1:  # only now, since some networks add their hooks when first called
            self._parts = {m: above for m, above in self._parts.items() if not _is_tapped(m, above)}
        self._made.clear()
        self._passes += 1
        with _intercepting(self._parts, self._call):
            yield

    def finish(self) -> None:
        """Take the `extra_pass`, if one was asked for."""
        if self._extra is not None:
            with self.one_pass():
                self._extra()

    def _call(self, part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = functools.partial(type(part)._call_impl, part, *args, **kwargs)
        if part not in self._parts:
            return run()
        self._made[part] += 1
        key = part, self._made[part]
        arguments, spec = tree_flatten((args, kwargs))
        if self._passes == 1:
            return self._record(key, run, arguments, spec)
        known = self._calls.get(key)
        if known and spec == known.argument_spec and all(map(_equal, arguments, known.arguments)):
            return _replay(known, arguments)
        self._calls.pop(key, None)
        return run()

    def _record(
        self,
        key: tuple[nn.Module, int],
        run: Callable[[], Any],
        arguments: list[Any],
        spec: TreeSpec,
    ) -> Any:
        this = passes.current.get()
        speculative = this is not None and this.has_drawn
        if not all(map(_can_keep, arguments)) or (speculative and self._spare_bytes <= 0):
            return run()
        before, state = [_copy(a) for a in arguments], recompute.random_state(self._device)
        output = run()
        results, result_spec = tree_flatten(output)
        was_random = not torch.equal(state, recompute.random_state(self._device))
        if not all(map(_can_keep, results)) or (was_random and not self._may_share_noise(key[0])):
            return output
        tensors = {at: value for at, value in enumerate(arguments) if isinstance(value, Tensor)}
        places = {id(value): at for at, value in tensors.items()}
        changed = {at: now.clone() for at, now in tensors.items() if not _equal(now, before[at])}
        kept = [_Same(places[id(r)]) if id(r) in places else _copy(r) for r in results]
        self._calls[key] = _Call(before, spec, changed, kept, result_spec)
        if speculative:
            self._spare_bytes -= sum(t.nbytes for t in (*before, *kept) if isinstance(t, Tensor))
        return output

    def _may_share_noise(self, part: nn.Module) -> bool:
        """In training, one dropout mask in a frozen block leaves the gradient unbiased.

        A dropout layer of its own is too cheap to skip, and a checkpoint would draw the mask again.
        """
        block = next(part.parameters(), None) is not None
        return self._training and block and not recompute.may_repeat()

    def _fixed_parts(
        self, module: nn.Module, above: tuple[nn.Module, ...]
    ) -> Iterator[tuple[nn.Module, tuple[nn.Module, ...]]]:
        """The largest parts that no draw changes, each with the modules that enclose it."""
        forward = inspect.getattr_static(type(module), "forward")  # a scripted one has a descriptor
        compiled = "_orig_mod" in module._modules  # whose graph must not meet our interception
        only_holds = forward is nn.Module.forward and not compiled  # such as a ModuleList
        if above and not only_holds and self._is_fixed(module):
            yield module, above
        elif not isinstance(module, Posterior) and not compiled:
            for child in module.children():
                yield from self._fixed_parts(child, (*above, module))

    def _is_fixed(self, module: nn.Module) -> bool:
        if any(isinstance(m, GaussianParameter) and m.stochastic for m in module.modules()):
            return False
        return not (self._training and any(p.requires_grad for p in module.parameters()))


@contextmanager
def _intercepting(parts: Collection[nn.Module], call: Callable[..., Any]) -> Iterator[None]:
    """torch looks ``_call_impl`` up on the instance, and it runs both ``forward`` and the hooks."""
    token = _active.set(call)
    taken = [part for part in parts if "_call_impl" not in vars(part)]
    try:
        for part in taken:
            vars(part)["_call_impl"] = functools.partial(_dispatch, part)
        yield
    finally:
        for part in taken:
            vars(part).pop("_call_impl", None)
        _active.reset(token)


def _dispatch(part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Another thread that calls the part meanwhile is not affected."""
    call = _active.get()
    if call is None:
        return type(part)._call_impl(part, *args, **kwargs)
    return call(part, args, kwargs)


def _replay(known: _Call, arguments: list[Any]) -> Any:
    for position, value in known.overwritten.items():
        arguments[position].copy_(value)
    results = [arguments[r.position] if isinstance(r, _Same) else _copy(r) for r in known.results]
    return tree_unflatten(results, known.result_spec)


def _is_tapped(part: nn.Module, above: tuple[nn.Module, ...]) -> bool:
    """Whether the network itself reads the part's activations through a hook, and so needs it."""
    packages = {type(module).__module__.partition(".")[0] for module in above}
    hooks = [
        getattr(hook, "func", hook)  # inside any functools.partial
        for module in part.modules()
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    ]
    for hook in hooks:
        package = (getattr(hook, "__module__", None) or "").partition(".")[0]
        cells = getattr(hook, "__closure__", None) or ()
        held = [getattr(hook, "__self__", None), *(cell.cell_contents for cell in cells)]
        if package in packages.intersection(_GATHER_BY_HOOKS):
            return True
        if any(value is module for value in held for module in above):
            return True
    return False


def _can_keep(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not value.requires_grad and value.layout == torch.strided and not value.is_nested
    return isinstance(value, _CONSTANTS)


def _copy(value: Any) -> Any:
    """A later layer may work in place."""
    return value.clone() if isinstance(value, Tensor) else value


def _equal(new: Any, old: Any) -> bool:
    if not _can_keep(new) or isinstance(new, Tensor) != isinstance(old, Tensor):
        return False
    if isinstance(new, Tensor):
        return new.dtype == old.dtype and new.device == old.device and torch.equal(new, old)
    return bool(new == old)
