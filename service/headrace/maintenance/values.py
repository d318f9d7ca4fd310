"""The values that an erasure looks for: read from the user, and found in rows and in dead letters."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from headrace.chunked.envelope import HEADER
from headrace.errors import ConfigError
from headrace.features.batch import Batch
from headrace.features.feature import DType, Feature
from headrace.kernels.jit import Ints
from headrace.shards.log.dead_letter import DeadLetter

MAX_VALUES = 1_000_000
MAX_VALUE_CHARS = 1024

_Hashes = NDArray[np.uint64]

_INTEGER = re.compile(r"[+-]?[0-9]{1,20}")
_INT64_VALUES = 2**64

_MULTIPLIER = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse.
_HASH_BITS, _FILTER_BITS = 64, 24
_WINDOW_BYTES = 2**16  # The hashes of so many positions fit in the CPU's cache.
_HASHED_AT_ONCE = 2**12

_ESCAPES = re.compile(rb'(?:\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt]))++')
_JSON_DEPTH = 2  # JSON often holds JSON as a string.

_COMPRESSED = re.compile(
    rb"\x1f\x8b\x08"  # gzip
    rb"|\x78[\x01\x5e\x9c\xda]"  # zlib
    rb"|\x28\xb5\x2f\xfd"  # zstd
    rb"|\x04\x22\x4d\x18"  # LZ4
    rb"|\xff\x06\x00\x00sNaPpY|\x82SNAPPY"
    rb"|BZh[1-9]|\xfd7zXZ"
    rb"|\x03\x05.{16}"  # Glue's framing, with zlib
    rb"|Obj\x01.*?avro\.codec(?!\x08null)",  # An Avro container
    re.DOTALL,
)


def given_values(values: list[str], path: Path | None) -> list[str]:
    """From the flags. Errors show no value, since each is somebody's personal data."""
    if bool(values) == bool(path):
        raise ConfigError("give either --value or --values")
    if not all(0 < len(each) <= MAX_VALUE_CHARS for each in values):
        raise ConfigError(f"--value: a value has from 1 to {MAX_VALUE_CHARS:,} characters")
    return _read_values(path) if path else values


def _read_values(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = enumerate(iter(lambda: file.readline(MAX_VALUE_CHARS + len("\n") + 1), ""), 1)
            values = (_checked_line(line, f"{path}, line {number}") for number, line in lines)
            given = list(islice(filter(None, values), MAX_VALUES + 1))
    except OSError as error:
        raise ConfigError(f"--values: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"--values: cannot read {path}: save it as UTF-8") from None
    if len(given) > MAX_VALUES:
        raise ConfigError(f"--values: {path} has more than {MAX_VALUES:,} values. Divide it between runs")
    if not given:
        raise ConfigError(f"--values: {path} has no values")
    return given


def _checked_line(line: str, place: str) -> str:
    if "\0" in line:
        raise ConfigError(f"--values: {place} is not text. Save the file as UTF-8")
    if len(line.removesuffix("\n")) > MAX_VALUE_CHARS:
        raise ConfigError(
            f"--values: {place} has more than {MAX_VALUE_CHARS:,} characters. Give one value a line"
        )
    return line.strip()


class Values:
    """Each form is made when it is first needed, and serves every dataset."""

    def __init__(self, given: Sequence[str]) -> None:
        self._given = given

    @cached_property
    def texts(self) -> set[bytes]:
        return {each.encode(errors="surrogateescape") for each in self._given}

    @cached_property
    def integers(self) -> set[int]:
        """Raises ConfigError."""
        return {_integer(each, number) for number, each in enumerate(self._given, 1)}

    @cached_property
    def search(self) -> "TextSearch":
        return TextSearch(self.texts)


class RowMatcher:
    """Finds the values in a feature, and notes which of them it has found."""

    def __init__(self, values: Values, feature: Feature) -> None:
        """Raises ConfigError."""
        self.is_text, self.found = feature.dtype == DType.BYTES, set[bytes | int]()
        try:
            self.values: Collection[bytes | int] = values.texts if self.is_text else values.integers
        except ConfigError as error:
            raise ConfigError(f"{feature.name!r} holds integers, and {error}") from None
        padding = str(feature.fill or "").encode() if self.is_text else feature.fill or 0
        if feature.shape and padding in self.values:
            raise ConfigError(f"one value is what pads {feature.name!r} to its shape, so any row may hold it")

    def rows(self, batch: Batch, feature: Feature) -> Ints:
        """Those that hold a value, in any item if it is in an array. A null is no value."""
        flat, row_splits = batch[feature.name]
        is_match = np.fromiter(map(self.values.__contains__, flat.tolist()), np.bool_, len(flat))
        items = np.flatnonzero(is_match & ~batch.nulls(feature))
        self.found.update(flat[items].tolist())
        for splits in reversed(row_splits):
            items = splits.searchsorted(items, side="right") - 1
        return np.unique(items)


def _integer(value: str, number: int) -> int:
    """A uint64's upper half is stored as negative."""
    if not _INTEGER.fullmatch(value) or not -_INT64_VALUES // 2 <= int(value) < _INT64_VALUES:
        raise ConfigError(f"value {number:,} is not one of 64 bits")
    return int(value) - _INT64_VALUES * (int(value) >= _INT64_VALUES // 2)


def is_searchable(letter: DeadLetter) -> bool:
    """A value may also lie across two pieces of a chunked message."""
    is_compressed = any(each and _COMPRESSED.match(each) for each in (letter.key, letter.value))
    return not is_compressed and all(header.name != HEADER for header in letter.headers)


class TextSearch:
    """Looks for any number of values at once, by a rolling hash for each of their lengths."""

    def __init__(self, values: Iterable[bytes]) -> None:
        by_length = defaultdict(list)
        for value in values:
            by_length[len(value)].append(value)
        self._overlap = max(by_length) - 1
        self._powers = _powers(_MULTIPLIER, _WINDOW_BYTES + self._overlap + 1)[1:]
        self._inverse_powers = _powers(pow(_MULTIPLIER, -1, 2**_HASH_BITS), _WINDOW_BYTES)
        self._hashes = {length: np.sort(self._hashes_of(each, length)) for length, each in by_length.items()}
        self._filter = np.zeros(2**_FILTER_BITS, np.bool_)
        for hashes in self._hashes.values():
            self._filter[_top_bits(hashes)] = True

    def matching(self, letters: Sequence[DeadLetter]) -> NDArray[np.bool_]:
        """Whether each has a value in its key, value, headers or detail."""
        texts = list(map(_searched_text, letters))
        ends, data = np.cumsum([len(each) for each in texts]), np.frombuffer(b"".join(texts), np.uint8)
        is_match = np.zeros(len(letters), np.bool_)
        for start in range(0, len(data), _WINDOW_BYTES):
            for positions in self._positions(data[start : start + _WINDOW_BYTES + self._overlap]):
                is_match[ends.searchsorted(start + positions, side="right")] = True
        return is_match

    def _positions(self, data: NDArray[np.uint8]) -> Iterator[Ints]:
        sums = np.concatenate([np.zeros(1, np.uint64), (data * self._powers[: len(data)]).cumsum()])
        for length, wanted in self._hashes.items():
            if (count := min(len(sums) - length, _WINDOW_BYTES)) > 0:
                hashes = (sums[length : length + count] - sums[:count]) * self._inverse_powers[:count]
                likely = np.flatnonzero(self._filter[_top_bits(hashes)])
                yield likely[wanted.take(wanted.searchsorted(hashes[likely]), mode="clip") == hashes[likely]]

    def _hashes_of(self, values: list[bytes], length: int) -> _Hashes:
        parts = (b"".join(values[at : at + _HASHED_AT_ONCE]) for at in range(0, len(values), _HASHED_AT_ONCE))
        tables = (np.frombuffer(each, np.uint8).reshape(-1, length) for each in parts)
        return np.concatenate([table @ self._powers[:length] for table in tables])


def _searched_text(letter: DeadLetter) -> bytes:
    """As it is, and with JSON's escapes undone, since each writer escapes other characters."""
    forms = [b"\0".join(_fields(letter))]
    while len(forms) <= _JSON_DEPTH and (plain := _ESCAPES.sub(_unescaped, forms[-1])) != forms[-1]:
        forms.append(plain)
    return b"\0".join(forms) + b"\0"


def _unescaped(escapes: re.Match[bytes]) -> bytes:
    return str(json.loads(b'"' + escapes[0] + b'"')).encode(errors="surrogatepass")


def _fields(letter: DeadLetter) -> Iterator[bytes]:
    yield from (letter.key or b"", letter.value or b"", letter.detail.encode())
    for header in letter.headers:
        yield from (header.name.encode(), header.value or b"")


def _powers(base: int, count: int) -> _Hashes:
    return np.array([1] + [base] * (count - 1), np.uint64).cumprod()


def _top_bits(hashes: _Hashes) -> Ints:
    return (hashes >> np.uint64(_HASH_BITS - _FILTER_BITS)).view(np.int64)
