"""Numbers words: by their place in a vocabulary, or by hash buckets.

Words are `(data, spans)`, where each span is a (start, length) pair. A vocabulary's table is filled once and
then only read, so threads can share it. Unlike hash_table.py, it is searched for bytes of another buffer.
"""

import numpy as np

from headrace.kernels.jit import Bytes, Flags, Ints, helper, kernel
from headrace.kernels.memory import load
from headrace.kernels.stable_hash import hash_seed, stable_hash

Words = tuple[Bytes, Ints]

UNKNOWN = 0
"""The number of a word that is not in the vocabulary, and of a null. It also marks a free row of a table."""

OK, OUT_OF_BOUNDS = -1, -2

_START, _LENGTH = range(2)
_ROWS_PER_WORD = 2


def new_table(words: int) -> Ints:
    """Its length is a power of two, and at least half of it stays free."""
    return np.zeros(1 << (_ROWS_PER_WORD * words).bit_length(), np.int64)


@helper
def _span(words: Words, index: int) -> tuple[int, int, bool]:
    """Return (start, end, whether that lies inside the data)."""
    data, spans = words
    start, length = spans[index, _START], spans[index, _LENGTH]
    return start, start + length, start >= 0 and 0 <= length <= len(data) - start


@helper
def _is_word(vocabulary: Words, number: int, data: Bytes, start: int, end: int) -> bool:
    own_start, own_end, _ = _span(vocabulary, number - 1)
    if own_end - own_start != end - start:
        return False
    for at in range(end - start):
        if load(vocabulary[0], own_start + at, np.uint8) != load(data, start + at, np.uint8):
            return False
    return True


@helper
def _find(table: Ints, seed: int, vocabulary: Words, data: Bytes, start: int, end: int) -> int:
    """The word's row, or a free one."""
    last_row = len(table) - 1
    row = stable_hash(seed, data, start, end) & last_row
    while table[row] != UNKNOWN and not _is_word(vocabulary, table[row], data, start, end):
        row = (row + 1) & last_row
    return row


@kernel
def fill_table(table: Ints, seed: int, vocabulary: Words) -> int:
    """Return OK, OUT_OF_BOUNDS, or the index of the first word that repeats an earlier one."""
    data, spans = vocabulary
    if len(table) <= len(spans):
        return OUT_OF_BOUNDS
    for index in range(len(spans)):
        start, end, is_inside = _span(vocabulary, index)
        if not is_inside:
            return OUT_OF_BOUNDS
        row = _find(table, seed, vocabulary, data, start, end)
        if table[row] != UNKNOWN:
            return index
        table[row] = index + 1
    return OK


@kernel
def look_up(table: Ints, seed: int, vocabulary: Words, words: Words, nulls: Flags, out: Ints) -> int:
    """The table is one that `fill_table` has filled with this seed and vocabulary."""
    if not len(words[1]) == len(nulls) == len(out):
        return OUT_OF_BOUNDS
    for index in range(len(out)):
        start, end, is_inside = _span(words, index)
        if nulls[index]:
            out[index] = UNKNOWN
        elif is_inside:
            out[index] = table[_find(table, seed, vocabulary, words[0], start, end)]
        else:
            return OUT_OF_BOUNDS
    return OK


@kernel
def hash_buckets(prefix: Bytes, buckets: int, words: Words, nulls: Flags, out: Ints) -> int:
    if buckets < 1 or not len(words[1]) == len(nulls) == len(out):
        return OUT_OF_BOUNDS
    seed = hash_seed(prefix)
    for index in range(len(out)):
        start, end, is_inside = _span(words, index)
        if nulls[index]:
            out[index] = UNKNOWN
        elif is_inside:
            out[index] = np.uint64(stable_hash(seed, words[0], start, end)) % np.uint64(buckets)
        else:
            return OUT_OF_BOUNDS
    return OK
