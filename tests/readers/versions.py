"""Writes a dataset's versions and shards by hand, in any order, with no broker and no decoder."""

import zlib

import numpy as np

from headrace.features.batch import Batch, Column, Layout
from headrace.features.defaults import items_at
from headrace.features.statistics.accumulator import Accumulator
from headrace.shards.log import paths
from headrace.shards.log.document import create_document
from headrace.shards.log.entry import Entry, Shard, pack_statistics
from headrace.shards.log.partition import PartitionLog
from headrace.shards.log.versions import Begun, FeaturesFile, Start, StoredSchema
from headrace.shards.parquet.writer import ParquetFormat
from headrace.shards.stores.location import open_store
from headrace.shards.tfrecord.writer import TFRecordFormat
from tests.shards.writing import NOON_MS


def batch_of(layout, rows):
    def column(feature):
        values = [row[feature.name] for row in rows]
        lengths = (map(len, items_at(values, depth + 1)) for depth in range(len(feature.levels)))
        flat = np.array(items_at(values, len(feature.levels) + 1), object)
        return Column(flat, tuple(np.cumsum([0, *each]) for each in lengths))

    return Batch.from_columns(layout, len(rows), {each.name: column(each) for each in layout.features})


class HandWritten:
    """A row's timestamp is its `id`, in milliseconds after noon."""

    def __init__(self, path, file_format):
        self.path, self.file_format, self.layouts, self.seq = path, file_format, [], 0
        self.format = ParquetFormat("none", "t") if file_format == "parquet" else TFRecordFormat("none")
        self.store = open_store(path, None)
        self.create(paths.BEGUN, Begun(base=0))

    def create(self, path, document):
        assert create_document(self.store, path, document, paths.new_staged(0, 0))

    def add_version(self, features):
        version = FeaturesFile(
            number=len(self.layouts),
            base=0,
            dataset_id="id",
            topic="t",
            compression="none",
            folders="none",
            splits=None,
            start=Start("earliest", 0, {}),
            settings={},
            schema=StoredSchema("avro", '"long"', False),
            features=features.to_json(),
            file_format=self.file_format,
            logical_types=features.logical_types,
        )
        self.create(paths.features_file(version.number), version)
        self.layouts.append(Layout(features))

    def add_shards(self, *shards):
        """Each is (version, rows). They are open together, and take their rows in turn."""
        files = [bytearray() for _ in shards]
        streams = [self.format.open(each.extend, None) for each in files]
        for half in (slice(1), slice(1, None)):
            for (version, rows), stream in zip(shards, streams, strict=True):
                if some := rows[half]:
                    self.format.write(batch_of(self.layouts[version], some), [(stream, np.arange(len(some)))])
        for (version, rows), stream, data in zip(shards, streams, files, strict=True):
            stream.finish()
            self.commit(version, rows, data)

    def commit(self, version, rows, data):
        seq, layout, self.seq = self.seq, self.layouts[version], self.seq + 1
        path = paths.shard([], 0, seq, self.format.suffix)
        (self.path / path).parent.mkdir(exist_ok=True)
        (self.path / path).write_bytes(data)
        accumulator = Accumulator(layout.features)
        accumulator.add(batch_of(layout, rows))
        place = {"partition": 0, "seq": seq, "features_version": version}
        shard = Shard(
            **place,
            path=path,
            staged=paths.new_staged(0, seq),
            count=len(rows),
            size=len(data),
            crc32=zlib.crc32(data),
            split=None,
            schema_ids=(),
            min_timestamp_ms=NOON_MS + rows[0]["id"],
            max_timestamp_ms=NOON_MS + rows[-1]["id"],
            statistics=pack_statistics(accumulator.result()),
        )
        offsets = {"first_offset": rows[0]["id"], "next_offset": rows[-1]["id"] + 1}
        log = PartitionLog(self.store, 0)
        log.append(
            Entry(
                **place,
                **offsets,
                dataset_id="id",
                topic_id=None,
                group="g",
                written_at_ms=0,
                shards=(shard,),
            )
        )
        log.summarise_through(seq)
