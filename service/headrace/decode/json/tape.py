"""A batch of JSON bodies as one text and one table of tokens, which the later kernels share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from headrace.config import Limits
from headrace.decode.driver import too_large
from headrace.decode.format import SKIP, Bodies
from headrace.decode.json import scanner
from headrace.decode.json.numbers import WORK_BYTES
from headrace.decode.json.scanner import END, KIND, OK, POSITION, ROWS_END, SIZE, START, STATUS, VALUE
from headrace.errors import Fault, Reason
from headrace.features.naming import MAX_NESTING
from headrace.kernels import hash_table
from headrace.kernels.columns import WORD
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel

REPEATED = 0
"""The VALUE of a key that its object has had before."""

_FAULTS = {
    scanner.MALFORMED: (Reason.MALFORMED, "the JSON is malformed at byte {}"),
    scanner.TRUNCATED: (Reason.TRUNCATED, "the JSON is cut short"),
    scanner.TRAILING_BYTES: (Reason.TRAILING_BYTES, "the JSON has trailing characters from byte {}"),
    scanner.TOO_DEEP: (Reason.OVER_LIMIT, f"the JSON is nested past the limit of {MAX_NESTING} levels"),
}
_TOKENS_PER_VALUE = 2  # With its key.


@dataclass
class Tape:
    """scanner.py describes the tokens. The text has at least a word of room after `used`."""

    text: Bytes
    used: int
    tokens: Ints
    roots: Ints
    """The first token of each row."""
    row_splits: Ints
    """Where each body's rows start and end among the roots."""

    @classmethod
    def empty(cls) -> Self:
        text, tokens = np.zeros(WORK_BYTES + WORD, np.uint8), np.empty((0, scanner.TOKEN_COLUMNS), np.int64)
        return cls(text, WORK_BYTES, tokens, np.empty(0, np.int64), np.zeros(1, np.int64))

    def scan(self, bodies: Bodies, limits: Limits, splits_rows: bool) -> tuple["Tape", dict[int, Fault]]:
        """A new tape that starts with this one's text and tokens, and has the rows of the good bodies.

        With `splits_rows`, each line of a body and each item of an array at its top is a row.
        """
        wanted = bodies.plans != SKIP
        first = int(bodies.starts.min(where=wanted, initial=len(bodies.data)))
        data = as_bytes(bodies.data)[first : bodies.ends.max(where=wanted, initial=0)]
        sizes, shift = (bodies.ends - bodies.starts)[wanted], self.used - first
        # These are the sizes of the worst case. The system gives no memory to the pages that stay untouched.
        used = self.used + len(data) + WORD
        text = np.empty(used + int(sizes.sum()) + WORD, np.uint8)
        most_each = (limits.decoded_size // scanner.VALUE_BYTES + 2) * _TOKENS_PER_VALUE
        most = int(np.minimum(sizes, most_each).sum())
        tokens = np.empty((len(self.tokens) + most, scanner.TOKEN_COLUMNS), np.int64)
        roots, results = np.empty(most, np.int64), np.empty((len(bodies), ROWS_END + 1), np.int64)
        text[: self.used], tokens[: len(self.tokens)] = self.text[: self.used], self.tokens
        text[self.used : used - WORD], text[used - WORD : used] = data, 0
        spans = np.where(wanted, bodies.starts + shift, SKIP), bodies.ends + shift
        used, count = scanner.scan_bodies(
            text, used, tokens, len(self.tokens), spans, roots, results, int(limits.decoded_size), splits_rows
        )
        row_splits = np.concatenate([[0], results[:, ROWS_END]])
        bad = np.flatnonzero(results[:, STATUS] != OK)
        faults = {
            body: too_large(limits) if status == scanner.TOO_LARGE else _syntax_fault(status, position)
            for body, (status, position) in zip(
                bad.tolist(), results[bad, : POSITION + 1].tolist(), strict=True
            )
        }
        return Tape(text, used, tokens[:count], roots[: row_splits[-1]], row_splits), faults

    def reserve(self, size_bytes: int) -> None:
        if self.used + size_bytes + WORD > len(self.text):
            text = np.empty(2 * self.used + size_bytes + WORD, np.uint8)
            text[: self.used] = self.text[: self.used]
            self.text = text

    def append(self, content: bytes) -> int:
        """Return where it starts."""
        self.reserve(len(content))
        start, self.used = self.used, self.used + len(content)
        self.text[start : self.used] = as_bytes(content)
        return start

    def spans(self, tokens: Ints) -> Ints:
        """The (start, length) of each."""
        starts = self.tokens[tokens, START]
        return np.stack([starts, self.tokens[tokens, END] - starts], axis=1)

    def string(self, token: int) -> bytes:
        return self.text[self.tokens[token, START] : self.tokens[token, END]].tobytes()

    def name_table(self, names: Sequence[tuple[int, bytes, int]]) -> Ints:
        """Add each (group, name, number) to the text, and return a table for `look_up`."""
        rows = np.array([(group, 0, len(name), number) for group, name, number in names], np.int64).reshape(
            -1, 4
        )
        lengths = rows[:, 2]
        rows[:, 1] = self.append(b"".join(name for _, name, _ in names)) + np.cumsum(lengths) - lengths
        table = table_for(len(names))
        _fill_table(table, self.text, rows)
        return table

    def member_table(self) -> Ints:
        """A table for `merge_repeated_keys`, with room for the largest object."""
        return table_for(_most_members(self.tokens))


@lru_cache(maxsize=1024)
def _syntax_fault(status: int, position: int) -> Fault:
    """Making a Fault costs more than scanning, and bad messages tend to fail alike."""
    reason, detail = _FAULTS[status]
    return Fault(reason, detail.format(position))


def table_for(keys: int) -> Ints:
    return hash_table.new_table(2 << keys.bit_length())


@helper
def _key(group: int, start: int, length: int) -> hash_table.Key:
    return group, start if length else 0, length


@helper
def token_key(tokens: Ints, token: int, group: int) -> hash_table.Key:
    return _key(group, tokens[token, START], tokens[token, END] - tokens[token, START])


@helper
def look_up(table: Ints, text: Bytes, tokens: Ints, token: int, group: int) -> int:
    """The number that a `name_table` has for a string, or a negative one."""
    return hash_table.get(table, text, token_key(tokens, token, group)) - 1


@helper
def next_key(tokens: Ints, key: int) -> int:
    return int(key + 1 + tokens[key + 1, SIZE])


@helper
def merge_repeated_keys(table: Ints, text: Bytes, tokens: Ints, token: int) -> None:
    """Of an object's equal keys, the first keeps its place and takes the last one's value."""
    if tokens[token, VALUE] < 2:
        return
    hash_table.empty(table)
    key = token + 1
    while key < token + tokens[token, SIZE]:
        if tokens[key, VALUE] != REPEATED:
            first = hash_table.put(table, text, token_key(tokens, key, 0), key)
            if first != hash_table.ABSENT:
                hash_table.put(table, text, token_key(tokens, key, 0), first)
                tokens[first, VALUE], tokens[key, VALUE] = key + 1 - first, REPEATED
                tokens[token, VALUE] -= 1
        key = next_key(tokens, key)


@kernel
def _fill_table(table: Ints, text: Bytes, rows: Ints) -> None:
    hash_table.empty(table)
    for row in range(len(rows)):
        hash_table.put(table, text, _key(rows[row, 0], rows[row, 1], rows[row, 2]), rows[row, 3] + 1)


@kernel
def _most_members(tokens: Ints) -> int:
    most = 0
    for token in range(len(tokens)):
        if tokens[token, KIND] == scanner.OBJECT:
            most = max(most, tokens[token, VALUE])
    return most
