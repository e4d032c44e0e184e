"""Vectorised float32 functions, and Gaussian noise that is a pure function of (seed, step)."""

import math

from bayesfly.kernels.compiler.simd import F32, I32, LANES, Emitter, Pointer, Span, Value

_MANTISSA = 23


def exp(x: Value) -> Value:
    """exp(x) for x <= 0, as a power of two times a Taylor series. It stops falling at -80."""
    x = x.max(-80.0)
    twos = x.fma(1 / math.log(2), -0.5).to(I32)
    rest = twos.to(F32).fma(-math.log(2), x)
    scale = ((twos + 127) << _MANTISSA).bits(F32)
    return scale * rest.polynomial([1 / math.factorial(n) for n in range(8)])


def log(x: Value) -> Value:
    """ln(x) for x > 0: its exponent, plus the artanh series of a mantissa near 1."""
    twos = ((x * math.sqrt(2)).bits(I32) >> _MANTISSA) - 127
    mantissa = (x.bits(I32) - (twos << _MANTISSA)).bits(F32)
    t = (mantissa - 1) / (mantissa + 1)
    series = t * (t * t).polynomial([2 / n for n in (1, 3, 5, 7, 9)])
    return twos.to(F32).fma(math.log(2), series)


def _signed(constant: int, bits: int) -> int:
    return constant - (constant >> (bits - 1) << bits)


def _mix64(x: Value) -> Value:
    """The SplitMix64 finaliser."""
    x = (x ^ (x >> 30)) * _signed(0xBF58476D1CE4E5B9, 64)
    x = (x ^ (x >> 27)) * _signed(0x94D049BB133111EB, 64)
    return x ^ (x >> 31)


def _random_bits(counter: Value, key: Value) -> Value:
    """MurmurHash3's 32-bit finaliser over a counter, with half of the key entering each round."""
    x = counter * _signed(0x9E3779B9, 32) + key
    x = (x ^ (x >> 16)) * _signed(0x85EBCA6B, 32)
    x = (x ^ (x >> 13) ^ (key >> 32)) * _signed(0xC2B2AE35, 32)
    return x ^ (x >> 16)


def fill_normal(code: Emitter, out: Pointer, count: Value, seed: Value, step: Value) -> None:
    """Write standard normal numbers by the Box-Muller method. ``count`` is rounded up to 16."""
    key = _mix64(_mix64(seed) + step * _signed(0x9E3779B97F4A7C15, 64))
    sine = [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)]
    cosine = [(-1) ** n / math.factorial(2 * n) for n in range(6)]
    for start in code.range(0, count, 2 * LANES):
        first = _random_bits(code.iota() + start, key)
        second = _random_bits(code.iota() + (start + LANES), key)
        uniform = (first >> 1).to(F32).fma(2.0**-31, 2.0**-32)
        radius = (log(uniform) * -2).max(0).sqrt()
        # A half turn, where short series suffice. A spare bit supplies the other half as a sign.
        radius = (radius.bits(I32) | (first << 31)).bits(F32)
        angle = second.to(F32) * (math.pi * 2.0**-32)
        out[Span(start)] = radius * angle * (angle * angle).polynomial(sine)
        out[Span(start + LANES)] = radius * (angle * angle).polynomial(cosine)
