"""Divides rows into shares by a hash of what identifies them: for splits, and for samples."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from headrace.config.topic import SplitsConfig
from headrace.errors import ConfigError
from headrace.features.batch import Decoded
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.kernels.jit import Bytes, Ints, as_bytes, kernel
from headrace.kernels.stable_hash import HASH_BITS, hash_seed, stable_hash
from headrace.kernels.varint import shift_right
from headrace.text import did_you_mean

BY_KEY, BY_OFFSET = "kafka-key", "kafka-offset"

_POINT_BITS = 53


class HashShares:
    """`edges` are the fractions at which one share ends and the next begins. `key` is the setting of `by`."""

    def __init__(
        self, key: str, by: str, features: FeatureSet, edges: Iterable[float], prefix: bytes
    ) -> None:
        self._by, self._prefix = by, as_bytes(prefix)
        self._feature = None if by in (BY_KEY, BY_OFFSET) else _identifier(features, by, key)
        self._edges = np.ceil(np.array(list(edges)) * 2**_POINT_BITS).astype(np.int64)

    def assign(self, decoded: Decoded) -> Ints:
        """For each row, the index of its share."""
        if self._by == BY_OFFSET:
            return self._by_offset(decoded, decoded.row_messages)
        shares, nulls = self._by_feature(decoded, self._feature) if self._feature else self._by_key(decoded)
        if nulls.any():  # They belong to no entity, and in one share they would upset the fractions.
            shares[nulls] = self._by_offset(decoded, decoded.row_messages[nulls])
        return shares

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
        shares = self._of_spans(b"".join(keys), spans)
        return shares[decoded.row_messages], nulls[decoded.row_messages]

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
        shares = np.zeros(len(spans), np.int64)
        _choose(self._prefix, as_bytes(data), spans, self._edges, shares)
        return shares


class Splitter(HashShares):
    """A row's share is the index of its split in `names`."""

    def __init__(self, config: SplitsConfig, features: FeatureSet) -> None:
        self.names = tuple(sorted(config.fractions))
        edges = accumulate(config.fractions[name] for name in self.names[:-1])
        super().__init__("splits.by", config.by, features, edges, prefix=b"")


def _identifier(features: FeatureSet, name: str, key: str) -> Feature:
    if name not in features:
        hint = did_you_mean(name, [*features.names, BY_KEY, BY_OFFSET])
        hint = hint or f"; name one that `features` keeps, {BY_KEY} or {BY_OFFSET}"
        raise ConfigError(f"{key}: there is no feature {name!r}{hint}")
    feature = features[name]
    if feature.levels or feature.dtype not in (DType.BYTES, DType.INT32, DType.INT64):
        raise ConfigError(
            f"{key}: {name!r} is {feature.type_text}, which cannot identify an entity; "
            f"use a string or an integer outside any array, {BY_KEY} or {BY_OFFSET}"
        )
    return feature


@kernel
def _choose(prefix: Bytes, data: Bytes, spans: Ints, edges: Ints, shares: Ints) -> None:
    seed = hash_seed(prefix)
    for row in range(len(spans)):
        start, length = spans[row, 0], spans[row, 1]
        point = shift_right(stable_hash(seed, data, start, start + length), HASH_BITS - _POINT_BITS)
        for edge in edges:
            shares[row] += point >= edge
