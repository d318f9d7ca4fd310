"""The `encode` option: turns words into numbers, by a vocabulary or by hash buckets."""

import hashlib
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from headrace.errors import ConfigError
from headrace.features.batch import Batch, Layout
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.kernels import words as kernels
from headrace.kernels.columns import START, WORD
from headrace.kernels.jit import Flags, Ints, as_bytes
from headrace.kernels.words import Words
from headrace.text import counted

WordList = Sequence[str] | Sequence[bytes] | Sequence[int] | NDArray[Any]

_BUCKET_PREFIX = as_bytes(b"bucket")  # Part of the documented hash, so it must never change.
_INT64 = np.iinfo(np.int64)
_SEED_BITS = 63


@dataclass(frozen=True)
class HashBuckets:
    count: int

    def numbers(self, batch: Batch, feature: Feature) -> Ints:
        """For each of the feature's flat values."""
        words, nulls = _words_in(batch, feature), blanks(batch, feature)
        out = np.empty(len(nulls), np.int64)
        _check(kernels.hash_buckets(_BUCKET_PREFIX, self.count, words, nulls, out))
        return out

    def to_option(self) -> int:
        return self.count


@dataclass(frozen=True)
class WordTable:
    """A vocabulary, in a few arrays that nothing changes. It has the methods of HashBuckets."""

    digest: str
    holds_integers: bool
    data: bytes = field(compare=False, repr=False)
    spans: Ints = field(compare=False, repr=False)
    table: Ints = field(compare=False, repr=False)
    seed: int = field(compare=False, repr=False)
    """It keeps a producer from choosing words that collide."""

    @classmethod
    def from_option(cls, given: Any, feature: Feature, option: str) -> Self:
        words, holds_integers = as_word_list(given, option), feature.dtype != DType.BYTES
        data, spans = (_packed_integers if holds_integers else _packed_strings)(words, feature, option)
        table, seed = kernels.new_table(len(spans)), secrets.randbits(_SEED_BITS)
        if (repeated := _check(kernels.fill_table(table, seed, (as_bytes(data), spans)))) != kernels.OK:
            raise ConfigError(f"{option}: {reprlib.repr(words[repeated])} is listed twice")
        digest = hashlib.sha256(spans[:, 1].astype("<i8").data)
        digest.update(data)
        return cls(digest.hexdigest(), holds_integers, data, spans, table, seed)

    def numbers(self, batch: Batch, feature: Feature) -> Ints:
        return self.look_up(_words_in(batch, feature), blanks(batch, feature))

    def look_up(self, words: Words, nulls: Flags) -> Ints:
        out = np.empty(len(nulls), np.int64)
        _check(kernels.look_up(self.table, self.seed, (as_bytes(self.data), self.spans), words, nulls, out))
        return out

    def to_option(self) -> str:
        return f"{counted(len(self.spans), 'word')}, sha256:{self.digest}"


Encoder = HashBuckets | WordTable
Encode = Mapping[str, WordList | int | Encoder]


def as_encoder(given: Any, feature: Feature, option: str) -> Encoder:
    """An Encoder is taken as it is, so that a reader that is opened again builds no table again."""
    check_has_words(feature, option)
    if isinstance(given, WordTable) and given.holds_integers == (feature.dtype == DType.BYTES):
        raise ConfigError(f"{option}: the feature is {feature.type_text}, and its vocabulary is not")
    if isinstance(given, Encoder):
        return given
    if isinstance(given, Integral) and not isinstance(given, bool) and 0 < int(given) <= _INT64.max:
        return HashBuckets(int(given))
    if np.isscalar(given) or given is None:
        raise ConfigError(
            f"{option}: expected a list of words, or a number of hash buckets from 1 to 2**63 - 1, "
            f"not {reprlib.repr(given)}"
        )
    return WordTable.from_option(given, feature, option)


def check_has_words(feature: Feature, option: str) -> None:
    if feature.dtype not in (DType.BYTES, DType.INT32, DType.INT64):
        raise ConfigError(
            f"{option}: {feature.name!r} is {feature.type_text}, and only strings and integers are words"
        )


def blanks(batch: Batch, feature: Feature) -> Flags:
    """Which of a feature's flat values are no words: nulls, and padding.

    No mask shows the padding of `fit`, so it is known by its value. A plain 0 is too likely to be a word.
    """
    nulls = batch.nulls(feature)
    if feature.shape and feature.dtype == DType.BYTES:
        nulls |= _padding_table(feature).look_up(_words_in(batch, feature), nulls) != kernels.UNKNOWN
    elif feature.shape and feature.fill is not None:
        nulls |= batch.cells(feature.name) == feature.fill
    return nulls


@cache
def _padding_table(feature: Feature) -> WordTable:
    return WordTable.from_option([feature.fill or ""], feature, "fill")


def as_word_list(given: Any, option: str) -> Sequence[Any]:
    words = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(words, set | frozenset):
        raise ConfigError(f"{option}: a set has no order to number its words by. Pass sorted(words)")
    if not isinstance(words, Sequence) or isinstance(words, str | bytes | bytearray):
        raise ConfigError(
            f"{option}: expected a list of words, in the order of their numbers, not {reprlib.repr(given)}"
        )
    return words


def word_bytes(word: str | bytes, option: str) -> bytes:
    """Undoes `word_text`."""
    try:
        return word.encode(errors="surrogateescape") if isinstance(word, str) else word
    except UnicodeEncodeError:
        raise ConfigError(f"{option}: {reprlib.repr(word)} cannot be written as UTF-8") from None


def word_text(word: bytes) -> str:
    """Bytes that are not UTF-8 become lone surrogates, which JSON can hold."""
    return word.decode(errors="surrogateescape")


class EncodedLayout:
    """Gives batches in which the encoded features are int64, for an adapter that takes a whole Batch."""

    def __init__(self, features: FeatureSet, encoders: Mapping[str, Encoder]) -> None:
        self._encoders = encoders
        self.layout = Layout(
            FeatureSet(as_numbers(each) if each.name in encoders else each for each in features)
        )

    def convert(self, batch: Batch) -> Batch:
        """The batch may have any layout, as long as it has the features. It is left as it is."""
        if not self._encoders and batch.features == self.layout.features:
            return batch
        selected, pieces, end = batch.select(self.layout), [batch.arena], len(batch.arena)
        for name, encoder in self._encoders.items():
            pieces.append(encoder.numbers(batch, batch.features[name]).view(np.uint8))
            selected.slots[self.layout.features.index(name), START] = end
            end += len(pieces[-1])
        if self._encoders:
            selected.arena = np.concatenate(pieces)
        return selected


def as_numbers(feature: Feature) -> Feature:
    return replace(feature, dtype=DType.INT64, logical_type=None, fill=None)


def _words_in(batch: Batch, feature: Feature) -> Words:
    cells = batch.cells(feature.name)
    data, spans = (batch.heap, cells) if feature.dtype == DType.BYTES else _integer_words(cells)
    return as_bytes(data), spans


def _integer_words(integers: NDArray[Any]) -> tuple[bytes, Ints]:
    spans = np.empty((len(integers), 2), np.int64)
    spans[:, 0], spans[:, 1] = np.arange(0, WORD * len(integers), WORD), WORD
    return integers.astype("<i8", copy=False).tobytes(), spans


def _packed_integers(words: Sequence[Any], feature: Feature, option: str) -> tuple[bytes, Ints]:
    wrong = {kind for kind in set(map(type, words)) if kind is bool or not issubclass(kind, Integral)}
    _refuse_types(words, wrong, f"{option}: the feature is {feature.type_text}, so its words are integers")
    try:
        return _integer_words(np.fromiter(map(int, words), np.int64, len(words)))
    except OverflowError:
        word = next(each for each in words if not _INT64.min <= int(each) <= _INT64.max)
        raise ConfigError(f"{option}: {reprlib.repr(word)} does not fit in an int64") from None


def _packed_strings(words: Sequence[Any], feature: Feature, option: str) -> tuple[bytes, Ints]:
    wrong = {kind for kind in set(map(type, words)) if not issubclass(kind, str | bytes)}
    _refuse_types(
        words, wrong, f"{option}: the feature is {feature.type_text}, so its words are str or bytes"
    )
    encoded = [word_bytes(word, option) for word in words]
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    return b"".join(encoded), np.column_stack([np.cumsum(lengths) - lengths, lengths])


def _refuse_types(words: Sequence[Any], wrong: set[type], rule: str) -> None:
    if wrong:
        raise ConfigError(f"{rule}, not {reprlib.repr(next(each for each in words if type(each) in wrong))}")


def _check(status: int) -> int:
    if status == kernels.OUT_OF_BOUNDS:
        raise IndexError("a word lies outside its buffer")
    return status
