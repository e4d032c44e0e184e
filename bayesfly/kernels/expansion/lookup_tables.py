"""The tables of `lookups`, in the form that this CPU's instruction reads.

A table holds a window of the rounded row. An entry is a byte that tells one cell which input of
that window to read, and with which sign.
"""

import numpy as np
from llvmlite import ir

from bayesfly.kernels.compiler.jit import cpu_features
from bayesfly.kernels.compiler.simd import I8, I16, Emitter, Pointer, Span, Value

TILE = 32  # cells at once
_WHOLE = Span(0, None, TILE)


class WordTables:
    """With AVX-512, a table has 64 words: 63 inputs and a zero. In an entry, bit 7 negates."""

    window, spacing, largest = 2 * TILE - 1, 8, 2**15 - 1

    def entries(self, place: np.ndarray, negated: np.ndarray) -> np.ndarray:
        """A place beyond the window reads zero."""
        return np.where(place < self.window, place | negated << 7, self.window)

    def interleave(self, pairs: np.ndarray) -> np.ndarray:
        """Order (pairs, 2, TILE) entries so that a cell has one word for its two lookups."""
        return pairs.swapaxes(1, 2)

    def size(self, width: int) -> int:
        """In words."""
        return -(-width // self.spacing) * 2 * TILE

    def fill(self, code: Emitter, row: Pointer, width: Value, tables: Pointer) -> None:
        """Make the tables from a rounded row, which may be read two tiles past its end."""
        whole = Span(0, None, 2 * TILE)
        for start in code.range(0, width, self.spacing):
            window = (code.iota(2 * TILE) < self.window).select((row + start)[whole], 0)
            (tables + start * (2 * TILE // self.spacing))[whole] = window

    def read(self, code: Emitter, pair: Pointer, numbers: list[Value], tables: Pointer) -> Value:
        """For each cell, the sum of a pair of lookups in the tables of these numbers."""
        both, found = pair[_WHOLE], []
        signs = (both & (1 << 7)) != 0, both < 0  # bit 7 of the low byte, and of the high one
        for entries, negated, number in zip((both, both >> 8), signs, numbers, strict=True):
            table = tables + number * (2 * TILE)
            low, high = table[_WHOLE].ir, (table + TILE)[_WHOLE].ir
            name = "llvm.x86.avx512.vpermi2var.hi.512"  # it reads the lowest six bits
            words = code.call(name, low.type, low, entries.ir, high)
            found.append(negated.select(-words, words))
        return found[0] + found[1]


class ByteTables:
    """With AVX2, a table is any 16 neighbours in the row itself, which is rounded to bytes.

    In an entry, the lowest four bits are the place, bit 6 negates, and bit 7 reads zero. Bit 5 is
    always set, since a sign is taken from the doubled entry, and that of zero would erase.
    """

    window, spacing, largest = 16, 1, 2**7 - 1

    def entries(self, place: np.ndarray, negated: np.ndarray) -> np.ndarray:
        return np.where(place < self.window, place | 1 << 5 | negated << 6, 1 << 7)

    def interleave(self, pairs: np.ndarray) -> np.ndarray:
        """Give the low bytes of a lookup to the tile's first half, and the high to its second."""
        return pairs.reshape(-1, 2, 2, TILE // 2).swapaxes(2, 3)

    def size(self, width: int) -> int:
        return width // 2 + TILE

    def fill(self, code: Emitter, row: Pointer, width: Value, tables: Pointer) -> None:
        for start in code.range(0, width, TILE):
            span = Span(start, None, TILE)
            code.pointer(tables.address, I8)[span] = row[span]

    def read(self, code: Emitter, pair: Pointer, numbers: list[Value], tables: Pointer) -> Value:
        row, halves = code.pointer(tables.address, I8), []
        for lookup, start in enumerate(numbers):
            entries = (code.pointer(pair.address, I8) + lookup * TILE)[_WHOLE]
            table = row[Span(start, None, self.window)].pick([*range(self.window)] * 2)
            kind = entries.ir.type
            found = code.call("llvm.x86.avx2.pshuf.b", kind, table.ir, entries.ir)
            signed = code.call("llvm.x86.avx2.psign.b", kind, found.ir, (entries + entries).ir)
            words = code.builder.bitcast(signed.ir, ir.VectorType(I16, TILE // 2))
            eight = code.constant(8, I16).splat(TILE // 2).ir
            low = code.builder.ashr(code.builder.shl(words, eight), eight)
            halves.append((Value(code, low), Value(code, code.builder.ashr(words, eight))))
        first, second = (a + b for a, b in zip(*halves, strict=True))
        return first.followed_by(second)


TABLES = WordTables() if "avx512bw" in cpu_features() else ByteTables()
AVAILABLE = "avx2" in cpu_features()
