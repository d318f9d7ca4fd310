"""The rows that shards give: brought up to the newest features, and without those that options leave out."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import tensorflow as tf

from headrace.features.feature import FeatureSet
from headrace.shards.dataset import Dataset
from headrace.shards.log.entry import Shard
from headrace.training.elements import plain, private_session
from headrace.training.parsing import parse
from headrace.training.selection import Selection
from headrace.training.stored.choice import Part, Period, timestamp_name
from headrace.training.stored.defaults import Addition, additions
from headrace.training.stored.files import Files
from headrace.training.tensors import Tensor

_CHUNK_RECORDS = 1024
_CHUNK_BYTES = 4 * 2**20
_SHUFFLE_RECORDS = 10_000
_SHUFFLE_BYTES = 128 * 2**20
_SHUFFLE_FILES = 16


class _Upgrade(NamedTuple):
    version: int
    older: FeatureSet
    additions: list[Addition]


class _File(NamedTuple):
    """A Part, as tensors."""

    name: Tensor
    version: Tensor
    is_cut: Tensor
    skip: Tensor
    take: Tensor


class Rows:
    """Each stage is there only if some shard needs it: the usual dataset goes straight from file to batch."""

    def __init__(
        self, view: Dataset, shards: Sequence[Shard], selection: Selection, period: Period | None
    ) -> None:
        self._view, self._selection, self._files = view, selection, Files(view, shards)
        self._timestamp = timestamp_name(view.features)
        self._period = period if period and self._timestamp and any(map(period.cuts, shards)) else None
        self._upgrades = _upgrades(view, shards, selection)
        self._record_bytes = 1 + sum(each.size for each in shards) // max(
            1, sum(each.count for each in shards)
        )
        self._label_mask = selection.label_mask
        self._shards = shards

    def count(self, shards: Sequence[Shard]) -> int:
        """From the log where it can tell, and otherwise by reading the shard."""
        told = [shard for shard in shards if self._log_can_tell(shard)]
        rows = sum(shard.count for shard in told)
        if self._label_mask and self._selection.label and told:
            rows -= self._view.statistics(told).features[self._selection.label.name].nulls
        return rows + sum(self._read_counts[each.path] for each in shards if not self._log_can_tell(each))

    def dataset(self, parts: Sequence[Part], shuffle: bool = False, seed: int | None = None) -> Any:
        is_sliced = any(part != Part(part.shard) for part in parts)

        def read(file: _File) -> Any:
            records = self._records(file)
            return records.skip(file.skip).take(file.take) if is_sliced else records

        listed = self._listed(parts)
        if not (shuffle and parts):
            return listed.flat_map(plain(read))
        mixed = listed.shuffle(len(parts), seed).interleave(plain(read), cycle_length=_SHUFFLE_FILES)
        return mixed.shuffle(self._records_in(_SHUFFLE_BYTES, _SHUFFLE_RECORDS), seed)

    def _listed(self, parts: Sequence[Part]) -> Any:
        files = _File(
            tf.constant([self._files.name(part.shard) for part in parts], tf.string),
            tf.constant([part.shard.features_version for part in parts], tf.int64),
            tf.constant([self._is_cut(part.shard) for part in parts], tf.bool),
            tf.constant([part.skip for part in parts], tf.int64),
            tf.constant([part.take for part in parts], tf.int64),
        )
        return tf.data.Dataset.from_tensor_slices(files)

    def _records(self, file: _File) -> Any:
        if not (self._upgrades or self._label_mask or self._period):
            return self._files.records(file.name)
        return self._chunks(file).unbatch()

    def _chunks(self, file: _File) -> Any:
        chunks = self._files.records(file.name).batch(self._records_in(_CHUNK_BYTES, _CHUNK_RECORDS))
        return chunks.map(plain(lambda chunk: self._wanted(self._upgraded(chunk, file), file)))

    def _upgraded(self, records: Tensor, file: _File) -> Tensor:
        for version, older, added in self._upgrades:
            masks = [each.mask for each in added if each.mask]
            present = parse(older, masks, records) if masks else {}
            for mask, where_present, where_null in added:
                suffix = tf.where(present[mask], where_present, where_null) if mask else where_present
                records = tf.strings.join([records, tf.where(file.version < version, suffix, b"")])
        return records

    def _wanted(self, records: Tensor, file: _File) -> Tensor:
        names = [name for name in (self._label_mask, self._period and self._timestamp) if name]
        if not names:
            return records
        tensors = parse(self._view.features, names, records)
        wanted = tensors[self._label_mask] if self._label_mask else True
        if self._period and self._timestamp:
            stamps = tensors[self._timestamp]
            wanted &= ~file.is_cut | (stamps >= self._period.start_ms) & (stamps < self._period.end_ms)
        return tf.boolean_mask(records, wanted)

    def _is_cut(self, shard: Shard) -> bool:
        return self._period is not None and self._period.cuts(shard)

    def _log_can_tell(self, shard: Shard) -> bool:
        label = self._selection.label
        if self._label_mask is None or label is None:
            return not self._is_cut(shard)
        is_described = not (label.levels or label.is_mask) and label.name in _features(
            self._view, shard.features_version
        )
        return is_described and not self._is_cut(shard)

    @cached_property
    def _read_counts(self) -> dict[str, int]:
        """The rows in each shard that the log cannot tell."""

        def count(file: _File) -> Tensor:
            add = plain(lambda rows, chunk: rows + tf.size(chunk, tf.int64))
            return self._chunks(file).reduce(tf.constant(0, tf.int64), add)

        untold = [shard for shard in self._shards if not self._log_can_tell(shard)]
        with private_session() as session:
            counts = self._listed(list(map(Part, untold))).map(plain(count))
            next_count = tf.compat.v1.data.make_one_shot_iterator(counts).get_next()
            return {shard.path: int(session.run(next_count)) for shard in untold}

    def _records_in(self, size_bytes: int, at_most: int) -> int:
        return max(1, min(at_most, size_bytes // self._record_bytes))


def _features(view: Dataset, version: int) -> FeatureSet:
    reader = view.versions[version].reader
    return reader.features if reader else FeatureSet(())


def _upgrades(view: Dataset, shards: Sequence[Shard], selection: Selection) -> list[_Upgrade]:
    oldest = min((shard.features_version for shard in shards), default=view.position.features_version)
    if all(name in _features(view, oldest) for name in selection.names):
        return []
    steps = pairwise(version for version in sorted(view.versions) if version >= oldest)
    return [
        _Upgrade(newer, _features(view, older), additions(_features(view, older), _features(view, newer)))
        for older, newer in steps
    ]
