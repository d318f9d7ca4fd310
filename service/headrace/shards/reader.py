"""Reads a dataset's shards as Batches, whatever their format and features version."""

import os
from collections.abc import Generator, Iterable
from contextlib import closing

from headrace.errors import DamagedFile, HeadraceError, ShardRemoved
from headrace.features.batch import Batch
from headrace.features.defaults import Upgrade
from headrace.shards.dataset import Dataset
from headrace.shards.format import ShardReader
from headrace.shards.log.entry import Shard
from headrace.shards.tfrecord.decoder import TFRecordReader


class DatasetReader:
    """Reads the named features, and the masks around them, as a version has them: by default the newest.

    One thread uses it at a time. It checks each shard's size and count against the log.
    """

    def __init__(self, dataset: Dataset, names: Iterable[str], version: int | None = None) -> None:
        features = dataset.features if version is None else dataset.features_at(version)
        self._dataset, self.features = dataset, features.subset(names)
        self._by_version: dict[int, tuple[ShardReader, Upgrade]] = {}

    def read(self, shard: Shard, skip: int = 0) -> Generator[Batch, None, None]:
        """Yield the shard's rows after the first `skip`."""
        reader, upgrade = self._reader(shard.features_version)
        place, rows = f"{self._dataset.location}/{shard.path}", skip
        try:
            with self._dataset.open(shard) as file, closing(reader.read(file, place, skip)) as batches:
                if (size := file.seek(0, os.SEEK_END)) != shard.size:
                    raise DamagedFile(f"{place} has {size:,} bytes, and the log says {shard.size:,}")
                file.seek(0)
                for batch in batches:
                    if (rows := rows + len(batch)) > shard.count:
                        raise DamagedFile(f"{place} has more records than the log's {shard.count:,}")
                    yield upgrade(batch)
        except FileNotFoundError:
            raise ShardRemoved(f"{place} has been removed since the dataset was opened") from None
        except OSError as error:
            raise HeadraceError(f"{place} cannot be read: {error.strerror or error}") from None
        if rows < shard.count:
            raise DamagedFile(f"{place} has {rows:,} records, and the log says {shard.count:,}")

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
