"""What numba has no words for: functions made by tracing, calls by address, and the CPU's modes."""

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from bayesfly.kernels.compiler import jit
from bayesfly.kernels.compiler.simd import F64, I32, I64, Emitter, Value
from bayesfly.kernels.compiler.tracing import caller_of

_X86 = platform.machine().lower() in ("x86_64", "amd64")


def task(body: Callable[..., None], name: str, *modules: str, cache: bool = True) -> Any:
    """Compile ``body(code, a, b, c, first, stop)`` to a C function, which has an ``address``.

    Args:
        body: Emits the work on the units or rows from ``first`` to ``stop``.
        name: Tells it from every other task.
        *modules: Those, beside the body's own, whose code it traces.
        cache: Whether to keep it on disk.
    """
    return jit.c_function(caller_of(body, name, 5), cache=cache, modules=[__name__, *modules])


def call_address(code: Emitter, *call: Value | int) -> None:
    """Call the C function at the first of these integers, with the others as its arguments."""
    address, *arguments = (code.constant(value, I64).ir for value in call)
    kind = ir.FunctionType(F64, [I64] * len(arguments))
    code.builder.call(code.builder.inttoptr(address, kind.as_pointer()), arguments)


def pause(code: Emitter) -> None:
    """Tell the CPU that this thread is waiting, so that it favours the core's other one."""
    if _X86:
        code.call("llvm.x86.sse2.pause", ir.VoidType())


def set_flushing(code: Emitter, enabled: Value) -> Value:
    """Set whether this thread treats denormal floats as zero, and return the former setting.

    Decaying state drifts into that range, where x86 arithmetic can be a hundred times slower.
    """
    if not _X86:
        return enabled
    flags = 0x8040  # flush-to-zero and denormals-are-zero, in the MXCSR register
    register = code.number(0, I32)
    address = code.builder.bitcast(register.address, ir.IntType(8).as_pointer())
    code.call("llvm.x86.sse.stmxcsr", ir.VoidType(), address)
    before = register.value
    register.value = (enabled != 0).select(before | flags, before & ~flags)
    code.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), address)
    return before & flags
