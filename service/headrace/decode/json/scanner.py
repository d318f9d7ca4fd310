"""The kernel that checks JSON's syntax, and lists each value and key as a token.

While a body is scanned, a zero byte stands at its end. No rule accepts one, so every loop stops there.
"""

import math

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from headrace.decode.json import numbers
from headrace.decode.json.numbers import (
    BASE,
    BYTE_BITS,
    HIGH_BITS,
    LOWER_CASE,
    MINUS,
    ZERO,
    as_bits,
    byte_at,
    is_digit,
    put_byte,
)
from headrace.features.naming import MAX_NESTING
from headrace.kernels.columns import WORD
from headrace.kernels.jit import Bytes, Ints, helper, kernel
from headrace.kernels.memory import copy, load

# A token is a row of five numbers. An object's token is followed by those of each key and its value.
# START and END are in the text. For a string they are those of its contents, with escapes undone.
# VALUE is an integer, the bits of a float64, or a count of items. For a key, it is how far on its value is.
# SIZE counts the token and all those inside it.
KIND, START, END, VALUE, SIZE = range(5)
TOKEN_COLUMNS = 5

NULL, INTEGER, BIG_INTEGER, FLOAT = numbers.NO_NUMBER, numbers.WHOLE, numbers.BIG_WHOLE, numbers.FRACTIONAL
BOOLEAN, STRING, ARRAY, OBJECT, FIRST_UNREADABLE = range(FLOAT + 1, FLOAT + 6)
# These make a message bad only if a feature needs them. The scanner gives the first two.
NOT_UTF8, OUT_OF_RANGE, NOT_BASE64, NOT_A_DECIMAL, NOT_A_TIME, EMPTY_DELETE, KINDS = range(
    FIRST_UNREADABLE, FIRST_UNREADABLE + 7
)
BROKEN = -1

OK, MALFORMED, TRUNCATED, TRAILING_BYTES, TOO_DEEP, TOO_LARGE = range(6)
# What the scanner says of each body. The roots of its rows come before ROWS_END.
STATUS, POSITION, ROWS_END = range(3)

VALUE_BYTES, CONTAINER_BYTES = 32, 64
"""What counts towards `limits.decoded_size` for each value, and for an array or an object besides."""

QUOTE, BACKSLASH, COMMA, COLON, OPEN_ARRAY, CLOSE_ARRAY, OPEN_OBJECT, CLOSE_OBJECT = b'"\\,:[]{}'
SPACE, _NEWLINE, _LETTER_A, _LETTER_U = b" \nau"
_SPACE_BITS = sum(1 << byte for byte in b" \t\n\r")
_OPEN_TO_CLOSE = CLOSE_ARRAY - OPEN_ARRAY
_NO_PARENT = -1

_BYTE_ORDER_MARK, _BYTE_ORDER_MARK_BYTES = int.from_bytes("\ufeff".encode(), "little"), 3
_ONES, _QUOTES, _BACKSLASHES, _SPACES = map(numbers.in_each_byte, (1, QUOTE, BACKSLASH, SPACE))

_WORDS = {
    b"null": (NULL, 0),
    b"true": (BOOLEAN, 1),
    b"false": (BOOLEAN, 0),
    b"NaN": (FLOAT, int(np.float64(math.nan).view(np.int64))),
    b"Infinity": (FLOAT, int(np.float64(math.inf).view(np.int64))),
}
_SPELLING, _LENGTH, _WORD_KIND, _WORD_VALUE = range(4)
_WORD_BY_INITIAL = np.zeros((256, 4), np.int64)
_WORD_BY_INITIAL[[word[0] for word in _WORDS]] = [
    (int.from_bytes(word, "little"), len(word), *token) for word, token in _WORDS.items()
]
_INFINITY_INITIAL = ord("I")

ESCAPES = dict(zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t', strict=True))
_UNESCAPED = np.array([ESCAPES.get(byte, BROKEN) for byte in range(256)])
HEX_BASE, _HEX_DIGITS, _ESCAPE_BYTES = 16, 4, 6
_HIGH_SURROGATE, _LOW_SURROGATE, _SURROGATES_END, _SURROGATE_BITS = 0xD800, 0xDC00, 0xE000, 10
_REPLACEMENT, _LAST_CODE_POINT = 0xFFFD, 0x10FFFF

# In UTF-8, by how many bytes follow the first: the least code point, and the first byte's marker.
_LEAST_CODE_POINT, _LEAD = (0, 0x80, 0x800, 0x10000), (0, 0xC0, 0xE0, 0xF0, 0xF8)
CONTINUATION, CONTINUATION_BITS, CONTINUATION_MASK = 0x80, 6, 0x3F


@helper
def skip_space(text: Bytes, pos: int) -> int:
    while byte_at(text, pos) <= SPACE and _SPACE_BITS >> byte_at(text, pos) & 1:
        pos += 1
    return pos


@helper
def skip_byte_order_mark(text: Bytes, pos: int) -> int:
    has_mark = _matching_bytes(text, pos, _BYTE_ORDER_MARK) >= _BYTE_ORDER_MARK_BYTES
    return pos + _BYTE_ORDER_MARK_BYTES if has_mark else pos


@helper
def _matching_bytes(text: Bytes, pos: int, spelling: int) -> int:
    return int(trailing_zeros(load(text, pos, np.int64) ^ spelling)) // BYTE_BITS


@helper
def same_bytes(text: Bytes, one: int, other: int, length: int) -> bool:
    for offset in range(0, length, WORD):
        if _matching_bytes(text, one + offset, load(text, other + offset, np.int64)) < min(
            length - offset, WORD
        ):
            return False
    return True


@helper
def _skip_plain(text: Bytes, pos: int) -> int:
    """Go to the next quote, backslash, control character or byte outside ASCII, a word at a time."""
    while True:
        word = load(text, pos, np.uint64)
        found = (
            ((word ^ _QUOTES) - _ONES) | ((word ^ _BACKSLASHES) - _ONES) | (word - _SPACES) | word
        ) & HIGH_BITS
        if found:
            return pos + int(np.int64(trailing_zeros(found))) // BYTE_BITS
        pos += WORD


@helper
def _utf8_length(text: Bytes, pos: int) -> int:
    """Of a character outside ASCII, or zero if the bytes are none."""
    lead = byte_at(text, pos)
    if not _LEAD[1] <= lead < _LEAD[-1]:
        return 0
    following = 1 + int(lead >= _LEAD[2]) + int(lead >= _LEAD[3])
    code = lead - _LEAD[following]
    for at in range(pos + 1, pos + 1 + following):
        if byte_at(text, at) & ~CONTINUATION_MASK != CONTINUATION:
            return 0
        code = code << CONTINUATION_BITS | byte_at(text, at) & CONTINUATION_MASK
    is_surrogate = _HIGH_SURROGATE <= code < _SURROGATES_END
    return (
        1 + following if _LEAST_CODE_POINT[following] <= code <= _LAST_CODE_POINT and not is_surrogate else 0
    )


@helper
def put_utf8(text: Bytes, pos: int, code: int) -> int:
    following = int(code >= _LEAST_CODE_POINT[1]) + int(code >= _LEAST_CODE_POINT[2])
    following += int(code >= _LEAST_CODE_POINT[3])
    pos = put_byte(text, pos, _LEAD[following] | code >> following * CONTINUATION_BITS)
    for left in range(following - 1, -1, -1):
        pos = put_byte(text, pos, CONTINUATION | code >> left * CONTINUATION_BITS & CONTINUATION_MASK)
    return pos


@helper
def _read_code_unit(text: Bytes, pos: int) -> tuple[int, int]:
    """Return (what the `\\uXXXX` here stands for or BROKEN, where it ends or goes wrong)."""
    if byte_at(text, pos) != BACKSLASH or byte_at(text, pos + 1) != _LETTER_U:
        return BROKEN, pos + 1
    code = 0
    for at in range(pos + _ESCAPE_BYTES - _HEX_DIGITS, pos + _ESCAPE_BYTES):
        byte = byte_at(text, at)
        letter = (byte | LOWER_CASE) - _LETTER_A
        if not (is_digit(byte) or 0 <= letter < HEX_BASE - BASE):
            return BROKEN, at
        code = code * HEX_BASE + (byte - ZERO if is_digit(byte) else BASE + letter)
    return code, pos + _ESCAPE_BYTES


@helper
def _read_escape(text: Bytes, pos: int) -> tuple[int, int]:
    """As `_read_code_unit`, for any escape. Half a surrogate pair gives U+FFFD."""
    code = _UNESCAPED[byte_at(text, pos + 1)]
    if code != BROKEN:
        return code, pos + 2
    code, pos = _read_code_unit(text, pos)
    if _HIGH_SURROGATE <= code < _LOW_SURROGATE:
        low, after = _read_code_unit(text, pos)
        if _LOW_SURROGATE <= low < _SURROGATES_END:
            offset = (code - _HIGH_SURROGATE) << _SURROGATE_BITS | low - _LOW_SURROGATE
            return _LEAST_CODE_POINT[3] + offset, after
    return _REPLACEMENT if _HIGH_SURROGATE <= code < _SURROGATES_END else code, pos


@helper
def _read_string(text: Bytes, pos: int, used: int) -> tuple[int, int, int, int, int]:
    """Return (kind, start, end, next position, used). Only a string with escapes is copied, to `used`."""
    kind, start, copied_to, copy_start = STRING, pos, pos, used
    while True:
        pos = _skip_plain(text, pos)
        byte = byte_at(text, pos)
        if byte == QUOTE:
            break
        if byte < SPACE:
            return BROKEN, start, pos, pos, used
        if byte == BACKSLASH:
            copy(text, used, text, copied_to, pos - copied_to)
            used += pos - copied_to
            code, pos = _read_escape(text, pos)
            if code == BROKEN:
                return BROKEN, start, pos, pos, used
            used, copied_to = put_utf8(text, used, code), pos
        else:
            length = _utf8_length(text, pos)
            kind, pos = kind if length else NOT_UTF8, pos + max(length, 1)
    if copied_to == start:
        return kind, start, pos, pos + 1, used
    copy(text, used, text, copied_to, pos + 1 - copied_to)  # The quote ends a number inside it.
    used += pos - copied_to
    return kind, copy_start, used, pos + 1, used + 1


@helper
def read_scalar(text: Bytes, pos: int) -> tuple[int, int, int]:
    """Return (kind, value, where it ends or goes wrong) for a number or a word."""
    is_minus_infinity = byte_at(text, pos) == MINUS and byte_at(text, pos + 1) == _INFINITY_INITIAL
    pos += int(is_minus_infinity)
    initial = byte_at(text, pos)
    length = _WORD_BY_INITIAL[initial, _LENGTH]
    if length:
        matching = _matching_bytes(text, pos, _WORD_BY_INITIAL[initial, _SPELLING])
        if matching < length:
            return BROKEN, 0, pos + matching
        value = as_bits(-math.inf) if is_minus_infinity else _WORD_BY_INITIAL[initial, _WORD_VALUE]
        return _WORD_BY_INITIAL[initial, _WORD_KIND], value, pos + length
    kind, value, pos = numbers.read_number(text, pos)
    if kind == FLOAT and math.isinf(numbers.from_bits(value)):
        return OUT_OF_RANGE, value, pos
    return BROKEN if kind == numbers.NO_NUMBER else kind, value, pos


@helper
def _put_token(tokens: Ints, token: int, kind: int, start: int, end: int, value: int, size: int) -> int:
    tokens[token, KIND], tokens[token, START], tokens[token, END] = kind, start, end
    tokens[token, VALUE], tokens[token, SIZE] = value, size
    return token + 1


@helper
def _scan_value(
    text: Bytes, tokens: Ints, pos: int, count: int, used: int, budget: int
) -> tuple[int, int, int, int, int]:
    """Return (status, position, count of tokens, used, budget). An open container's SIZE is its parent."""
    parent, depth, closer, wants_key = _NO_PARENT, 0, 0, False
    while budget >= 0:
        pos = skip_space(text, pos)
        byte = byte_at(text, pos)
        if byte == QUOTE:
            kind, start, end, pos, used = _read_string(text, pos + 1, used)
            if kind == BROKEN:
                return MALFORMED, pos, count, used, budget
            count = _put_token(tokens, count, kind, start, end, 1, 1)
            if wants_key:
                pos = skip_space(text, pos)
                if byte_at(text, pos) != COLON:
                    return MALFORMED, pos, count, used, budget
                pos, wants_key = pos + 1, False
                continue
        elif wants_key:
            return MALFORMED, pos, count, used, budget
        elif byte in (OPEN_OBJECT, OPEN_ARRAY):
            if depth == MAX_NESTING:
                return TOO_DEEP, pos, count, used, budget
            start, pos, closer = pos, skip_space(text, pos + 1), byte + _OPEN_TO_CLOSE
            kind, has_items = OBJECT if byte == OPEN_OBJECT else ARRAY, byte_at(text, pos) != closer
            parent, count = count, _put_token(tokens, count, kind, start, start, int(has_items), parent)
            depth, budget = depth + 1, budget - CONTAINER_BYTES
            if has_items:
                wants_key = kind == OBJECT
                continue
        else:
            kind, value, end = read_scalar(text, pos)
            if kind == BROKEN:
                return MALFORMED, end, count, used, budget
            count, pos = _put_token(tokens, count, kind, pos, end, value, 1), end
        while depth:
            pos = skip_space(text, pos)
            if byte_at(text, pos) != closer:
                break
            closed, parent, pos, depth = parent, tokens[parent, SIZE], pos + 1, depth - 1
            tokens[closed, END], tokens[closed, SIZE] = pos, count - closed
            closer = CLOSE_OBJECT if depth and tokens[parent, KIND] == OBJECT else CLOSE_ARRAY
        if not depth:
            return OK if budget >= 0 else TOO_LARGE, pos, count, used, budget
        if byte_at(text, pos) != COMMA:
            return MALFORMED, pos, count, used, budget
        tokens[parent, VALUE] += 1
        pos, wants_key, budget = pos + 1, closer == CLOSE_OBJECT, budget - VALUE_BYTES
    return TOO_LARGE, pos, count, used, budget


@helper
def _add_rows(tokens: Ints, token: int, roots: Ints, rows: int, splits_arrays: bool) -> int:
    end = token + tokens[token, SIZE]
    token += int(splits_arrays and tokens[token, KIND] == ARRAY)
    while token < end:
        roots[rows] = token
        token, rows = token + tokens[token, SIZE], rows + 1
    return rows


@helper
def _starts_line(text: Bytes, previous_end: int, pos: int) -> bool:
    """Whether an object or an array starts here, on a later line than the one before it."""
    if byte_at(text, pos) in (OPEN_OBJECT, OPEN_ARRAY):
        for at in range(previous_end, pos):
            if byte_at(text, at) == _NEWLINE:
                return True
    return False


@kernel
def scan_bodies(
    text: Bytes,
    used: int,
    tokens: Ints,
    count: int,
    spans: tuple[Ints, Ints],
    roots: Ints,
    results: Ints,
    limit_bytes: int,
    splits_rows: bool,
) -> tuple[int, int]:
    """Return the new (used, count). A body with a negative start is passed over.

    A word of the text follows the last body. After `used`, it has room for all the bodies again and a word.
    """
    starts, ends = spans
    rows = 0
    for body in range(len(starts)):
        start, end, status, pos = starts[body], ends[body], OK, 0
        if start >= 0:
            before, budget, next_byte = (used, count, rows), limit_bytes, byte_at(text, end)
            put_byte(text, end, 0)
            pos = skip_byte_order_mark(text, start)
            while True:
                root = count
                status, value_end, count, used, budget = _scan_value(text, tokens, pos, count, used, budget)
                if status != OK:
                    status, pos = TRUNCATED if status == MALFORMED and value_end >= end else status, value_end
                    break
                rows, pos = _add_rows(tokens, root, roots, rows, splits_rows), skip_space(text, value_end)
                if not (splits_rows and _starts_line(text, value_end, pos)):
                    status = OK if pos == end else TRAILING_BYTES
                    break
            put_byte(text, end, next_byte)
            if status != OK:
                used, count, rows = before
        results[body, STATUS], results[body, POSITION], results[body, ROWS_END] = status, pos - start, rows
    return used, count
