"""Two things that numba has no words for: a call by address, and the CPU's denormal mode."""

import platform

from llvmlite import ir

from bayesfly.inference.engines.fused.simd import I32, Emitter, Value, inner


@inner
def call(code: Emitter, address: Value, *arguments: Value) -> None:
    """Call the C function at ``address``."""
    kind = ir.FunctionType(ir.VoidType(), [argument.ir.type for argument in arguments])
    target = code.builder.inttoptr(address.ir, kind.as_pointer())
    code.builder.call(target, [argument.ir for argument in arguments])


@inner
def flush_denormals(code: Emitter, enabled: Value) -> Value:
    """Set whether this thread treats denormal floats as zero, and return the former setting.

    Decaying state drifts into that range, where x86 arithmetic can be a hundred times slower.
    """
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return enabled
    flags = 0x8040  # flush-to-zero and denormals-are-zero, in the MXCSR register
    register = code.variable(code.constant(0, I32))
    code.call("llvm.x86.sse.stmxcsr", ir.VoidType(), register.address)
    before = register.value
    register.value = (enabled != 0).select(before | flags, before & ~flags)
    code.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), register.address)
    return before & flags
