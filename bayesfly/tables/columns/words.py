"""Free text as hashed words.

A word's key ends in the bits of its column's, so that a key tells which column it came from.
"""

import functools
import re
from collections import Counter
from typing import Any

import numpy as np

from bayesfly.tables.columns import text, values

PHRASE, SENTENCE = 3, 5  # words, from which on a value marks its column as text; and is no category
FIRST_KEY = 2**62 + 2**24  # above those of all categories
COLUMN_BITS = 2**24 - 1
MOST_WORDS = 512  # of a value. Later ones are not read.
_STEM = 5  # letters
_OF_WORDS = (text.WORD, None), (text.CODE, None)
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # scripts in which each sign counts as a word
_WORD = re.compile(f"[{_UNSPACED}]|[^\\W{_UNSPACED}]+")
_CHUNK = re.compile(f"[{_UNSPACED}]{{2}}|[^\\s{_UNSPACED}]+")


def length(value: Any) -> int:
    """In words between spaces, up to `SENTENCE`. A code with hyphens is one word."""
    return len(_CHUNK.findall(value[:200])[:SENTENCE]) if isinstance(value, str) else 0


def of_column(name: str, column: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Each value's keys and their counts, padded with zeros to (values, most keys)."""
    counted = [_counted(name, value) for value in column]
    keys = np.zeros((len(column), max(map(len, counted))), np.int64)
    counts = np.zeros(keys.shape)
    for row, found in enumerate(counted):
        keys[row, : len(found)], counts[row, : len(found)] = list(found), list(found.values())
    return keys, counts


def _counted(name: str, value: Any) -> Counter[int]:
    """A long word also counts by its first letters, which its other forms share."""
    if not isinstance(value, str) or text.interpret(value) not in _OF_WORDS:
        return Counter()
    words = _WORD.findall(value[: 32 * MOST_WORDS].casefold())[:MOST_WORDS]
    stems = [f"{word[:_STEM]}-" for word in words if len(word) >= _STEM]
    return Counter(_key(name, word) for word in words + stems)


@functools.lru_cache(maxsize=2**16)
def _key(name: str, word: str) -> int:
    hashed = values.key.__wrapped__(name, "word", word) >> 1
    return FIRST_KEY + (hashed & ~COLUMN_BITS) + (values.key(name) & COLUMN_BITS)
