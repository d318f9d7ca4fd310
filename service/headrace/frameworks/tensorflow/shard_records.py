"""Reads the serialized records of shards, filling in later features and applying the row filters."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from headrace.features.feature import FeatureSet
from headrace.frameworks.tensorflow.parsing import DefaultsSuffix, defaults_suffixes, parse, stored_features
from headrace.frameworks.tensorflow.shard_files import ShardFiles
from headrace.frameworks.tensorflow.tensors import Tensor, no_autograph
from headrace.readers.stored.query import ShardSlice
from headrace.readers.stored.rows import StoredRows

_CHUNK_RECORDS = 1024
_CHUNK_BYTES = 4 * 2**20
_SHUFFLE_RECORDS = 10_000
_SHUFFLE_BYTES = 128 * 2**20
_SHUFFLE_FILES = 16


class RecordUpgrade(NamedTuple):
    """What a record with the `older` features needs in order to have the newest."""

    older: FeatureSet
    suffixes: list[DefaultsSuffix]

    def apply(self, records: Tensor) -> Tensor:
        masks = [each.mask for each in self.suffixes if each.mask]
        present = parse(self.older, masks, records) if masks else {}
        suffixes = [
            tf.where(present[mask], where_present, where_null) if mask else where_present
            for mask, where_present, where_null in self.suffixes
        ]
        return tf.strings.join([records, *suffixes])


def record_upgrades(chosen: StoredRows) -> dict[int, RecordUpgrade] | None:
    """By version, for those that need one. None if TensorFlow's own ops cannot give the chosen features."""
    stored = chosen.stored
    cut = filter(chosen.filter.cuts, chosen.shards)
    if stored.format != "tfrecord" or not all(map(chosen.filter.times.are_kafkas, cut)):
        return None
    keys = stored_features(stored.features, [*chosen.selection.names, *chosen.filter.names])
    wanted, upgrades = stored.features.subset(each.name for each in keys), {}
    for version in sorted({shard.features_version for shard in chosen.shards}):
        upgrade = stored.upgrade(version, wanted)
        if (suffixes := defaults_suffixes(upgrade, keys)) is None:
            return None
        if suffixes:
            upgrades[version] = RecordUpgrade(upgrade.stored, suffixes)
    return upgrades


class _SliceTensors(NamedTuple):
    """A ShardSlice, as tensors."""

    name: Tensor
    upgrade: Tensor
    """An index into the upgrades, or -1 for none."""
    is_cut: Tensor
    skip: Tensor
    take: Tensor
    contents: Any = ()
    """It has no tensors for TensorFlow's own ops, or earlier releases' checkpoints could not be restored."""


class ShardRecords:
    """The records of shards, with the newest features, and without null labels or times out of range.

    Each stage is added only if some shard needs it, so the usual dataset goes straight from file to batch.
    """

    def __init__(self, chosen: StoredRows, upgrades: dict[int, RecordUpgrade]) -> None:
        stored, shards, self._filter = chosen.stored, chosen.shards, chosen.filter
        self._stored, self._files = stored, ShardFiles(stored, shards)
        self._label_mask, self._timestamp = self._filter.label_mask, self._filter.times.kafka_name
        self._time_range = self._filter.time_range if any(map(self._filter.cuts, shards)) else None
        self._upgrades = upgrades
        records = sum(each.count for each in shards)
        self._record_bytes = 1 + sum(each.size for each in shards) // max(1, records)

    def dataset(self, slices: Sequence[ShardSlice], shuffle: bool = False, seed: int | None = None) -> Any:
        is_sliced = any(each != ShardSlice(each.shard) for each in slices)

        def read(file: _SliceTensors) -> Any:
            records = self._records(file)
            return records.skip(file.skip).take(file.take) if is_sliced else records

        files = self._slice_dataset(slices)
        if not (shuffle and slices):
            return self._files.with_contents(files).flat_map(no_autograph(read))
        files = self._files.with_contents(files.shuffle(len(slices), seed))
        mixed = files.interleave(no_autograph(read), cycle_length=_SHUFFLE_FILES)
        return mixed.shuffle(self._records_that_fit(_SHUFFLE_BYTES, _SHUFFLE_RECORDS), seed)

    def _slice_dataset(self, slices: Sequence[ShardSlice]) -> Any:
        indexes = {version: index for index, version in enumerate(self._upgrades)}
        files = _SliceTensors(
            tf.constant([self._files.name(each.shard) for each in slices], tf.string),
            tf.constant([indexes.get(each.shard.features_version, -1) for each in slices], tf.int32),
            tf.constant([self._filter.cuts(each.shard) for each in slices], tf.bool),
            tf.constant([each.skip for each in slices], tf.int64),
            tf.constant([each.take for each in slices], tf.int64),
        )
        return tf.data.Dataset.from_tensor_slices(files)

    def _records(self, file: _SliceTensors) -> Any:
        if not (self._upgrades or self._label_mask or self._time_range):
            return self._files.records(file.name, file.contents)
        chunks = self._files.records(file.name, file.contents).batch(
            self._records_that_fit(_CHUNK_BYTES, _CHUNK_RECORDS)
        )
        prepare = no_autograph(lambda chunk: self._filtered(self._upgraded(chunk, file), file))
        return chunks.map(prepare).unbatch()

    def _upgraded(self, records: Tensor, file: _SliceTensors) -> Tensor:
        if not self._upgrades:
            return records
        branches = [partial(each.apply, records) for each in self._upgrades.values()]
        return tf.ensure_shape(tf.switch_case(file.upgrade, branches, default=lambda: records), [None])

    def _filtered(self, records: Tensor, file: _SliceTensors) -> Tensor:
        names = [name for name in (self._label_mask, self._time_range and self._timestamp) if name]
        if not names:
            return records
        tensors = parse(self._stored.features, names, records)
        wanted = tensors[self._label_mask] if self._label_mask else True
        if self._time_range and self._timestamp:
            stamps, (start_ms, end_ms) = tensors[self._timestamp], self._time_range
            wanted &= ~file.is_cut | (stamps >= start_ms) & (stamps < end_ms)
        return tf.boolean_mask(records, wanted)

    def _records_that_fit(self, size_bytes: int, at_most: int) -> int:
        return max(1, min(at_most, size_bytes // self._record_bytes))
