"""Reads the records of a file of JSON Lines, or of one that is a single JSON array."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import TextIO

from headrace.errors import Fault, Reason
from headrace.text import byte_size

_BYTE_ORDER_MARK = "\N{ZERO WIDTH NO-BREAK SPACE}"
_READ_CHARS = 2**16
_SPACE = re.compile(r"[ \t\r\n]*")
_STRING_OR_SPACE = re.compile(r'("(?:[^"\\]++|\\.)*+")|[ \t\r\n]+')
_NOT_LINES = (
    "this is indented JSON, and JSON Lines have one record on each line. "
    "Convert the file with `jq -c .`, or put its records in one array"
)

# It only finds where a value ends, so numbers stay text.
_scan = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode


class JsonFile:
    """Iterate it for the text of each record. Raises Fault.

    The file must escape what is not UTF-8, which puts off the error until its line is known.
    """

    def __init__(self, file: TextIO, max_bytes: int, is_record_an_array: Callable[[], bool]) -> None:
        self.location = ""
        """Of the last record, or of the fault."""
        self._file, self._max_bytes, self._is_record_an_array = file, max_bytes, is_record_an_array
        self._line = 0
        self._text, self._pos = "", 0

    def __iter__(self) -> Iterator[bytes]:
        lines = self._lines()
        start = list(islice(lines, 1))
        if start and start[0][1].lstrip().startswith("["):
            # An array that is alone on the first line is a record, if others follow or records are arrays.
            if not _is_one_value(start[0][1]):
                return self._items(*start[0])
            start += islice(lines, 1)
            if len(start) == 1 and not self._is_record_an_array():
                return self._items(*start[0])
        return (self._line_record(*each) for each in chain(start, lines))

    def _lines(self) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(iter(lambda: self._file.readline(self._max_bytes + 1), ""), 1):
            # Files that were joined together have a mark wherever one of them starts.
            if len(line) > self._max_bytes or line.removeprefix(_BYTE_ORDER_MARK).strip():
                yield number, line if len(line) > self._max_bytes else line.removeprefix(_BYTE_ORDER_MARK)

    def _line_record(self, number: int, line: str) -> bytes:
        self.location = f", line {number}"
        check_size(len(line), self._max_bytes)
        if line.strip() == "{":
            raise Fault(Reason.MALFORMED, _NOT_LINES)
        return _as_bytes(line.rstrip())

    def _items(self, number: int, first_line: str) -> Iterator[bytes]:
        self._line, self._text, self._pos = number, first_line, first_line.index("[") + 1
        count = 0
        while self._next_char() != "]":
            if count:
                self._expect_comma()
            count += 1
            yield _as_bytes(_STRING_OR_SPACE.sub(r"\1", self._item(count)))
        self._advance(self._pos + 1)
        if self._next_char():
            raise self._fault("there is more after the end of the file's array")

    def _expect_comma(self) -> None:
        if (char := self._next_char()) != ",":
            raise self._fault("expected , or ] after an item" if char else "the file ends inside its array")
        self._advance(self._pos + 1)

    def _item(self, count: int) -> str:
        self._next_char()
        self.location = f", line {self._line}, item {count}"
        while True:
            try:
                end = _scan(self._text, self._pos)[1]
            except RecursionError:
                raise Fault(Reason.OVER_LIMIT, "its nesting is too deep") from None
            except json.JSONDecodeError as error:
                if self._read_more():
                    continue
                self._advance(error.pos)
                _as_bytes(self._text[error.pos : error.pos + 1])
                raise self._fault(f"this is not JSON: {error.msg.removesuffix(' at')}") from None
            # A number may go on in the part of the file that has not been read.
            if len(self._text) - end > len("e+") or not self._read_more():
                item = self._text[self._pos : end]
                self._advance(end)
                return item

    def _next_char(self) -> str:
        """After any spaces. It is empty at the end of the file."""
        while True:
            spaces = _SPACE.match(self._text, self._pos)
            self._advance(spaces.end() if spaces else self._pos)
            if self._pos < len(self._text) or not self._read_more():
                return self._text[self._pos : self._pos + 1]

    def _read_more(self) -> bool:
        """It doubles what is held of one item, up to the limit for a message."""
        held = len(self._text) - self._pos
        more = self._file.read(max(_READ_CHARS, held)) if held <= self._max_bytes else ""
        if more:
            self._text, self._pos = self._text[self._pos :] + more, 0
        elif held > self._max_bytes:
            self._check_is_not_cut_short()
        return bool(more)

    def _check_is_not_cut_short(self) -> None:
        """A mistake in an item comes before the limit. The error of a string is at its start, though."""
        try:
            end = _scan(self._text, self._pos)[1]
        except json.JSONDecodeError as error:
            end = len(self._text) if error.msg.startswith("Unterminated") else error.pos + len("-Infinity")
        check_size(end - self._pos, self._max_bytes)

    def _advance(self, pos: int) -> None:
        self._line += self._text.count("\n", self._pos, pos)
        self._pos = pos

    def _fault(self, detail: str) -> Fault:
        self.location = f", line {self._line}"
        return Fault(Reason.MALFORMED, detail)


def check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise Fault(Reason.OVER_LIMIT, f"it is past limits.message_size, {byte_size(max_bytes)}")


def _is_one_value(line: str) -> bool:
    try:
        _scan(line.lstrip())
    except (json.JSONDecodeError, RecursionError):
        return False
    return True


def _as_bytes(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise Fault(Reason.MALFORMED, "this is not UTF-8 text, nor an Avro container") from None
