"""Kernels that write the bytes which a message does not hold as they are: compact JSON, and Latin-1."""

import math
from collections.abc import Sequence

import numpy as np

from headrace.decode.json import scanner
from headrace.decode.json.numbers import (
    BASE,
    MINUS,
    POINT,
    byte_at,
    digit_count,
    from_bits,
    put_byte,
    put_digits,
    put_exponent,
    shortest_digits,
)
from headrace.decode.json.scanner import (
    BACKSLASH,
    CONTINUATION,
    CONTINUATION_BITS,
    CONTINUATION_MASK,
    END,
    HEX_BASE,
    KIND,
    QUOTE,
    SIZE,
    START,
    VALUE,
)
from headrace.decode.json.tape import REPEATED, Tape, merge_repeated_keys, next_key
from headrace.features.naming import MAX_NESTING
from headrace.kernels.jit import Bytes, Ints, helper, kernel
from headrace.kernels.memory import copy, store

_MOST_BYTES_PER_BYTE, _MOST_BYTES_PER_TOKEN = 6, 32
_MIN_INT64 = -(2**63)
_FIRST_WIDE_LEAD = 0xC4  # In UTF-8, that of U+0100.
_MOST_WHOLE_DIGITS, _MOST_LEADING_ZEROS = 16, 4

_NULL, _NAN, _INFINITY, _UNICODE_ESCAPE = (
    (int.from_bytes(word, "little"), len(word)) for word in (b"null", b"NaN", b"Infinity", b"\\u00")
)
_BOOLEANS = tuple((int.from_bytes(word, "little"), len(word)) for word in (b"false", b"true"))
_HEX = tuple(b"0123456789abcdef")
_ESCAPE_LETTERS = np.zeros(256, np.int64)
_ESCAPE_LETTERS[list(scanner.ESCAPES.values())] = list(scanner.ESCAPES)
_ESCAPE_LETTERS[ord("/")] = 0
_CONTAINER, _NEXT = range(2)


def write_json(tape: Tape, columns: Sequence[Ints]) -> None:
    """Each cell is (a token, its `json_room`) or zeros, and becomes the span of that value's compact text."""
    members, stack = tape.member_table(), np.empty((MAX_NESTING, 2), np.int64)
    for cells in columns:
        tape.reserve(int(cells[:, 1].sum()))
        tape.used = _write_json(tape.text, tape.used, tape.tokens, members, stack, cells)


def write_latin1(tape: Tape, columns: Sequence[Ints]) -> None:
    """Each cell is the span of a string that has a `latin1_length`, and becomes that of its bytes."""
    for cells in columns:
        tape.reserve(int(cells[:, 1].sum()))
        tape.used = _write_latin1(tape.text, tape.used, cells)


@helper
def json_room(tokens: Ints, token: int) -> tuple[int, int]:
    """Return (the most bytes that a value's text can take, the greatest kind in it)."""
    room = greatest = 0
    for each in range(token, token + tokens[token, SIZE]):
        kind = tokens[each, KIND]
        length = 0 if kind in (scanner.ARRAY, scanner.OBJECT) else tokens[each, END] - tokens[each, START]
        room, greatest = room + length * _MOST_BYTES_PER_BYTE + _MOST_BYTES_PER_TOKEN, max(greatest, kind)
    return room, greatest


@helper
def latin1_length(text: Bytes, start: int, end: int) -> int:
    """How many characters some UTF-8 has, or -1 if one is past U+00FF."""
    length = 0
    for pos in range(start, end):
        if byte_at(text, pos) >= _FIRST_WIDE_LEAD:
            return -1
        length += int(byte_at(text, pos) & ~CONTINUATION_MASK != CONTINUATION)
    return length


@kernel
def _write_latin1(text: Bytes, used: int, cells: Ints) -> int:
    for cell in range(len(cells)):
        pos, end, start = cells[cell, 0], cells[cell, 0] + cells[cell, 1], used
        while pos < end:
            byte = byte_at(text, pos)
            if byte >= CONTINUATION:
                pos += 1
                byte = byte << CONTINUATION_BITS | byte_at(text, pos) & CONTINUATION_MASK
            used, pos = put_byte(text, used, byte), pos + 1
        cells[cell, 0], cells[cell, 1] = start, used - start
    return used


@helper
def _put_word(text: Bytes, pos: int, word: tuple[int, int]) -> int:
    store(text, pos, np.int64(word[0]))
    return pos + word[1]


@helper
def _put_string(text: Bytes, pos: int, start: int, end: int) -> int:
    pos = put_byte(text, pos, QUOTE)
    for at in range(start, end):
        byte = byte_at(text, at)
        if _ESCAPE_LETTERS[byte]:
            pos, byte = put_byte(text, pos, BACKSLASH), _ESCAPE_LETTERS[byte]
        elif byte < scanner.SPACE:
            pos = put_byte(text, _put_word(text, pos, _UNICODE_ESCAPE), _HEX[byte // HEX_BASE])
            byte = _HEX[byte % HEX_BASE]
        pos = put_byte(text, pos, byte)
    return put_byte(text, pos, QUOTE)


@helper
def _put_float(text: Bytes, pos: int, bits: int) -> int:
    """As in 1.5, 100.0, 0.00001, 1e16 and 1.5e-7."""
    number = abs(from_bits(bits))
    if math.isnan(number):
        return _put_word(text, pos, _NAN)
    if bits < 0:
        pos = put_byte(text, pos, MINUS)
    if math.isinf(number):
        return _put_word(text, pos, _INFINITY)
    digits, exponent = shortest_digits(number) if number else (0, 0)
    while digits and digits % BASE == 0:
        digits, exponent = digits // BASE, exponent + 1
    count = digit_count(digits)
    whole = count + exponent
    is_plain = -_MOST_LEADING_ZEROS <= whole <= _MOST_WHOLE_DIGITS
    if is_plain and exponent >= 0:
        digits, count = digits * BASE ** (exponent + 1), whole + 1
    elif is_plain and whole <= 0:
        count += 1 - whole
    end = put_digits(text, pos, digits, count)
    point = pos + (max(whole, 1) if is_plain else 1)
    if point < end:
        copy(text, point + 1, text, point, end - point)
        end += put_byte(text, point, POINT) - point
    return end if is_plain else put_exponent(text, end, whole - 1)


@helper
def _put_scalar(text: Bytes, pos: int, tokens: Ints, token: int) -> int:
    kind, start, end, value = (
        tokens[token, KIND],
        tokens[token, START],
        tokens[token, END],
        tokens[token, VALUE],
    )
    if kind == scanner.STRING:
        return _put_string(text, pos, start, end)
    if kind == scanner.FLOAT:
        return _put_float(text, pos, value)
    if kind in (scanner.NULL, scanner.BOOLEAN):
        return _put_word(text, pos, _NULL if kind == scanner.NULL else _BOOLEANS[value])
    if kind == scanner.INTEGER and value != _MIN_INT64:
        pos = put_byte(text, pos, MINUS) if value < 0 else pos
        return put_digits(text, pos, abs(value), digit_count(abs(value)))
    copy(text, pos, text, start, end - start)
    return int(pos + end - start)


@helper
def _put_value(text: Bytes, pos: int, tokens: Ints, table: Ints, stack: Ints, token: int) -> int:
    depth = 0
    while True:
        kind = tokens[token, KIND]
        if kind == scanner.OBJECT:
            merge_repeated_keys(table, text, tokens, token)
        if kind in (scanner.ARRAY, scanner.OBJECT):
            pos = put_byte(text, pos, scanner.OPEN_ARRAY if kind == scanner.ARRAY else scanner.OPEN_OBJECT)
            stack[depth, _CONTAINER], stack[depth, _NEXT] = token, token + 1
            depth += 1
        else:
            pos = _put_scalar(text, pos, tokens, token)
        while True:
            if depth == 0:
                return pos
            container, token = stack[depth - 1, _CONTAINER], stack[depth - 1, _NEXT]
            is_object = tokens[container, KIND] == scanner.OBJECT
            if token == container + tokens[container, SIZE]:
                pos = put_byte(text, pos, scanner.CLOSE_OBJECT if is_object else scanner.CLOSE_ARRAY)
                depth -= 1
                continue
            stack[depth - 1, _NEXT] = next_key(tokens, token) if is_object else token + tokens[token, SIZE]
            if not (is_object and tokens[token, VALUE] == REPEATED):
                break
        if token > container + 1:
            pos = put_byte(text, pos, scanner.COMMA)
        if is_object:
            pos = put_byte(
                text, _put_string(text, pos, tokens[token, START], tokens[token, END]), scanner.COLON
            )
            token += tokens[token, VALUE]


@kernel
def _write_json(text: Bytes, used: int, tokens: Ints, table: Ints, stack: Ints, cells: Ints) -> int:
    for cell in range(len(cells)):
        if cells[cell, 1]:
            start, used = used, _put_value(text, used, tokens, table, stack, cells[cell, 0])
            cells[cell, 0], cells[cell, 1] = start, used - start
    return used
