"""Reads a dataset's shards as Batches, whatever their format and features version."""

from collections.abc import Generator, Iterable
from contextlib import closing

from headrace.features.batch import Batch
from headrace.features.defaults import Upgrade
from headrace.shards.dataset import Dataset
from headrace.shards.files import check_count
from headrace.shards.format import ShardReader
from headrace.shards.log.entry import Shard
from headrace.shards.pieces import ShardOpener
from headrace.shards.tfrecord.decoder import TFRecordReader


class DatasetReader:
    """Reads the named features, and the masks around them, as a version has them: by default the newest.

    One thread uses it at a time. It checks each shard's size and count against the log.
    """

    def __init__(self, dataset: Dataset, names: Iterable[str], version: int | None = None) -> None:
        features = dataset.features if version is None else dataset.features_at(version)
        self.features = features.subset(names)
        self._by_version: dict[int, tuple[ShardReader, Upgrade]] = {}
        self._dataset, self._opener = dataset, ShardOpener(dataset.files)

    def use_view(self, later: Dataset) -> None:
        """Read the shards of a later view of the same dataset from now on."""
        if later is not self._dataset:
            self._dataset, self._opener = later, ShardOpener(later.files)

    def read(self, shard: Shard, skip: int = 0) -> Generator[Batch, None, None]:
        """Yield the shard's rows after the first `skip`. Raises ShardRemoved, which may be RowsRemoved."""
        return self._dataset.files.read(shard, skip, self._read_in_place)

    def _read_in_place(self, shard: Shard, skip: int) -> Generator[Batch, None, None]:
        reader, upgrade = self._reader(shard.features_version)
        place, rows = self._dataset.files.place(shard), skip
        with self._opener.open(shard) as file, closing(reader.read(file, place, skip, shard.span)) as batches:
            for batch in batches:
                check_count(place, rows := rows + len(batch), shard, is_end=False)
                yield upgrade(batch)
        check_count(place, rows, shard, is_end=True)

    def _reader(self, version: int) -> tuple[ShardReader, Upgrade]:
        if version not in self._by_version:
            upgrade = self._dataset.upgrade(version, self.features)
            reader = _reader_type(self._dataset)(upgrade.stored, upgrade.needed, self._dataset.compression)
            self._by_version[version] = reader, upgrade
        return self._by_version[version]


def _reader_type(dataset: Dataset) -> type[ShardReader]:
    if dataset.format == "tfrecord":
        return TFRecordReader
    from headrace.shards.parquet.reader import ParquetReader  # pyarrow is loaded only where it is used.

    return ParquetReader
