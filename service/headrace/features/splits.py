"""Sends each row to a split, by a hash that must never change. docs/datasets.md defines it."""

from itertools import accumulate

import numpy as np

from headrace.config.topic import SplitsConfig
from headrace.errors import ConfigError
from headrace.features.batch import Decoded
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.kernels.jit import Bytes, Ints, as_bytes, helper, kernel
from headrace.kernels.memory import load
from headrace.kernels.varint import shift_right
from headrace.text import did_you_mean

BY_KEY, BY_OFFSET = "kafka-key", "kafka-offset"

_FNV_BASIS, _FNV_PRIME = 0xCBF29CE484222325 - 2**64, 0x100000001B3
_MIX_FIRST, _MIX_SECOND = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64
_SHIFT_FIRST, _SHIFT_SECOND, _SHIFT_LAST = 30, 27, 31
_HASH_BITS, _POINT_BITS = 64, 53


class Splitter:
    def __init__(self, config: SplitsConfig, features: FeatureSet) -> None:
        self.names = tuple(sorted(config.fractions))
        self._by = config.by
        self._feature = None if config.by in (BY_KEY, BY_OFFSET) else _identifier(features, config.by)
        edges = accumulate(config.fractions[name] for name in self.names[:-1])
        self._edges = np.ceil(np.array(list(edges)) * 2**_POINT_BITS).astype(np.int64)

    def assign(self, decoded: Decoded) -> Ints:
        """For each row, the index of its split in `names`."""
        if self._by == BY_OFFSET:
            return self._by_offset(decoded, decoded.row_messages)
        splits, nulls = self._by_feature(decoded, self._feature) if self._feature else self._by_key(decoded)
        if nulls.any():  # They belong to no entity, and in one split they would upset the fractions.
            splits[nulls] = self._by_offset(decoded, decoded.row_messages[nulls])
        return splits

    def _by_offset(self, decoded: Decoded, indexes: Ints) -> Ints:
        return self._of_integers(decoded.messages.partitions[indexes], decoded.messages.offsets[indexes])

    def _by_key(self, decoded: Decoded) -> tuple[Ints, np.ndarray]:
        keys = decoded.messages.keys.tolist()
        nulls = np.zeros(len(keys), np.bool_)
        if None in keys:
            nulls[:] = [key is None for key in keys]
            keys = [key or b"" for key in keys]
        lengths = np.fromiter(map(len, keys), np.int64, len(keys))
        spans = np.column_stack([np.cumsum(lengths) - lengths, lengths])
        splits = self._of_spans(b"".join(keys), spans)
        return splits[decoded.row_messages], nulls[decoded.row_messages]

    def _by_feature(self, decoded: Decoded, feature: Feature) -> tuple[Ints, np.ndarray]:
        batch, is_bytes = decoded.batch, feature.dtype == DType.BYTES
        cells = batch.cells(feature.name)
        return self._of_spans(batch.heap, cells) if is_bytes else self._of_integers(cells), batch.nulls(
            feature
        )

    def _of_integers(self, *columns: Ints) -> Ints:
        words = np.column_stack(columns).astype("<i8", copy=False)
        spans = np.full((len(words), 2), words.itemsize * len(columns))
        spans[:, 0] *= np.arange(len(words))
        return self._of_spans(words.tobytes(), spans)

    def _of_spans(self, data: bytes, spans: Ints) -> Ints:
        splits = np.zeros(len(spans), np.int64)
        _choose(as_bytes(data), spans, self._edges, splits)
        return splits


def _identifier(features: FeatureSet, name: str) -> Feature:
    if name not in features:
        hint = did_you_mean(name, [*features.names, BY_KEY, BY_OFFSET])
        hint = hint or f"; name one that `features` keeps, {BY_KEY} or {BY_OFFSET}"
        raise ConfigError(f"splits.by: there is no feature {name!r}{hint}")
    feature = features[name]
    if feature.levels or feature.dtype not in (DType.BYTES, DType.INT32, DType.INT64):
        raise ConfigError(
            f"splits.by: {name!r} is {feature.type_text}, which cannot identify an entity; "
            f"use a string or an integer outside any array, {BY_KEY} or {BY_OFFSET}"
        )
    return feature


@helper
def _hash(data: Bytes, start: int, end: int) -> int:
    """FNV-1a, then SplitMix64's finalizer: FNV alone keeps consecutive ids together."""
    bits = _FNV_BASIS
    for at in range(start, end):
        bits = _multiply(bits ^ load(data, at, np.uint8), _FNV_PRIME)
    bits = _multiply(bits ^ shift_right(bits, _SHIFT_FIRST), _MIX_FIRST)
    bits = _multiply(bits ^ shift_right(bits, _SHIFT_SECOND), _MIX_SECOND)
    return bits ^ shift_right(bits, _SHIFT_LAST)


@helper
def _multiply(first: int, second: int) -> int:
    """Modulo 2**64. The compiler may assume that a signed product never overflows."""
    return np.int64(np.uint64(first) * np.uint64(second))  # type: ignore[return-value]


@kernel
def _choose(data: Bytes, spans: Ints, edges: Ints, splits: Ints) -> None:
    for row in range(len(spans)):
        start, length = spans[row, 0], spans[row, 1]
        point = shift_right(_hash(data, start, start + length), _HASH_BITS - _POINT_BITS)
        for edge in edges:
            splits[row] += point >= edge
